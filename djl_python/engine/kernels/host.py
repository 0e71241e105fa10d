"""What the host's vector unit offers."""

import os
import platform

from llvmlite import binding

IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
_FEATURES = {} if IS_ARM else binding.get_host_cpu_features()

HAS_VECTOR_UNIT = IS_ARM or all(_FEATURES.get(name) for name in ("avx2", "fma", "f16c"))

# Floats in a vector. LLVM splits a vector that is wider than the registers, so either width runs anywhere:
# NEON holds 8 lanes in two registers, and tests run the 16-lane code on AVX2.
LANES = int(os.environ.get("ROLLSERVE_LANES") or (16 if _FEATURES.get("avx512f") else 8))

# Columns that one tile produces. With 6 rows that is 12 running sums, which leaves AVX2 four registers for operands.
PANEL = 2 * LANES
TILE_ROWS = 6
