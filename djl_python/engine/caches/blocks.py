"""Accounting for the paged KV cache. The pages themselves belong to the runner."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass


def hash_block(previous: bytes, tokens: list[int]) -> bytes:
    """Name a full block by everything up to its end. Cryptographic, so no prompt can pose as another."""
    return hashlib.sha256(previous + array("q", tokens).tobytes()).digest()


@dataclass(frozen=True, eq=False)
class Published:
    """For as long as a pool gives this very object for a name, nothing writes to the block."""

    block: int


class BlockPool:
    """Reference-counted blocks. A published block stays findable after its release, until its space is needed.

    A block costs memory from its first use. Once `cache_blocks` are cached beside those in use, the pool evicts before
    it grows, so finished prompts alone never fill a large pool. `trim` gives back what a burst of requests took.
    """

    def __init__(self, capacity: int, block_tokens: int, cache_blocks: int, keeps_longest: bool = False) -> None:
        """With `keeps_longest`, `cache_blocks` rises to hold the longest sequence, and half as many beside it."""
        self.capacity = capacity
        self.block_tokens = block_tokens
        self.cache_blocks = cache_blocks
        self._beside_longest = cache_blocks // 2 if keeps_longest else 0
        self._references: list[int] = []  # one count for each block ever used
        self._free: list[int] = []
        self._trimmed: list[int] = []  # free, and with no memory behind them
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._published: dict[bytes, Published] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def touched(self) -> int:
        """Blocks that cost memory."""
        return len(self._references) - len(self._trimmed)

    @property
    def in_use(self) -> int:
        return self.touched - len(self._free) - len(self._evictable)

    def find(self, hashes: list[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for name in hashes:
            if name not in self._published:
                break
            found.append(self._published[name].block)
        return found

    def look_up(self, name: bytes) -> Published | None:
        """Any thread may ask."""
        return self._published.get(name)

    def acquire(self, cached: list[int], new: int) -> list[int] | None:
        """Take a reference to each cached block and to `new` empty ones, or to none if they do not all fit."""
        revived = sum(block in self._evictable for block in cached)
        if self.in_use + revived + new > self.capacity:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = cached + [self._take_empty() for _ in range(new)]
        for block in blocks:
            self._references[block] += 1
        return blocks

    def publish(self, block: int, name: bytes) -> None:
        """Offer a block for reuse. Nothing may write to it any more."""
        if name not in self._published:
            self._published[name] = Published(block)
            self._hash_by_block[block] = name

    def forget(self, name: bytes) -> None:
        """Withdraw a published block, if it is still there."""
        if published := self._published.pop(name, None):
            del self._hash_by_block[block := published.block]
            if block in self._evictable:
                del self._evictable[block]
                self._free.append(block)

    def release(self, blocks: list[int]) -> None:
        if self._beside_longest:
            self.cache_blocks = max(self.cache_blocks, len(blocks) + self._beside_longest)
        # The tail is evicted first: a block is of no use without those before it.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def trim(self, most: int | None = None) -> list[int]:
        """Keep no more than `cache_blocks` beside those in use. The caller frees the memory of the returned ones."""
        surplus = self.touched - self.in_use - self.cache_blocks
        surplus = surplus if most is None else min(surplus, most)
        self._trimmed += (blocks := [self._free.pop() if self._free else self._evict() for _ in range(surplus)])
        return blocks

    def _take_empty(self) -> int:
        if self._free:
            return self._free.pop()
        if self._evictable and (len(self._evictable) >= self.cache_blocks or self.touched == self.capacity):
            return self._evict()
        if self._trimmed:
            return self._trimmed.pop()
        self._references.append(0)
        return len(self._references) - 1

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._published[self._hash_by_block.pop(block)]
        return block
