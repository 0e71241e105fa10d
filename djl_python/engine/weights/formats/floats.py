"""The floating-point types of a checkpoint. numpy has no bfloat16, so 16-bit floats are handled as their bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.memory import Floats

FLOAT_TYPES: dict[str, type] = {"BF16": np.uint16, "F16": np.uint16, "F32": np.float32}
_INFINITY_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000}  # without its sign, any NaN is greater


def is_finite(stored: NDArray[Any], dtype: str) -> bool:
    bits = stored.view(f"u{stored.itemsize}")
    return bool((bits & (np.iinfo(bits.dtype).max >> 1)).max(initial=0) < _INFINITY_BITS[dtype])


def widen(stored: NDArray[Any], dtype: str) -> Floats:
    if dtype == "BF16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)


def to_bfloat16(finite: Floats) -> NDArray[np.uint16]:
    bits = np.ascontiguousarray(finite).view(np.uint32)
    return np.asarray(bits + 0x7FFF + (bits >> 16 & 1) >> 16, np.uint16)


def power_of_two(exponents: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """2 ** (x - 128), as bfloat16."""
    powers = np.exp2(np.arange(-128, 128)).astype(np.float32).view(np.uint32) >> 16
    return powers.astype(np.uint16)[exponents]
