"""Write a large JSON text in short parts, since one call of the encoder holds the GIL until it is done."""

from collections.abc import Iterator
from json import JSONEncoder
from typing import Any

_CHARACTERS_IN_A_PART = 2**18
_CHARACTERS_IN_A_RUN = 2**12
_ITEMS_IN_A_PART = 2**9


class WrittenArray:
    """Keeps its items as JSON text, which takes a fraction of their memory and none of the garbage collector's time."""

    def __init__(self, encoder: JSONEncoder, start: "WrittenArray | None" = None) -> None:
        """It begins with the items of `start`, which it shares."""
        self._encoder = encoder
        self._start = start
        self._runs: list[str] = []

    def append(self, item: Any) -> None:
        text = self._encoder.encode(item)
        if self._runs and len(self._runs[-1]) < _CHARACTERS_IN_A_RUN:
            self._runs[-1] += self._encoder.item_separator + text
        else:
            self._runs.append(text)

    def runs(self) -> Iterator[str]:
        if self._start:
            yield from self._start.runs()
        yield from self._runs


def write_in_parts(value: Any, encoder: JSONEncoder) -> Iterator[str]:
    """The parts join to `encoder.encode(value)`, if keys are strings.

    An iterator stands for an array whose items may be large too. The items of a list must be small.
    """
    comma = encoder.item_separator
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield (comma if index else "") + encoder.encode(key) + encoder.key_separator
            yield from write_in_parts(item, encoder)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield comma if index else ""
            yield from write_in_parts(item, encoder)
        yield "]"
    elif isinstance(value, list | WrittenArray):
        runs = _encode_slices(value, _ITEMS_IN_A_PART, encoder) if isinstance(value, list) else value.runs()
        yield "["
        yield from (comma + run if index else run for index, run in enumerate(runs))
        yield "]"
    elif isinstance(value, str) and len(value) > _CHARACTERS_IN_A_PART:
        yield '"'
        yield from _encode_slices(value, _CHARACTERS_IN_A_PART, encoder)
        yield '"'
    else:
        yield encoder.encode(value)


def _encode_slices(value: str | list[Any], size: int, encoder: JSONEncoder) -> Iterator[str]:
    """Without their quotes or brackets."""
    return (encoder.encode(value[start : start + size])[1:-1] for start in range(0, len(value), size))
