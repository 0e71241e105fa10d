"""One step on the wire: the call that lists the batch, and the items of its reply."""

from collections.abc import Iterable

from frontend.failures import BatchFailed
from frontend.jobs.job import Job
from frontend.workers.worker import error_text
from protocol.config.settings import MAX_POSITIONS
from protocol.errors import ProtocolError
from protocol.wire import batch
from protocol.wire.journal import encode_journals
from protocol.wire.messages import Content, Reply

_KNOWN_ITEMS = [(batch.item_key(position, "data"), b"") for position in range(MAX_POSITIONS)]


class Step:
    def __init__(self, known: int, newcomers: list[Job]) -> None:
        self.content: Content = _KNOWN_ITEMS[:known]
        self.properties = {batch.BATCH_SIZE: str(known + len(newcomers))}
        self._newcomers = dict(enumerate(newcomers, start=known))
        self.mark(batch.TYPED, (position for position, job in self._newcomers.items() if job.is_typed))
        for position, job in self._newcomers.items():
            self.properties |= {batch.item_key(position, name): value for name, value in job.properties.items()}
            # Every item has a `data`, even one that came as a form with other fields.
            entries = job.content if any(name == "data" for name, _ in job.content) else [*job.content, ("data", b"")]
            self.content += [(batch.item_key(position, name), value) for name, value in entries if name != "seed"]
            self.content.append((batch.item_key(position, "seed"), str(job.seed).encode()))

    def mark(self, key: str, positions: Iterable[int]) -> None:
        if marked := list(positions):
            self.properties[key] = batch.join_positions(marked)

    def add_journals(self) -> None:
        if journals := {position: job.journal for position, job in self._newcomers.items()}:
            self.content.append((batch.JOURNALS, encode_journals(journals)))


def read_items(reply: Reply, expected: int) -> list[batch.Item]:
    if reply.code != 200:
        raise BatchFailed(error_text(reply), reply.code if reply.code >= 400 else None)
    if len(reply.content) != expected:
        raise BatchFailed(f"The handler answered {len(reply.content)} items for a batch of {expected}")
    try:
        return [batch.decode_item(value) for _, value in reply.content]
    except ProtocolError as error:
        raise BatchFailed(f"The handler sent a {error}") from None
