"""Stored responses. They live in memory, bounded in bytes and in age, and each API key has a store of its own."""

import asyncio
import json
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from frontend.api.answering import Json
from frontend.http import framing

_OVERHEAD = 64  # about what a small object, or a place in a chain, takes beside its bytes


class StoredItems:
    """The input or the output of one response. All later responses of its chain share it."""

    def __init__(self, items: list[Json]) -> None:
        self.packed = framing.dump_each(items)

    def read(self) -> list[Json]:
        items: list[Json] = json.loads(self.packed)
        return items


@dataclass(eq=False)
class StoredResponse:
    id: str
    inputs: tuple[StoredItems, ...]  # those of the whole chain, and last its own
    describe: Callable[[], bytes] = bytes  # gives the response as it stands
    cancel: Callable[[], None] | None = None  # only in the background
    output: StoredItems | None = None  # once it has ended
    events: list[bytes] = field(default_factory=list)  # by their sequence number
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    size: int = 0  # without the items
    stored_at: float = 0

    @property
    def history(self) -> tuple[StoredItems, ...]:
        return (*self.inputs, self.output) if self.output else self.inputs


class ResponseStore:
    """The oldest response goes first. Its items stay for as long as a later one needs them."""

    def __init__(self, most_bytes: int, most_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.size = 0
        self._most_bytes, self._most_seconds, self._clock = most_bytes, most_seconds, clock
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._uses: Counter[StoredItems] = Counter()

    def find(self, response_id: str) -> StoredResponse | None:
        self._trim()
        return self._responses.get(response_id)

    def add(self, response: StoredResponse) -> None:
        self._responses[response.id], response.stored_at = response, self._clock()
        self._count(response.inputs, 1)
        self._grow(response, _OVERHEAD * (16 + len(response.inputs)))

    def add_event(self, response: StoredResponse, event: bytes) -> None:
        response.events.append(event)
        response.changed.set()
        self._grow(response, len(event) + _OVERHEAD)

    def finish(self, response: StoredResponse, described: bytes, output: list[Json]) -> None:
        response.describe, response.output = lambda: described, StoredItems(output)
        response.changed.set()
        if response.id in self._responses:
            self._count((response.output,), 1)
        self._grow(response, len(described))

    def remove(self, response: StoredResponse) -> None:
        """One that runs in the background ends, since nobody could get its result."""
        if self._responses.pop(response.id, None):
            self.size -= response.size
            self._count(response.history, -1)
            if response.cancel:
                response.cancel()

    def _grow(self, response: StoredResponse, size: int) -> None:
        if response.id in self._responses:
            response.size += size
            self.size += size
            self._trim()

    def _count(self, shared: tuple[StoredItems, ...], change: int) -> None:
        for items in shared:
            was_used = items in self._uses
            self._uses[items] += change
            if not self._uses[items]:
                del self._uses[items]
            self.size += len(items.packed) * ((items in self._uses) - was_used)

    def _trim(self) -> None:
        while oldest := next(iter(self._responses.values()), None):
            if self.size <= self._most_bytes and self._clock() - oldest.stored_at <= self._most_seconds:
                return
            self.remove(oldest)
