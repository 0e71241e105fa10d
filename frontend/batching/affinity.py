"""Which worker is likely to have the start of a prompt in its prefix cache. A wrong guess costs only time."""

from collections import OrderedDict
from collections.abc import Sequence

_SHORTEST_TOKENS = 128  # a worker computes less in about a step
_BYTES_PER_TOKEN = 4
_DOUBLINGS = 8
_NAMES_KEPT = 4096


def name_prefixes(prompt: bytes | Sequence[int], tenant: str | None, adapter: str | None) -> list[int]:
    """A name for the first 128 tokens, the first 256 and so on. Where only the worker tokenises, bytes stand in."""
    shortest = _SHORTEST_TOKENS * (_BYTES_PER_TOKEN if isinstance(prompt, bytes) else 1)
    lengths = [length for doublings in range(_DOUBLINGS) if (length := shortest << doublings) <= len(prompt)]
    starts = (prompt[:length] if isinstance(prompt, bytes) else tuple(prompt[:length]) for length in lengths)
    return [hash((start, tenant, adapter)) for start in starts]


class RecentPrefixes:
    """Those that one worker was sent."""

    def __init__(self) -> None:
        self._names: OrderedDict[int, None] = OrderedDict()

    def count(self, names: list[int]) -> int:
        return sum(name in self._names for name in names)

    def add(self, names: list[int]) -> None:
        for name in names:
            self._names[name] = None
            self._names.move_to_end(name)
        while len(self._names) > _NAMES_KEPT:
            self._names.popitem(last=False)
