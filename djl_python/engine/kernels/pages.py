"""The KV pool: its layout, and how a token's key and value get there.

In int8, a key is rotated and rounded as a column of weights is, so queries meet it in the int8 tile. A value is only
rounded. Each has a scale of its own, which no later token changes.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, Integers, allocate, round_up
from djl_python.engine.kernels.panels import if_int8, narrow, on_stack
from djl_python.engine.kernels.quantization import MIXED, rotate

BLOCK_TOKENS = 32
STRETCH = 8 * BLOCK_TOKENS  # positions whose scores are computed together
WIDEST_INT8_HEAD = 1024

KvType = Literal["float32", "float16", "int8"]
_ENTRIES = {"float32": (np.float32, np.float32), "float16": (np.uint16, np.uint16), "int8": (np.int32, np.int8)}

_head_of_floats = on_stack(WIDEST_INT8_HEAD)


class Pages(NamedTuple):
    """As panels. Blocks come first, so memory is touched in the order that blocks are used."""

    keys: NDArray[Any]  # [blocks, layers, KV heads, BLOCK_TOKENS / PANEL, steps, PANEL tokens]
    values: NDArray[Any]  # [blocks, layers, KV heads, head size / PANEL, BLOCK_TOKENS, PANEL dimensions]
    scales: Floats  # [blocks, layers, KV heads, those of a block's keys and then of its values]; none for floats
    head_size: int

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [array for array in self[:3] if array.size]


def allocate_pages(blocks: int, layers: int, heads: int, head_size: int, kind: KvType) -> Pages:
    (keys, values), each = _ENTRIES[kind], (blocks, layers, heads)
    steps = round_up(head_size, MIXED) // 4 if kind == "int8" else head_size
    return Pages(
        allocate(*each, BLOCK_TOKENS // PANEL, steps, PANEL, dtype=keys),
        allocate(*each, round_up(head_size, PANEL) // PANEL, BLOCK_TOKENS, PANEL, dtype=values),
        allocate(*each, 2 * BLOCK_TOKENS * (kind == "int8")),
        head_size,
    )


@kernel
def _write_floats(keys: NDArray[Any] | None, values: NDArray[Any], slot: int, key: Floats, value: Floats) -> None:
    if keys is not None:
        for index in range(len(keys)):
            keys[index, slot % PANEL] = narrow(keys, key[index])
        for part in range(len(values)):
            source, target = value[part * PANEL :], values[part, slot]
            for index in range(PANEL):  # past the head's end these are padding, whose products nobody reads
                target[index] = narrow(values, source[index])


@kernel
def _round(entries: Floats, size: int) -> np.float32:
    """Make each a whole number up to 127. Returns their scale, which keeps any NaN."""
    peak = np.float32(1e-30).view(np.int32)
    for index in range(size):
        peak = max(peak, np.float32(entries[index]).view(np.int32) & 0x7FFF_FFFF)
    scale = np.float32(np.int32(peak).view(np.float32) / 127)
    factor = np.float32(1 / scale)
    for index in range(size):
        entries[index] = np.rint(entries[index] * factor)
    return scale


@kernel
def _write_int8(
    keys: NDArray[Any] | None, values: NDArray[Any], scales: Floats, slot: int, key: Floats, value: Floats
) -> None:
    if keys is not None:
        levels, depth = _head_of_floats(), 4 * len(keys)
        for index in range(depth):
            levels[index] = key[index] if index < len(key) else 0
        rotate(levels, depth)
        scales[slot] = _round(levels, depth)
        for step in range(len(keys)):
            quad = 0
            for index in range(4):
                quad |= int(levels[4 * step + index]) + 128 << 8 * index
            keys[step, slot % PANEL] = quad
        for index in range(len(key)):
            levels[index] = value[index]
        scales[BLOCK_TOKENS + slot] = _round(levels, len(key))
        for index in range(len(key)):
            values[index // PANEL, slot, index % PANEL] = levels[index]


@kernel
def write_kv(pages: Pages, layer: int, head: int, table: Integers, position: int, key: Floats, value: Floats) -> None:
    block, slot = table[position // BLOCK_TOKENS], position % BLOCK_TOKENS
    keys, values = pages.keys[block, layer, head, slot // PANEL], pages.values[block, layer, head]
    _write_floats(if_int8(keys, None, keys), values, slot, key, value)
    scales = pages.scales[block, layer, head]
    _write_int8(if_int8(keys, keys, None), values, scales, slot, key[: pages.head_size], value)
