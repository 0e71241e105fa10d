"""Matrices of 8-bit floats (E4M3) with a scale for each span of a column. They multiply in float32."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.dots import SHORT
from djl_python.engine.kernels.emitter import ADDRESS, BYTE, FLOAT, Emitter
from djl_python.engine.kernels.formats import Packed, QuantizedRows
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.panels import address, multiply, on_stack
from djl_python.engine.kernels.projection import ONLY

LONGEST_SPAN = 128

_span_of_floats = on_stack(LONGEST_SPAN, PANEL)


class Float8Matrices(NamedTuple):
    codes: NDArray[np.uint8]  # [matrices, panels, depth, PANEL]
    scales: Floats  # [matrices, panels, spans, PANEL], times 256
    span: int


def float8(matrices: Float8Matrices) -> Packed:
    return Packed(matrices, matrices.codes.shape[1], _multiply_float8, _read_float8)


@instruction
def _widen_step(_: Any, codes: Any, scales: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter, shorts, floats = Emitter(builder), ir.VectorType(SHORT, PANEL), ir.VectorType(FLOAT, PANEL)
        codes, scales, target = (builder.inttoptr(place, ADDRESS) for place in arguments)
        # With a zero bit between its sign and its exponent, a code is the float16 of its value / 256.
        moved = builder.shl(builder.sext(emitter.load(ir.VectorType(BYTE, PANEL), codes), shorts), shorts([7] * PANEL))
        halves = builder.bitcast(builder.and_(moved, shorts([~0x4000] * PANEL)), ir.VectorType(ir.HalfType(), PANEL))
        emitter.store(builder.fmul(builder.fpext(halves, floats), emitter.load(floats, scales)), target)

    return types.void(types.int64, types.int64, types.int64), emit


@kernel
def _widen_span(stack: Float8Matrices, index: int, panel: int, span: int, weights: Floats) -> int:
    """Returns how many rows of `weights` it has filled."""
    codes, scales = stack.codes[index, panel, span * stack.span :][: stack.span], stack.scales[index, panel, span]
    for step in range(len(codes)):
        _widen_step(address(codes) + step * PANEL, address(scales), address(weights) + 4 * step * PANEL)
    return len(codes)


@kernel
def _multiply_float8(
    stack: Float8Matrices, index: int, panel: int, rows: Floats, _: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    spare, upcoming = _span_of_floats(), address(stack.codes[index, panel])
    for span in range(stack.scales.shape[2]):
        upcoming += stack.span * PANEL
        weights = spare[: _widen_span(stack, index, panel, span, spare)]
        multiply(rows[:, span * stack.span :], weights, 0, outputs, np.bool_(adds or span > 0), upcoming)


@kernel
def _read_float8(stack: Float8Matrices, column: int, target: Floats) -> None:
    spare = _span_of_floats()
    for span in range(stack.scales.shape[2]):
        for step in range(_widen_span(stack, ONLY, column // PANEL, span, spare)):
            target[span * stack.span + step] = spare[step, column % PANEL]
