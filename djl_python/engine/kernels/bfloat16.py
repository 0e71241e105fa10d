"""Products of bfloat16 weights and bfloat16 inputs, summed in float32. They round otherwise, so they are an option."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from djl_python.engine.kernels import amx
from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.emitter import ADDRESS, FLOAT, INT32, Emitter
from djl_python.engine.kernels.formats import Packed, QuantizedRows, Rounding
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.panels import ZERO, address, multiply
from djl_python.engine.kernels.tiles import STRIPES

RUN = 32  # a depth is a multiple of it, which is what one instruction of AMX takes


class PairedMatrices(NamedTuple):
    panels: NDArray[np.int16]  # [matrices, panels, steps / STRIPES, STRIPES, each column's two weights]


class HalvedInputs(NamedTuple):
    runs: int


def in_pairs(panels: NDArray[np.int16]) -> Packed:
    runs = 2 * STRIPES * panels.shape[2] // RUN
    multiply_panel = _multiply_on_amx if amx.serves(np.int16) else _multiply_pairs
    rounding = Rounding(_encode, HalvedInputs(runs), runs, 2 * RUN)
    return Packed(PairedMatrices(panels), panels.shape[1], multiply_panel, _read_pairs, rounding)


@instruction
def _round_run(_: Any, source: Any, target: Any) -> Any:
    """To the nearest, and at a tie to the even one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter, integers = Emitter(builder), ir.VectorType(INT32, RUN)
        source, target = (builder.inttoptr(place, ADDRESS) for place in arguments)
        given, upper = emitter.load(ir.VectorType(FLOAT, RUN), source), integers([16] * RUN)
        bits = builder.bitcast(given, integers)
        half = builder.add(integers([0x7FFF] * RUN), builder.and_(builder.lshr(bits, upper), integers([1] * RUN)))
        is_nan = builder.fcmp_unordered("!=", given, given)
        rounded = builder.select(is_nan, integers([0x7FC0] * RUN), builder.lshr(builder.add(bits, half), upper))
        emitter.store(builder.trunc(rounded, ir.VectorType(ir.IntType(16), RUN)), target)

    return types.void(types.int64, types.int64), emit


@kernel
def _encode(inputs: HalvedInputs, row: Floats, codes: QuantizedRows, index: int) -> None:
    for run in range(inputs.runs):
        _round_run(address(row) + 4 * RUN * run, address(codes[index, run]))


@kernel
def _read_pairs(matrix: PairedMatrices, column: int, target: Floats) -> None:
    panel = matrix.panels[0, column // PANEL]
    for index in range(2 * STRIPES * len(panel)):
        bits = panel[index // 2 // STRIPES, index // 2 % STRIPES, 2 * (column % PANEL) + index % 2]
        target[index] = np.int32(bits << 16).view(np.float32)


@kernel
def _multiply_pairs(
    matrices: PairedMatrices, index: int, panel: int, _: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    weights = matrices.panels[index, panel]
    multiply(codes, weights, ZERO, outputs, adds, address(weights) + matrices.panels.strides[1])


@kernel
def _multiply_on_amx(
    matrices: PairedMatrices, index: int, panel: int, _: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    amx.multiply(codes, matrices.panels[index, panel], ZERO, outputs, adds)
