"""Arrays for kernels: aligned, zeroed, and backed by memory only where they are written."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    # Huge pages spare the TLB while weights stream by. Only Linux has the hint, and it may be compiled out.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count).reshape(shape)
