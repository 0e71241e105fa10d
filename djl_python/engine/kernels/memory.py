"""Arrays for kernels: aligned, zeroed, and backed by memory only where they are written."""

import contextlib
import math
import mmap
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# Streams that lie a power of two apart compete for the same sets of the caches and the TLB. Two cache lines between
# them settle the one, and a page the other.
_LINES, _PAGE = 128, 4096
STAGGER_BYTES = _PAGE + _LINES


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    pages = mmap.mmap(-1, max(1, math.prod(shape) * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    return np.ndarray(shape, dtype, prefer_huge_pages(pages))


def allocate_rows(count: int, width: int) -> Floats:
    """For the inputs of a product, which reads a dozen rows side by side. Short ones share pages anyway."""
    return allocate(count, width + (_LINES if width % _PAGE else STAGGER_BYTES) // 4)


def prefer_huge_pages(pages: mmap.mmap) -> mmap.mmap:
    """They spare the TLB while weights stream by. Only Linux has the hint, and it may be compiled out."""
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def give_back(array: NDArray[Any], index: int) -> None:
    """Return the memory of `array[index]`, whose contents are lost. The array is one from `allocate`."""
    start, stop = round_up(index * array.strides[0], mmap.PAGESIZE), (index + 1) * array.strides[0]
    if (length := (stop - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        cast(mmap.mmap, array.base).madvise(mmap.MADV_DONTNEED, start, length)
