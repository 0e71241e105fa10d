"""The rolling batch: which request holds which position, step after step.

Position is a request's only identity. Both sides drop an item after its `last`, and at no other time short of a
reset. So a request that ends early keeps its position, with its output discarded, until the worker lets go too.
A paused request keeps its position as well, but gives up its slot.
"""

import asyncio
import logging

from frontend.batching.affinity import RecentPrefixes
from frontend.batching.batcher import Batcher, Dispatcher
from frontend.batching.rolling_step import Step, read_items
from frontend.batching.slots import Position, pause_for_waiting
from frontend.failures import BatchFailed, Failure, ItemFailed, WorkerLost
from frontend.jobs.job import Job
from frontend.workers.worker import Worker
from protocol.config.settings import MAX_POSITIONS
from protocol.wire import batch
from protocol.wire.messages import CAN_CANCEL, CAN_PAUSE, CAN_RESUME, TAKES_TYPED_REQUESTS, Reply

logger = logging.getLogger(__name__)

# A suspect may crash its worker, so one that serves others takes it only if no idle worker has by then.
_SECONDS_BEFORE_ANY_WORKER_TRIES = 30


class RollingBatcher(Batcher):
    typed_capability = TAKES_TYPED_REQUESTS

    def __init__(self, capacity: int, dispatcher: Dispatcher) -> None:
        super().__init__(capacity, dispatcher)
        self.paused = 0
        self.kv_capacity = 0  # in tokens, known after the first step
        self.positions: list[Position] = []
        self._isolated: Job | None = None  # the suspect that runs alone; see `blame.py`
        self._needs_reset = False
        self._statistics: dict[str, str] = {}
        self._can_cancel = self._can_pause = self._can_resume = False

    @property
    def load(self) -> int:
        return len(self.positions)

    @property
    def free_slots(self) -> int:
        return 0 if self._isolated else min(self.capacity + self.paused, MAX_POSITIONS) - self.load

    @property
    def kv_usage(self) -> float:
        used, capacity = (self._statistics.get(key, "") for key in (batch.KV_USED, batch.KV_CAPACITY))
        return int(used) / int(capacity) if used.isdecimal() and capacity.isdecimal() and int(capacity) else 0

    async def run(self, worker: Worker) -> None:
        """Nothing yields between a reply and the next step, so the worker is busy again before clients are written."""
        self.prefixes = RecentPrefixes()
        dispatcher, declared = self.dispatcher, worker.ready.capabilities
        self._can_cancel, self._can_pause = CAN_CANCEL in declared, CAN_PAUSE in declared
        self._can_resume = CAN_RESUME in declared and self._can_cancel and self._can_pause
        while True:
            await dispatcher.until(self._has_work)
            step, size = self._next_step(), self.load
            if not size:
                await asyncio.sleep(0)  # `until` need not have yielded
                continue
            running = size - self.paused
            reply = await worker.call(step.properties, step.content, dispatcher.hang_timeout)
            self._statistics = reply.properties
            if not self.kv_capacity and (capacity := reply.properties.get(batch.KV_CAPACITY, "")).isdecimal():
                self.kv_capacity = int(capacity)
            dispatcher.metrics.observe_step(running, reply.properties)
            self._apply(reply)
            if self.load < size:
                dispatcher.notify()

    def fail(self, failure: Failure) -> None:
        for position in self._clear():
            position.job.end(failure)

    def interrupt(self, failure: Failure) -> None:
        if not self._can_resume:
            self.fail(failure)
            return
        positions = [position for position in self._clear() if not position.job.has_ended]
        running = [position.job for position in positions if not position.is_paused]
        self.dispatcher.put_back([position.job for position in positions], running, failure)

    def _has_work(self) -> bool:
        return bool(
            any(not held.is_paused or held.job.has_ended or not held.job.is_backed_up for held in self.positions)
            or self._isolated
            or self._may_isolate()
            or self.dispatcher.has_share(self)
        )

    def _next_step(self) -> Step:
        known, newcomers = self.load, self._take_suspect()
        if self._can_pause:
            self._pause_and_continue()
        newcomers += self.dispatcher.take_share(self) or (self._share_slots() if self._can_pause else [])
        if not self._can_resume:
            for job in [job for job in newcomers if job.journal.events]:
                job.end(WorkerLost("The worker was lost, and the one that replaced it cannot resume requests"))
                newcomers.remove(job)
        if not (known or newcomers):
            return Step(0, [])

        step = Step(known, newcomers)
        if self._needs_reset:
            step.properties[batch.RESET], self._needs_reset = "true", False
        if self._can_cancel:
            step.mark(batch.CANCELLED, (index for index, held in enumerate(self.positions) if held.job.has_ended))
        if self.paused:
            step.mark(batch.PAUSED, (index for index, held in enumerate(self.positions) if held.is_paused))
        if self._can_resume:
            step.add_journals()
        for job in newcomers:
            self.positions.append(Position(job))
            if self.dispatcher.options.enable_prefix_caching:
                self.prefixes.add(job.prefixes)
            if self._can_pause:
                job.on_end = job.on_catch_up = self.dispatcher.notify
            if not self._can_resume:
                job.content = []  # a long generation need not keep its body
        if self._can_resume and self.dispatcher.shares_cpus:
            step.properties[batch.CPUS] = str(self.dispatcher.cpus_for_each)
        return step

    def _take_suspect(self) -> list[Job]:
        """Suspects run alone one after another, while the requests that were cleared wait."""
        if self._isolated and self._isolated.record.is_suspect and not self._isolated.has_ended:
            return []
        was_isolating = self._isolated is not None
        suspects = self.dispatcher.suspects.take(1) if self._may_isolate() else []
        self._isolated = suspects[0] if suspects else None
        if was_isolating != bool(suspects):
            self.dispatcher.notify()  # every worker's share has changed
        return suspects

    def _may_isolate(self) -> bool:
        suspects = self.dispatcher.suspects
        if not suspects or self not in self.dispatcher.accepting or self.load == MAX_POSITIONS:
            return False
        is_idle = self._isolated is not None or self.load == self.paused
        return is_idle or suspects.longest_wait > _SECONDS_BEFORE_ANY_WORKER_TRIES

    def _pause_and_continue(self) -> None:
        """A request that was paused gets the next free slot, ahead of the queue."""
        ready = []
        for held in self.positions:
            if held.job is not self._isolated if self._isolated else held.job.is_backed_up and not held.job.has_ended:
                held.is_paused = True
            elif held.is_paused:
                ready.append(held)
        paused = sum(held.is_paused for held in self.positions)
        for held in ready[: self.capacity + paused - self.load]:
            held.is_paused = False
            paused -= 1
        if paused != self.paused:
            self.paused = paused
            self.dispatcher.notify()

    def _share_slots(self) -> list[Job]:
        """While no slot is free, whoever has too many pauses a job for one that waits."""
        queue, accepting = self.dispatcher.queue, self.dispatcher.accepting
        if not queue or self._isolated or self not in accepting or any(batcher.free_slots > 0 for batcher in accepting):
            return []
        newcomers = pause_for_waiting(self.positions, queue)
        self.paused += len(newcomers)
        queue.take_these(newcomers)
        return newcomers

    def _apply(self, reply: Reply) -> None:
        try:
            items = read_items(reply, self.load)
        except BatchFailed as failure:
            logger.error("A step failed: %r", failure.message)
            self.interrupt(failure)
            return

        for key, value in reply.properties.items():
            if (header := batch.split_reply_key(key)) and header[0] < len(items):
                self.positions[header[0]].job.headers[header[1]] = value
        for position, item in zip(self.positions, items, strict=True):
            self._deliver(position, item)
        self.positions = [position for position, item in zip(self.positions, items, strict=True) if not item.last]

        # A failed item's `last` may never come. Once nobody would be hurt, a reset takes its place.
        if self.positions and all(position.has_failed for position in self.positions):
            self._clear()

    def _deliver(self, position: Position, item: batch.Item) -> None:
        job = position.job
        if item.code:
            job.end(ItemFailed(item.error, item.code))
            position.has_failed = True
        elif self._can_resume and item.events and not job.has_ended:
            job.journal.events += item.events
            job.journal.memo = item.memo or job.journal.memo
            job.record.note_progress()
        job.input_tokens = item.prompt_tokens or job.input_tokens
        job.cached_tokens = item.cached_tokens or job.cached_tokens
        job.count_tokens(item.tokens)
        self.dispatcher.tokens += item.tokens
        job.write(item.events if job.is_typed else item.data)
        if item.last:
            job.finish_reason = item.finish_reason
            self.finished += 1
            self.paused -= position.is_paused
            job.end()

    def _clear(self) -> list[Position]:
        positions, self.positions = self.positions, []
        self.paused, self._isolated, self._statistics, self._needs_reset = 0, None, {}, True
        return positions
