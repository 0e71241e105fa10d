"""The memory behind a model's pools. Layers first say what they need, and then a pool is given its size."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.memory import Floats, allocate, give_back
from djl_python.engine.kernels.page_products import PageProducts
from djl_python.engine.kernels.pages import BLOCK_TOKENS, WIDEST_INT8_HEAD, KvType, Pages, allocate_pages

HeadShape = tuple[int, int]  # KV heads, and their size


class PageMemory:
    """Keys and values. Layers of one shape share their arrays."""

    def __init__(self, kind: KvType, is_kept: bool = True) -> None:
        """Unless they are kept for later steps, each layer overwrites those of the one before."""
        self.pages: dict[HeadShape, Pages] = {}
        self.products: dict[HeadShape, PageProducts] = {}
        self._layers: Counter[HeadShape] = Counter()
        self._kind, self._is_kept = kind, is_kept

    @property
    def block_bytes(self) -> int:
        return sum(array.nbytes for pages in self._allocate(1).values() for array in pages.arrays)

    def add_layer(self, shape: HeadShape) -> int:
        """Returns its index in the pages of that shape."""
        if self._kind == "int8" and shape[1] > WIDEST_INT8_HEAD:
            raise Unsupported(f"the kernels do not cover an int8 KV cache for heads of over {WIDEST_INT8_HEAD} entries")
        self._layers[shape] = self._layers[shape] * self._is_kept + 1
        return self._layers[shape] - 1

    def reserve(self, blocks: int) -> None:
        self.pages = self._allocate(blocks)
        self.products = {shape: PageProducts.over(pages) for shape, pages in self.pages.items()}

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [array for pages in self.pages.values() for array in pages.arrays]

    def give_back(self, block: int) -> None:
        for array in self.arrays:
            give_back(array, block)

    def copy(self, source: int, target: int) -> None:
        for array in self.arrays:
            array[target] = array[source]

    def copy_unshared(self, source: list[int], target: list[int], tokens: int) -> None:
        """Two block tables share the full blocks of their first `tokens`. This copies the rest."""
        index, filled = divmod(tokens, BLOCK_TOKENS)
        if filled:
            self.copy(source[index], target[index])

    def _allocate(self, blocks: int) -> dict[HeadShape, Pages]:
        return {shape: allocate_pages(blocks, count, *shape, self._kind) for shape, count in self._layers.items()}


class StateMemory:
    """Recurrent state. A block is a slot, which holds that of all layers for one sequence."""

    def __init__(self) -> None:
        self.slots: Floats = np.zeros((0, 0), np.float32)
        self._floats = 0

    @property
    def block_bytes(self) -> int:
        return 4 * self._floats

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.slots]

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
