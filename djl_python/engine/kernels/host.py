"""The vector units that the kernels know, and which of them this CPU has."""

import contextlib
import ctypes
import os
import platform
import sys
from typing import Literal, NamedTuple

from llvmlite import binding


class VectorUnit(NamedTuple):
    """A tile keeps two vectors of sums for each row. Its height leaves just enough registers for the operands."""

    name: str
    features: tuple[str, ...]  # as LLVM names them
    lanes: int  # floats in a vector. LLVM splits one that is wider than the registers, as NEON's are.
    float_rows: int
    byte_rows: int
    byte_dot: Literal["pairs", "vnni", "sdot", "i8mm", "portable"]


_AVX2 = "avx2", "fma", "f16c"
_AVX512 = *_AVX2, "avx512f", "avx512bw"

# Best first.
X86_UNITS = (
    VectorUnit("AVX-512 VNNI", (*_AVX512, "avx512vnni"), 16, 12, 12, "vnni"),
    VectorUnit("AVX-512", _AVX512, 16, 12, 12, "pairs"),
    VectorUnit("AVX-VNNI", (*_AVX2, "avxvnni"), 8, 6, 6, "vnni"),
    VectorUnit("AVX2", _AVX2, 8, 6, 4, "pairs"),
)
ARM_UNITS = (
    VectorUnit("NEON i8mm", ("dotprod", "i8mm"), 8, 6, 6, "i8mm"),
    VectorUnit("NEON dot product", ("dotprod",), 8, 6, 6, "sdot"),
    VectorUnit("NEON", (), 8, 6, 4, "portable"),
)
PORTABLE_UNITS = {
    8: VectorUnit("portable", (), 8, 6, 4, "portable"),
    16: VectorUnit("portable", (), 16, 8, 8, "portable"),
}

IS_ARM = platform.machine().lower() in ("arm64", "aarch64")


# LLVM does not list these on Linux. For each: the entry of the auxiliary vector that has it, and its bit.
_ARM_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13)}


def _find_features() -> set[str]:
    features = set()
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
        features |= {name for name, has in binding.get_host_cpu_features().items() if has}
    if IS_ARM and sys.platform == "linux":
        read = ctypes.CDLL(None).getauxval
        features |= {name for name, (entry, bit) in _ARM_CAPABILITIES.items() if read(entry) >> bit & 1}
    allowed = os.environ.get("NUMBA_CPU_FEATURES")  # Numba then compiles for no others
    return {name for name in features if allowed is None or f"+{name}" in allowed.split(",")}


FEATURES = _find_features()
_NATIVE = next((unit for unit in (ARM_UNITS if IS_ARM else X86_UNITS) if FEATURES.issuperset(unit.features)), None)
HAS_VECTOR_UNIT = _NATIVE is not None

# Either portable form runs anywhere, which is how tests reach the other width.
UNIT = PORTABLE_UNITS[int(lanes)] if (lanes := os.environ.get("ROLLSERVE_LANES")) else _NATIVE or PORTABLE_UNITS[8]
LANES = UNIT.lanes
PANEL = 2 * LANES  # columns that one tile produces
HAS_BFLOAT16_DOT = UNIT in X86_UNITS and LANES == 16 and "avx512bf16" in FEATURES
