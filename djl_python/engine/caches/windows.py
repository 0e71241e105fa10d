"""Keys and values of the layers that see only a window. A sequence lets go of each block that it has left behind.

Those blocks stay cached like any other, so none is lost before its memory is needed.
"""

from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.caches.layer_cache import LayerCache, PoolMemory
from djl_python.engine.kernels.attention import first_block_read
from djl_python.engine.kernels.pages import BLOCK_TOKENS, STRETCH
from djl_python.engine.sequence import Chunk, TokenSequence, Window


def most_blocks_held(window: int, step_tokens: int) -> int:
    return (window + STRETCH + step_tokens) // BLOCK_TOKENS + 1


class WindowCache(LayerCache):
    def __init__(self, pool: BlockPool, memory: PoolMemory, window: int, step_tokens: int) -> None:
        self.pool, self.memory = pool, memory
        self._window, self._step_tokens = window, step_tokens

    def needs(self, names: list[bytes], blocks: int) -> list[bytes]:
        return names[first_block_read(blocks * BLOCK_TOKENS, self._window) : blocks]

    def admit(self, sequence: TokenSequence, names: list[bytes]) -> bool:
        first = first_block_read(len(names) * BLOCK_TOKENS, self._window)
        return self._start(sequence, first, self.pool.find(names[first:]), len(names) * BLOCK_TOKENS)

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> bool:
        (first, blocks), (whole, filled) = leader.window, divmod(leader.num_computed, BLOCK_TOKENS)
        if not self._start(follower, first, blocks[: whole - first], leader.num_computed):
            return False
        if filled:
            self.memory.copy(blocks[whole - first], follower.window.blocks[whole - first])
        return True

    def grow(self, sequence: TokenSequence, drafts: int) -> bool:
        first, blocks = sequence.window
        missing = self._end(sequence, sequence.num_computed, drafts) - first - len(blocks)
        blocks += (new := self.pool.acquire([], max(0, missing))) or []
        return new is not None

    def complete(self, chunk: Chunk, names: list[bytes]) -> None:
        first, blocks = chunk.sequence.window
        for index, name in enumerate(names, start=chunk.start // BLOCK_TOKENS):
            self.pool.publish(blocks[index - first], name)
        if (behind := first_block_read(chunk.end, self._window) - first) > 0:
            self.pool.release(blocks[:behind])
            chunk.sequence.window = Window(first + behind, blocks[behind:])

    def vacate(self, sequence: TokenSequence) -> None:
        self.pool.release(sequence.window.blocks)
        sequence.window = Window(0, [])

    def _start(self, sequence: TokenSequence, first: int, shared: list[int], computed: int) -> bool:
        blocks = self.pool.acquire(shared, self._end(sequence, computed, 0) - first - len(shared))
        sequence.window = Window(first, blocks or [])
        return blocks is not None

    def _end(self, sequence: TokenSequence, computed: int, drafts: int) -> int:
        """The blocks up to the end of its next chunk, at its longest."""
        return -(-min(len(sequence.tokens) + drafts, computed + self._step_tokens) // BLOCK_TOKENS)
