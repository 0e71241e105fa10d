"""What all ways of calling a worker have in common, and how several workers share one queue."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from frontend.batching.affinity import RecentPrefixes
from frontend.batching.job_queue import JobQueue, QueueTimeout
from frontend.failures import Failure, ItemFailed, WorkerKilled
from frontend.jobs.job import Job
from frontend.metrics.prometheus import ModelMetrics
from frontend.workers.worker import Worker
from protocol.config.settings import Options
from protocol.system.resources import core_budget


class Batcher(ABC):
    """The jobs that one worker holds."""

    typed_capability: str | None = None  # the kind of typed jobs that it serves, if any

    def __init__(self, capacity: int, dispatcher: "Dispatcher") -> None:
        self.capacity = capacity
        self.dispatcher = dispatcher
        self.finished = 0  # jobs that a worker saw through to their end
        self.prefixes = RecentPrefixes()

    @property
    @abstractmethod
    def load(self) -> int: ...

    @property
    def free_slots(self) -> int:
        return self.capacity - self.load

    @abstractmethod
    async def run(self, worker: Worker) -> None:
        """Serve jobs until cancelled, or until WorkerLost is raised. Notify the dispatcher when the load falls."""

    @abstractmethod
    def fail(self, failure: Failure) -> None:
        """End the jobs that the worker was sent. Those still in the queue are unharmed."""

    def interrupt(self, failure: Failure) -> None:
        """The worker has lost its state. Unless a batcher knows better, a call is not safe to make twice."""
        self.fail(failure)


class Dispatcher:
    """A model's waiting jobs, and the batchers that take them."""

    def __init__(self, options: Options, metrics: ModelMetrics, shares_cpus: bool = True) -> None:
        self.shares_cpus = shares_cpus
        self.options = options
        self.metrics = metrics
        self.hang_timeout = options.hang_timeout or options.predict_timeout
        self.queue = JobQueue(self.notify)
        self.suspects = JobQueue(self.notify)  # each of these must run alone
        self.reserved = 0  # places in the queue for requests that are still being prepared
        self.tokens = 0  # generated so far
        self.accepting: list[Batcher] = []  # those whose worker is up, unless it is being retired
        self.batchers: list[Batcher] = []  # all whose worker is up
        self._cpus = core_budget()
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self.queue) + len(self.suspects)

    @property
    def cpus_for_each(self) -> int:
        """Busy workers split the budget, so an idle or dead one's cores are not wasted."""
        return max(1, self._cpus // max(1, sum(batcher.load > 0 for batcher in self.batchers)))

    def put(self, job: Job) -> None:
        timeout = QueueTimeout(self.options.predict_timeout, "option.predict_timeout")
        self.queue.put(job, timeout._replace(is_renewed=lambda: job.waits_indefinitely and self.accepting))

    def put_back(self, jobs: list[Job], running: list[Job], cause: Failure) -> None:
        """Interrupted jobs go first, in their old order. Any of those that were `running` may be to blame."""
        for job in running:
            job.record.note_failure(isinstance(cause, WorkerKilled))
        # A worker may have to load first.
        timeout = QueueTimeout(self.options.model_loading_timeout, "option.model_loading_timeout")
        for job in reversed(jobs):
            if job.record.is_to_blame:
                self.metrics.count("BlamedRequests")
                job.end(ItemFailed(f"The request failed each time it ran, also alone. {cause.message}"))
            else:
                self.metrics.count("ResumedRequests")
                line = self.suspects if job.record.is_suspect else self.queue
                line.put(job, timeout, in_front=line is self.queue)

    def fail_all(self, failure: Failure) -> None:
        self.queue.fail_all(failure)
        self.suspects.fail_all(failure)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the waiting jobs or on the workers' loads."""
        while not condition():
            await self._changed.wait()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def has_share(self, batcher: Batcher) -> bool:
        return any(self._share_of(batcher))

    def take_share(self, batcher: Batcher) -> list[Job]:
        jobs = list(self._share_of(batcher))
        self.queue.take_these(jobs)
        return jobs

    def _share_of(self, batcher: Batcher) -> Iterator[Job]:
        """The queued jobs that fall to `batcher` if each in turn goes to the least loaded worker.

        Each of a job's prefixes that a worker knows counts as one job less. Ties go to whoever asks.
        """
        if not self.queue or batcher not in self.accepting or batcher.free_slots <= 0:
            return
        free = {each: slots for each in (batcher, *self.accepting) if (slots := each.free_slots) > 0}
        loads = {each: each.load for each in free}
        for job in self.queue:
            chosen = min(loads, key=lambda each: loads[each] - each.prefixes.count(job.prefixes))
            if chosen is batcher:
                yield job
            loads[chosen] += 1
            free[chosen] -= 1
            if not free[chosen]:
                if chosen is batcher:
                    return
                del loads[chosen]
