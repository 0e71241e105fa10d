"""What the frontend keeps of a running request, so that another worker can go on with it."""

import io
from dataclasses import dataclass, field

import msgpack

from protocol.wire.generation import TokenEvent, validate_events


@dataclass
class Journal:
    memo: bytes = b""  # the worker's own note, which the frontend does not read
    events: bytearray = field(default_factory=bytearray)  # the `events` of every reply item so far, end to end

    def read_events(self) -> list[TokenEvent]:
        steps = msgpack.Unpacker(io.BytesIO(self.events))
        return [event for step in steps for event in validate_events(step)]


def encode_journals(journals: dict[int, Journal]) -> bytes:
    packed: bytes = msgpack.packb([(position, each.memo, each.events) for position, each in journals.items()])
    return packed


def decode_journals(packed: bytes | None) -> dict[int, Journal]:
    entries = msgpack.unpackb(packed) if packed else []
    return {position: Journal(memo, bytearray(events)) for position, memo, events in entries}
