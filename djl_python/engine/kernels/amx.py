"""Products on AMX, where the CPU has it, the system allows it, and it gives what the vector unit gives."""

import ctypes
import functools
import logging
import sys
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from djl_python.engine.kernels import amx_tile, panels
from djl_python.engine.kernels.compiler import entry_point, instruction, kernel
from djl_python.engine.kernels.formats import SPARE_ROWS, QuantizedRows
from djl_python.engine.kernels.host import FEATURES, PANEL, UNIT, X86_UNITS
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.panels import ADD, FORMATS, ZERO, address
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES, STRIPES, Operands

logger = logging.getLogger(__name__)

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_TRIAL_ROWS, _TRIAL_STEPS = 37, 80  # neither fills its last register


@functools.cache
def is_allowed() -> bool:
    """Without Linux's permission, the first instruction kills the process."""
    if not (X86_UNITS[0] == UNIT and {"amx-tile", "amx-int8", "amx-bf16"} <= FEATURES and sys.platform == "linux"):
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0)


@instruction
def _tile(_: Any, panel: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at = Operands.unpack(builder, arguments[1])
        amx_tile.AmxTile(amx_tile.AmxInstructions(builder), FORMATS[panel.dtype], at).emit()

    return types.void(panel, operands), emit


@kernel
def multiply(codes: QuantizedRows, panel: NDArray[Any], scales: int, outputs: Floats, adds: np.bool_) -> None:
    """As `panels.multiply`."""
    rows, steps = len(codes), len(panel) * STRIPES
    inputs, weights, target = address(codes), address(panel), address(outputs)
    across, apart, down = codes.strides[0], panel.strides[1], outputs.strides[0]
    _tile(panel, Operands(rows, inputs, across, weights, apart, steps, scales, target, down, adds, ZERO, ZERO))


@entry_point
def _multiply_both_ways(codes: QuantizedRows, panel: NDArray[Any], scales: Floats, usual: Floats, ours: Floats) -> None:
    panels.multiply(codes, panel, address(scales), usual, ADD, address(panel))
    multiply(codes, panel, address(scales), ours, ADD)


@functools.cache
def serves(entry: type[np.generic]) -> bool:
    """For panels with entries of this type. Small whole numbers make the sums exact in bfloat16 too."""
    if not is_allowed():
        return False
    chance, is_int8 = np.random.default_rng(0), entry is np.int32

    def draw(*shape: int) -> NDArray[np.int8]:
        if is_int8:
            return chance.integers(-128, 128, shape, np.int8)
        numbers = chance.integers(-64, 64, (*shape[:-1], shape[-1] // 2)).astype(np.float32)
        return numbers.view(np.int16)[..., 1::2].copy().view(np.int8)

    codes = np.zeros((_TRIAL_ROWS + SPARE_ROWS, 3, GROUP_BYTES if is_int8 else GROUP), np.int8)[:_TRIAL_ROWS]
    codes[:] = draw(*codes.shape)
    if is_int8:
        codes[..., GROUP : GROUP + 4] = chance.random((*codes.shape[:2], 1), np.float32).view(np.int8)
        codes[..., GROUP + 4 :] = (-128 * codes[..., :GROUP].sum(2, np.int32, keepdims=True)).view(np.int8)
    panel = draw(STRIPES, _TRIAL_STEPS // STRIPES, 4 * PANEL).view(entry).swapaxes(0, 1)
    usual, ours = np.ones((2, _TRIAL_ROWS, PANEL), np.float32)
    _multiply_both_ways(codes, panel, chance.random(PANEL, np.float32), usual, ours)
    if agrees := np.array_equal(usual, ours):
        logger.info("Products of %s run on AMX", "int8" if is_int8 else "bfloat16")
    else:
        logger.warning("AMX gives other sums than %s on this CPU, so it is not used", UNIT.name)
    return agrees
