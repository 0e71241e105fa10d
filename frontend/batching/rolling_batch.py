"""The rolling batch: which request holds which position, step after step.

Position is a request's only identity. Both sides drop an item after its `last`, and at no other time short of a
reset. So a request that ends early keeps its position, with its output discarded, until the worker lets go too.
"""

import logging
from dataclasses import dataclass

from frontend.failures import BatchFailed, Failure, ItemFailed
from frontend.job import Job
from frontend.job_queue import JobQueue
from frontend.worker import Worker, error_text
from protocol import batch
from protocol.errors import ProtocolError
from protocol.messages import CAN_CANCEL, Content, Reply

logger = logging.getLogger(__name__)


@dataclass
class _Position:
    job: Job
    has_failed: bool = False  # the worker sent an error without `last`


class RollingBatch:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._positions: list[_Position] = []
        self._needs_reset = False

    @property
    def free_slots(self) -> int:
        return self._capacity - len(self._positions)

    async def run(self, queue: JobQueue, worker: Worker, timeout: float) -> None:
        """Step until the worker is lost. Nothing yields between a reply and the next step, so clients come second."""
        can_cancel = CAN_CANCEL in worker.ready.capabilities
        while True:
            if not self._positions:
                await queue.wait()
            properties, content = self.next_step(queue.take(self.free_slots), can_cancel)
            self.apply(await worker.call(properties, content, timeout))

    def next_step(self, newcomers: list[Job], can_cancel: bool) -> tuple[dict[str, str], Content]:
        known = len(self._positions)
        content = [(batch.item_key(index, "data"), b"") for index in range(known)]
        properties = {batch.BATCH_SIZE: str(known + len(newcomers))}
        if self._needs_reset:
            properties[batch.RESET], self._needs_reset = "true", False
        if can_cancel and (ended := [index for index, held in enumerate(self._positions) if held.job.has_ended]):
            properties[batch.CANCELLED] = batch.join_positions(ended)
        if typed := [index for index, job in enumerate(newcomers, start=known) if job.is_typed]:
            properties[batch.TYPED] = batch.join_positions(typed)

        for index, job in enumerate(newcomers, start=known):
            properties |= {batch.item_key(index, name): value for name, value in job.properties.items()}
            content += [(batch.item_key(index, name), value) for name, value in job.content if name != "seed"]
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
            if (header := batch.split_reply_header_key(key)) and header[0] < len(items):
                self._positions[header[0]].job.headers[header[1]] = value
        for position, item in zip(self._positions, items, strict=True):
            if item.code:
                position.job.end(ItemFailed(item.error, item.code))
                position.has_failed = True
            position.job.write(item.events if position.job.is_typed else item.data)
            if item.last:
                position.job.end()
        self._positions = [position for position, item in zip(self._positions, items, strict=True) if not item.last]

        # A failed item's `last` may never come. Once nobody would be hurt, a reset takes its place.
        if self._positions and all(position.has_failed for position in self._positions):
            self._positions, self._needs_reset = [], True

    def fail(self, failure: Failure) -> None:
        """End the requests that the worker was sent. Those still in the queue are unharmed."""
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
