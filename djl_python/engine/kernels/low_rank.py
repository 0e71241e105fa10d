"""What LoRA adapters add to a product. Each row has its own adapter, or none, and no row's sums involve another's."""

from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import ADD, address, floats_at, multiply
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.vectors import broadcast, fma, lane_sum, load

RANKS_AT_ONCE = 4
TILE_ROWS = 12


class Update(NamedTuple):
    """An entry of `LowRank.updates`. Adapters differ in shape, so they come as addresses. Padding is zeros."""

    down: int  # [rank, depth]
    up: int  # [panels, rank, PANEL]
    rank: int  # a multiple of RANKS_AT_ONCE, and 0 for a module that is left alone
    depth: int  # a multiple of LANES
    panels: int
    column: int  # of the product, where this module's outputs begin


class LowRank(NamedTuple):
    """A step's adapters. A site is a product, which may join several modules."""

    tiles: Integers  # [tiles, 3]: a first row, an end row, and the adapter that they share
    updates: Integers  # [adapters, sites, modules, fields of Update]
    reduced: Floats  # [threads, TILE_ROWS, the highest rank]


NO_ADAPTERS = LowRank(np.zeros((0, 3), np.int64), np.zeros((0, 0, 0, 0), np.int64), np.zeros((0, 0, 0), np.float32))


@kernel
def _reduce(inputs: Floats, down: Floats, reduced: Floats) -> None:
    """`inputs @ down.T`, as dot products: a panel would be mostly padding at the usual ranks."""
    for rank in range(0, len(down), RANKS_AT_ONCE):
        for row in range(len(inputs)):
            first = second = third = fourth = broadcast(0.0)
            for index in range(0, down.shape[1], LANES):
                values = load(inputs[row], index)
                first = fma(values, load(down[rank], index), first)
                second = fma(values, load(down[rank + 1], index), second)
                third = fma(values, load(down[rank + 2], index), third)
                fourth = fma(values, load(down[rank + 3], index), fourth)
            reduced[row, rank], reduced[row, rank + 1] = lane_sum(first), lane_sum(second)
            reduced[row, rank + 2], reduced[row, rank + 3] = lane_sum(third), lane_sum(fourth)


@kernel
def add_low_rank(thread: PoolThread, inputs: Floats, adapters: LowRank, site: int, outputs: Floats) -> None:
    """One task serves all modules of a site, since the last panel of one may reach into the columns of the next."""
    if not len(adapters.tiles):
        return
    for task in phase(thread, len(adapters.tiles)):
        first, end = adapters.tiles[task, 0], adapters.tiles[task, 1]
        updates, reduced = adapters.updates[adapters.tiles[task, 2], site], adapters.reduced[thread.rank, : end - first]
        for module in range(len(updates)):
            entry = updates[module]
            update = Update(entry[0], entry[1], entry[2], entry[3], entry[4], entry[5])
            _reduce(inputs[first:end], floats_at(update.down, update.rank, update.depth), reduced)
            panel_bytes = 4 * update.rank * PANEL
            for panel in range(update.panels):
                target = outputs[first:end, update.column + panel * PANEL :]
                up = floats_at(update.up + panel * panel_bytes, update.rank, PANEL)
                multiply(reduced, up, 0, target, ADD, address(up) + panel_bytes)
