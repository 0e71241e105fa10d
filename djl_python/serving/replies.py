"""A step's reply has an item for each request. Its writer makes one from the request's new token events."""

from typing import Any, TypeVar

import msgpack

from protocol.wire.generation import GenerationRequest, TokenEvent, encode_events

Item = dict[str, Any]  # one position's reply; docs/protocol.md lists its keys
Holder = TypeVar("Holder")


def failed_item(error: str, code: int = 424) -> Item:
    return {"data": "", "last": True, "code": code, "error": error}


def unfinished(holders: list[Holder], items: list[Item]) -> list[Holder]:
    """What stands at each position, less those whose item is the last."""
    return [holder for holder, item in zip(holders, items, strict=True) if not item["last"]]


class ResumeState:
    """What a resume needs beside the body and the events. A request's first worker writes it, and sends it once."""

    def __init__(self, packed: bytes = b"") -> None:
        self.notes: dict[str, Any] = msgpack.unpackb(packed) if packed else {}
        self._is_sent = bool(packed)

    def add_to(self, item: Item) -> Item:
        was_sent, self._is_sent = self._is_sent, True
        return item if was_sent or not self.notes else item | {"memo": msgpack.packb(self.notes)}


class ItemWriter:
    """This one is for a typed request, whose events leave as they are."""

    is_typed = True

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self._has_images = bool(request.images)
        self._resume: ResumeState | None = None

    @property
    def is_slow_to_end(self) -> bool:
        """The last `write` may take long, and is safe on another thread."""
        return False

    def keep_journal(self, resume: ResumeState) -> None:
        """Give items what a resume needs."""
        self._resume = resume

    def write(self, events: list[TokenEvent]) -> Item:
        """The fields of an item that carry these events, or an error."""
        item: Item = {"data": "", "events": encode_events(events)}
        item |= {"prompt_tokens": self.request.input_tokens} if self._has_images else {}
        return self._resume.add_to(item) if self._resume else item
