"""Serve a handler that takes whole requests: one at a time, in dynamic batches, or many at once if it is async."""

import asyncio
import contextlib

from frontend.batching.batcher import Batcher, Dispatcher
from frontend.failures import BatchFailed, ClientError, Failure, ItemFailed, WorkerLost
from frontend.jobs.job import Job
from frontend.workers.worker import Worker, error_text
from protocol.wire import batch
from protocol.wire.messages import ASYNC_FAILURE, Content, Reply

MAX_CONCURRENT_CALLS = 1000


class PlainCalls(Batcher):
    """One call at a time. With a capacity above 1, a call waits up to `delay` seconds to fill."""

    def __init__(self, capacity: int, dispatcher: Dispatcher, delay: float) -> None:
        super().__init__(capacity, dispatcher)
        self._delay = delay
        self.jobs: list[Job] = []

    @property
    def load(self) -> int:
        return self.capacity if self.jobs else 0  # nothing can join a call in flight

    async def run(self, worker: Worker) -> None:
        dispatcher = self.dispatcher
        while True:
            await dispatcher.until(lambda: dispatcher.waiting and self in dispatcher.accepting)
            self.jobs = dispatcher.suspects.take(1) or await self.take_next()
            await self.serve(worker)
            self.finished += len(self.jobs)
            self.jobs = []
            dispatcher.notify()

    async def take_next(self) -> list[Job]:
        """At least one if any waits, whatever its kind. Else `run` would spin on a job that nobody takes."""
        dispatcher, queue = self.dispatcher, self.dispatcher.queue
        if self._delay and len(queue) < self.capacity:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._delay - queue.longest_wait):
                    await dispatcher.until(lambda: not 0 < len(queue) < self.capacity)
        if self not in dispatcher.accepting:
            return []
        return queue.take(self.capacity, lambda job: not job.is_typed) or queue.take(1)

    async def serve(self, worker: Worker) -> None:
        dispatcher = self.dispatcher
        if self.jobs and self.capacity > 1:
            dispatcher.metrics.set("DynamicBatchSize", len(self.jobs))
        if len(self.jobs) == 1:
            await _relay(self.jobs[0], worker, dispatcher.hang_timeout)
        elif self.jobs:
            _distribute(await worker.call(*_join(self.jobs), dispatcher.hang_timeout), self.jobs)

    def fail(self, failure: Failure) -> None:
        while self.jobs:
            self.jobs.pop().end(failure)


class ConcurrentCalls(Batcher):
    """A call for each job. An async handler may wait for long, so only `option.hang_timeout` limits it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(MAX_CONCURRENT_CALLS, dispatcher)
        self._calls: dict[Job, asyncio.Task[None]] = {}

    @property
    def load(self) -> int:
        return len(self._calls)

    async def run(self, worker: Worker) -> None:
        dispatcher = self.dispatcher

        async def serve(job: Job) -> None:
            try:
                await _relay(job, worker, dispatcher.options.hang_timeout)
            except WorkerLost as lost:
                worker.give_up(lost)  # `fail` follows
            else:
                del self._calls[job]
                self.finished += 1
                dispatcher.notify()

        while True:
            await dispatcher.until(lambda: dispatcher.has_share(self))
            for job in dispatcher.take_share(self):
                self._calls[job] = asyncio.create_task(serve(job))

    def fail(self, failure: Failure) -> None:
        if isinstance(failure, WorkerLost):
            failure = BatchFailed(failure.message, 500, "Inference Engine Failure")
        while self._calls:
            job, call = self._calls.popitem()
            job.end(failure)
            call.cancel()


async def _relay(job: Job, worker: Worker, timeout: float | None) -> None:
    if job.is_typed:  # only if this worker declared less than the model's first one
        job.end(Failure("The worker does not take typed requests"))
    if job.has_ended:
        return
    with worker.start_call(job.properties, job.content) as call:
        job.on_end = call.abandon
        reply = await call.next_reply(timeout)
        job.status, job.headers, job.entries = reply.code, reply.properties, reply.content if reply.last else []
        if reply.message == ASYNC_FAILURE:
            job.end(BatchFailed(error_text(reply), reply.code, ASYNC_FAILURE))
        job.write(reply.body)
        while not reply.last:
            reply = await call.next_reply(timeout)
            if reply.code >= 300:
                job.end(ItemFailed(error_text(reply), reply.code))
            job.write(reply.body)
        job.on_end = None
        job.end()


def _join(jobs: list[Job]) -> tuple[dict[str, str], Content]:
    properties, content = {batch.BATCH_SIZE: str(len(jobs))}, []
    for index, job in enumerate(jobs):
        properties |= {batch.item_key(index, name): value for name, value in job.properties.items()}
        content += [(batch.item_key(index, name), value) for name, value in job.content]
    return properties, content


def _distribute(reply: Reply, jobs: list[Job]) -> None:
    places = [batch.split_reply_key(key) for key, _ in reply.content]
    bodies = {place[0]: value for place, (_, value) in zip(places, reply.content, strict=True) if place}
    is_complete = len(reply.content) == len(jobs) and bodies.keys() == set(range(len(jobs)))
    for job in jobs:
        job.status = reply.code
    for key, value in reply.properties.items():
        index, name = batch.split_reply_key(key) or (None, key)
        for job in jobs if index is None else jobs[index : index + 1]:
            if name == "status" and index is not None:
                job.status = int(value) if value.isdecimal() and 200 <= int(value) <= 599 else job.status
            else:
                job.headers[name] = value

    for index, job in enumerate(jobs):
        if reply.code < 300 and not is_complete:
            expected = f"one entry for each of the batch's {len(jobs)} requests, added with batch_index"
            job.end(ClientError(f"The handler must answer with {expected}, but gave {len(reply.content)} entries"))
        job.write(bodies[index] if is_complete and reply.code < 300 else reply.body)
        job.end()
