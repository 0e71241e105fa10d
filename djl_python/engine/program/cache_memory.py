"""The memory behind a model's pools. Layers first say what they need, and then a pool is given its size."""

from collections import Counter

import numpy as np

from djl_python.engine.kernels.attention import BLOCK_TOKENS, Pages, allocate_pages
from djl_python.engine.kernels.memory import Floats, allocate, give_back

HeadShape = tuple[int, int]  # KV heads, and their size


class PageMemory:
    """Keys and values. Layers of one shape share their arrays."""

    def __init__(self, is_float16: bool) -> None:
        self.pages: dict[HeadShape, Pages] = {}
        self._layers: Counter[HeadShape] = Counter()
        self._is_float16 = is_float16

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * sum(pages.bytes_per_token for pages in self._allocate(1).values())

    def add_layer(self, shape: HeadShape) -> int:
        """Returns its index in the pages of that shape."""
        self._layers[shape] += 1
        return self._layers[shape] - 1

    def reserve(self, blocks: int) -> None:
        self.pages = self._allocate(blocks)

    def give_back(self, block: int) -> None:
        for pages in self.pages.values():
            pages.give_back(block)

    def copy(self, source: int, target: int) -> None:
        for array in (array for pages in self.pages.values() for array in pages):
            array[target] = array[source]

    def copy_unshared(self, source: list[int], target: list[int], tokens: int) -> None:
        """Two block tables share the full blocks of their first `tokens`. This copies the rest."""
        index, filled = divmod(tokens, BLOCK_TOKENS)
        if filled:
            self.copy(source[index], target[index])

    def _allocate(self, blocks: int) -> dict[HeadShape, Pages]:
        return {shape: allocate_pages(blocks, count, *shape, self._is_float16) for shape, count in self._layers.items()}


class StateMemory:
    """Recurrent state. A block is a slot, which holds that of all layers for one sequence."""

    def __init__(self) -> None:
        self.slots: Floats = np.zeros((0, 0), np.float32)
        self._floats = 0

    @property
    def block_bytes(self) -> int:
        return 4 * self._floats

    def add_layer(self, floats: int) -> int:
        """Returns where its state begins in a slot."""
        self._floats += floats
        return self._floats - floats

    def reserve(self, blocks: int) -> None:
        self.slots = allocate(blocks, self._floats)

    def give_back(self, block: int) -> None:
        give_back(self.slots, block)

    def copy(self, source: int, target: int) -> None:
        self.slots[target] = self.slots[source]
