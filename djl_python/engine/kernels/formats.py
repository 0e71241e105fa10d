"""What a format of weights gives the rest of the engine. Its kernels are bound to their records as closures."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.memory import Floats, allocate

QuantizedRows = NDArray[np.int8]  # [rows, groups, bytes]: a product's inputs in 8 bits

SPARE_ROWS = 16  # after the last row of codes, which AMX reads in runs of so many

_CACHE_LINE = 64


class Rounding(NamedTuple):
    """How a product's inputs become `QuantizedRows`."""

    encode: Callable[..., None]  # of the record, a row of floats, the codes, and the row's index among those
    record: tuple[Any, ...]
    groups: int
    group_bytes: int
    by_group: bool = False  # in memory, all rows' first groups come first

    def allocate(self, rows: int) -> QuantizedRows:
        """Never contiguous, so that Numba gives all layouts one type."""
        outer, inner = (max(2, count) for count in (rows + SPARE_ROWS, self.groups)[:: -1 if self.by_group else 1])
        # What lies an odd number of lines apart falls in different sets of the caches.
        size = inner * self.group_bytes
        memory = allocate(outer, _CACHE_LINE * (size // _CACHE_LINE + 1 | 1), dtype=np.int8)
        codes = memory[:, :size].reshape(outer, inner, -1)
        return codes.swapaxes(0, 1) if self.by_group else codes


class Packed(NamedTuple):
    """A stack of matrices of one shape and format, such as a layer's experts. A panel is `PANEL` of their columns."""

    record: tuple[Any, ...]
    panels: int
    # Of the record, a matrix's index, a panel's, the inputs as floats and as codes, the outputs, and whether to add.
    multiply: Callable[..., None]
    read_column: Callable[..., None]  # of the record, a column of the first matrix, and the floats to write
    rounding: Rounding | None = None
    biases: Floats = np.zeros((1, 0), np.float32)  # [matrices, columns], or with no columns
    column: int = 0  # where these begin, among the outputs of a product that has several formats
