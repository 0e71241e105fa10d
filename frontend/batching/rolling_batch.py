"""The rolling batch: which request holds which position, step after step.

Position is a request's only identity. Both sides drop an item after its `last`, and at no other time short of a
reset. So a request that ends early keeps its position, with its output discarded, until the worker lets go too.
"""

import logging
from dataclasses import dataclass

from frontend.batching.batcher import Batcher, Intake
from frontend.failures import BatchFailed, Failure, ItemFailed
from frontend.job import Job
from frontend.worker import Worker, error_text
from protocol import batch
from protocol.errors import ProtocolError
from protocol.messages import CAN_CANCEL, Content, Reply

logger = logging.getLogger(__name__)

_KNOWN_ITEMS = [(batch.item_key(position, "data"), b"") for position in range(batch.MAX_POSITIONS)]


@dataclass
class _Position:
    job: Job
    has_failed: bool = False  # the worker sent an error without `last`


class RollingBatch(Batcher):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._positions: list[_Position] = []
        self._needs_reset = False
        self._statistics: dict[str, str] = {}

    @property
    def load(self) -> int:
        return len(self._positions)

    @property
    def kv_usage(self) -> float:
        used, capacity = (self._statistics.get(key, "") for key in (batch.KV_USED, batch.KV_CAPACITY))
        return int(used) / max(1, int(capacity)) if self._positions and (used + capacity).isdecimal() else 0

    async def run(self, worker: Worker, intake: Intake) -> None:
        """Nothing yields between a reply and the next step, so the worker is busy again before clients are written."""
        can_cancel = CAN_CANCEL in worker.ready.capabilities
        while True:
            await intake.queue.until(lambda: self._positions or intake.share_of(self))
            properties, content = self.next_step(intake.queue.take(intake.share_of(self)), can_cancel)
            size = self.load
            self.apply(reply := await worker.call(properties, content, intake.timeout))
            self._statistics = reply.properties
            intake.metrics.observe_step(size, reply.properties)
            if self.load < size:
                intake.queue.notify()

    def next_step(self, newcomers: list[Job], can_cancel: bool) -> tuple[dict[str, str], Content]:
        known = len(self._positions)
        content = _KNOWN_ITEMS[:known]
        properties = {batch.BATCH_SIZE: str(known + len(newcomers))}
        if self._needs_reset:
            properties[batch.RESET], self._needs_reset = "true", False
        if can_cancel and (ended := [index for index, held in enumerate(self._positions) if held.job.has_ended]):
            properties[batch.CANCELLED] = batch.join_positions(ended)
        if typed := [index for index, job in enumerate(newcomers, start=known) if job.is_typed]:
            properties[batch.TYPED] = batch.join_positions(typed)

        for index, job in enumerate(newcomers, start=known):
            properties |= {batch.item_key(index, name): value for name, value in job.properties.items()}
            # Every item has a `data`, even one that came as a form with other fields.
            entries = job.content if any(name == "data" for name, _ in job.content) else [*job.content, ("data", b"")]
            content += [(batch.item_key(index, name), value) for name, value in entries if name != "seed"]
            content.append((batch.item_key(index, "seed"), str(job.seed).encode()))
            job.content = []  # a long generation need not keep its body
            self._positions.append(_Position(job))
        return properties, content

    def apply(self, reply: Reply) -> None:
        try:
            items = self._read_items(reply)
        except BatchFailed as failure:
            logger.error("A step failed: %r", failure.message)
            self.fail(failure)
            return

        for key, value in reply.properties.items():
            if (header := batch.split_reply_key(key)) and header[0] < len(items):
                self._positions[header[0]].job.headers[header[1]] = value
        for position, item in zip(self._positions, items, strict=True):
            if item.code:
                position.job.end(ItemFailed(item.error, item.code))
                position.has_failed = True
            position.job.count_tokens(item.tokens)
            position.job.write(item.events if position.job.is_typed else item.data)
            if item.last:
                position.job.end()
        self._positions = [position for position, item in zip(self._positions, items, strict=True) if not item.last]

        # A failed item's `last` may never come. Once nobody would be hurt, a reset takes its place.
        if self._positions and all(position.has_failed for position in self._positions):
            self._positions, self._needs_reset = [], True

    def fail(self, failure: Failure) -> None:
        for position in self._positions:
            position.job.end(failure)
        self._positions, self._needs_reset = [], True

    def _read_items(self, reply: Reply) -> list[batch.Item]:
        if reply.code != 200:
            raise BatchFailed(error_text(reply), reply.code if reply.code >= 400 else None)
        if len(reply.content) != len(self._positions):
            raise BatchFailed(f"The handler answered {len(reply.content)} items for a batch of {len(self._positions)}")
        try:
            return [batch.decode_item(value) for _, value in reply.content]
        except ProtocolError as error:
            raise BatchFailed(f"The handler sent a {error}") from None
