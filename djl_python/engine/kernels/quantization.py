"""Rounding weights and activations to 8 bits, with no calibration.

A few activations are far larger than the rest, and would leave those few levels. So both sides of a product are
first rotated by a Hadamard matrix, `MIXED` entries at a time. That spreads each outlier and keeps the product.
Then a column of weights gets one scale, and a row of activations one for each `GROUP`, whatever else is in the batch.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import entry_point, instruction, kernel
from djl_python.engine.kernels.emitter import BYTE, FLOAT, INT32, Emitter, Value
from djl_python.engine.kernels.formats import QuantizedRows, Rounding
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.panels import address
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES
from djl_python.engine.kernels.vectors import ROUNDER, broadcast, lane_max, load, maximum

MIXED = 64


def _emit_rotation(emit: Emitter, values: Value) -> Value:
    """Its own inverse."""
    kind, distance = values.type, MIXED
    while distance := distance // 2:
        signs = kind([-1.0 if lane & distance else 1.0 for lane in range(kind.count)])
        values = emit.fma(values, signs, emit.swap(values, distance))
    return emit.builder.fmul(values, kind([MIXED**-0.5] * kind.count))


@instruction
def _rotate_at(_: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter, start = Emitter(builder), builder.inttoptr(arguments[0], FLOAT.as_pointer())
        emitter.store(_emit_rotation(emitter, emitter.load(ir.VectorType(FLOAT, MIXED), start)), start)

    return types.void(types.int64), emit


@instruction
def _encode_group(_: Any, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter, floats = Emitter(builder), ir.VectorType(FLOAT, GROUP)
        start, quantized = (builder.inttoptr(place, BYTE.as_pointer()) for place in arguments)
        values = _emit_rotation(emitter, emitter.load(floats, start))
        # With neighbours' sums in range too, two products with 8-bit weights always fit 16 bits together.
        pairs = builder.fadd(values, emitter.swap(values, 1))
        sizes = (emitter.call(f"llvm.fabs.v{GROUP}f32", floats, each) for each in (values, pairs))
        peak = emitter.maximum(emitter.fold(emitter.maximum, emitter.maximum(*sizes)), FLOAT(1e-30))
        factor = emitter.broadcast(builder.fdiv(FLOAT(127), peak), GROUP)
        rounded = builder.bitcast(emitter.fma(values, factor, floats([ROUNDER] * GROUP)), ir.VectorType(INT32, GROUP))
        # A maximum may lose a NaN. Each rotated entry has those of its block, and passes them to the scale.
        poison = emitter.fold(builder.fadd, emitter.shuffle(values, range(0, GROUP, MIXED)))
        emitter.store(builder.trunc(rounded, ir.VectorType(BYTE, GROUP)), quantized)
        emitter.store(builder.fadd(builder.fdiv(peak, FLOAT(127)), builder.fmul(poison, FLOAT(0))), quantized, GROUP)
        # The rounder's bits overflow out of this product.
        emitter.store(builder.mul(emitter.fold(builder.add, rounded), INT32(-128)), quantized, GROUP + 4)

    return types.void(types.int64, types.int64), emit


@kernel
def rotate(row: Floats, depth: int) -> None:
    for start in range(0, depth, MIXED):
        _rotate_at(address(row) + 4 * start)


class RotatedInputs(NamedTuple):
    groups: int


@kernel
def encode_rotated(inputs: RotatedInputs, row: Floats, codes: QuantizedRows, index: int) -> None:
    for group in range(inputs.groups):
        _encode_group(address(row) + 4 * GROUP * group, address(codes[index, group]))


def rotated(depth: int) -> Rounding:
    """Past `depth`, a row must be padded with zeros to whole groups."""
    groups = -(-depth // GROUP)
    return Rounding(encode_rotated, RotatedInputs(groups), groups, GROUP_BYTES)


@entry_point
def quantize_weights(rows: Floats, levels: NDArray[np.uint8], scales: Floats) -> None:
    """Each of `rows`, which this overwrites, is the weights of one output."""
    for index in range(len(rows)):
        row, peaks = rows[index], broadcast(1e-30)
        rotate(row, len(row))
        for start in range(0, len(row), LANES):
            peaks = maximum(maximum(load(row, start), 0.0 - load(row, start)), peaks)
        scales[index] = lane_max(peaks) / 127
        factor = np.float32(1 / scales[index])
        for column in range(len(row)):
            levels[index, column] = np.float32(row[column] * factor + np.float32(ROUNDER + 128)).view(np.uint32)
        for start in range(0, len(row), MIXED):
            scales[index] += 0 * row[start]  # keeps a NaN
