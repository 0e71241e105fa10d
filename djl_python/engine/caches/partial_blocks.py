"""The cached tokens past a prompt's last whole block. Deep in a context they cost as much as a short tool result."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import starmap, takewhile
from operator import eq

from djl_python.engine.caches.blocks import BlockPool


class PartialBlocks:
    """For each prefix, it knows the latest block that followed. A prompt that begins that block alike gets a copy."""

    def __init__(self, pool: BlockPool, copy: Callable[[int, int], None]) -> None:
        self._pool, self._copy = pool, copy
        self._following: OrderedDict[bytes, tuple[bytes, list[int]]] = OrderedDict()

    def note(self, previous: bytes, name: bytes, tokens: list[int]) -> None:
        """Of a published block, which need not be full."""
        self._following[previous] = name, tokens
        self._following.move_to_end(previous)
        while len(self._following) > self._pool.touched:
            self._following.popitem(last=False)

    def reuse(self, previous: bytes, tokens: list[int], target: int) -> int:
        """Returns how many of `tokens` the block `target` now holds."""
        name, known = self._following.get(previous, (b"", []))
        shared: int = sum(takewhile(bool, starmap(eq, zip(known, tokens, strict=False))))
        if not (shared and (found := self._pool.find([name]))):
            return 0
        self._copy(found[0], target)
        return shared
