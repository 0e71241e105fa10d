"""The one matrix product under both the projections and attention: some rows times a panel of columns.

A panel of keys or values is `[steps, PANEL]`, and one of weights `[steps / STRIPES, STRIPES, PANEL]`. `tiles` has
their formats. Numba has no 16-bit floats, so the array's type stands for the format.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from djl_python.engine.kernels import tiles
from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.emitter import ADDRESS, FLOAT, INT64, Emitter
from djl_python.engine.kernels.host import LANES, UNIT
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.tiles import STRIPES, UNROLL, Format, Operands

FORMATS: dict[Any, Format] = {
    types.float32: "float32",
    types.uint16: "float16",
    types.uint32: "bfloat16",  # so a step is `LANES` wide
    types.int32: "int8",
    types.int8: "bytes",
    types.int16: "bfloat16 pairs",
}

# What a product does to its output. Numba would compile a function again for each plain True or False.
OVERWRITE, ADD = np.False_, np.True_
ZERO: Any = np.int64(0)  # and likewise for a plain 0


@instruction
def address(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, INT64)

    return types.int64(array), emit


@instruction
def if_int8(_: Any, panels: Any, value: Any, otherwise: Any) -> Any:
    """Settled while compiling, so the two may differ in type."""
    which = 1 if panels.dtype == types.int32 else 2
    return (panels, value, otherwise)[which](panels, value, otherwise), lambda *call: call[3][which]


@instruction
def prefetch(_: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        Emitter(builder).prefetch(builder.inttoptr(arguments[0], ADDRESS), 1)

    return types.void(types.int64), emit


@instruction
def copy_bytes(_: Any, source: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target = (builder.inttoptr(place, ADDRESS) for place in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@instruction
def floats_at(_: Any, place: Any, rows: Any, columns: Any) -> Any:
    """The matrix at an address."""
    kind = types.float32[:, ::1]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, (start, *shape) = context.make_array(kind)(context, builder), arguments
        strides = [builder.mul(shape[1], INT64(4)), INT64(4)]
        populate_array(array, builder.inttoptr(start, FLOAT.as_pointer()), shape, strides, INT64(4), None)
        return array._getvalue()

    return kind(types.int64, types.int64, types.int64), emit


def on_stack(*shape: int) -> Callable[[], Floats]:
    """An instruction that gives an array of floats, which lasts until the kernel that asked for it returns."""
    kind, strides = types.Array(types.float32, len(shape), "C"), np.empty(shape, np.float32).strides

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, first = context.make_array(kind)(context, builder), Emitter(builder).stack(FLOAT, math.prod(shape))
        populate_array(array, first, list(map(INT64, shape)), list(map(INT64, strides)), INT64(4), None)
        return array._getvalue()

    return instruction(lambda _: (kind(), emit))


@instruction
def _tile_shape(_: Any, panel: Any) -> Any:
    """The tallest tile, a bit for each height, the panel's stripes, and the bytes of each read per iteration."""
    form, stripes = FORMATS[panel.dtype], STRIPES if panel.ndim == 3 else 1
    heights = tiles.heights(UNIT, form)
    shape = heights[-1], sum(1 << rows for rows in heights), stripes, UNROLL // stripes * tiles.step_bytes(UNIT, form)
    kind = types.UniTuple(types.int64, 4)
    return kind(panel), lambda context, builder, *_: context.make_tuple(builder, kind, list(map(INT64, shape)))


@instruction
def _tile(_: Any, panel: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at = Operands.unpack(builder, arguments[1])
        tiles.emit_tile(builder, UNIT, FORMATS[panel.dtype], STRIPES if panel.ndim == 3 else 1, at)

    return types.void(panel, operands), emit


@instruction
def widen(_: Any, panel: Any, index: Any, target: Any) -> Any:
    """Copy step `index` of one stripe of floating-point weights into `target[:PANEL]` as float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter, form = Emitter(builder), FORMATS[panel.dtype]
        weights = context.make_array(panel)(context, builder, arguments[0]).data
        place = context.make_array(target)(context, builder, arguments[2]).data
        step = emitter.offset(weights, (arguments[1], tiles.step_bytes(UNIT, form)))
        for half, vector in enumerate(tiles.emit_widen(emitter, LANES, form, step)):
            emitter.store(vector, place, 4 * LANES * half)

    return types.void(panel, types.int64, target), emit


@instruction
def narrow(_: Any, panel: Any, value: Any) -> Any:
    """A float32 as a panel of keys or values stores it. One too large for a float16 becomes the largest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = arguments[1]
        if panel.dtype == types.float32:
            return number
        for relation, limit in ((">", FLOAT(65504)), ("<", FLOAT(-65504))):
            number = builder.select(builder.fcmp_ordered(relation, number, limit), limit, number)
        return builder.bitcast(builder.fptrunc(number, ir.HalfType()), ir.IntType(16))

    return panel.dtype(panel, types.float32), emit


@kernel
def multiply(
    inputs: NDArray[Any], panel: NDArray[Any], scales: int, outputs: Floats, accumulate: np.bool_, upcoming: int
) -> None:
    """Set `outputs[:, :PANEL]` to `inputs[:, :depth] @ panel`, or add that to it. `scales` is an address, for int8.

    Meanwhile fetch a panel's worth of bytes from the address `upcoming`, spread evenly over the tiles, so that
    memory and arithmetic overlap.
    """
    most, has_height, stripes, unroll_bytes = _tile_shape(panel)
    left, steps = len(inputs), len(panel) * stripes
    tiles = (left + most - 1) // most
    pace = unroll_bytes if tiles <= 1 else (unroll_bytes + tiles - 1) // tiles
    source, target = address(inputs), address(outputs)
    while left > 0:
        # Two middling tiles beat a full and a thin one, which would wait on the latency of its few sums.
        rows = most if left >= 2 * most else left if has_height >> left & 1 else (left + 1) // 2
        while not has_height >> rows & 1:
            rows += 1
        operands = Operands(
            rows,
            source,
            inputs.strides[0],
            address(panel),
            panel.strides[1],
            steps,
            scales,
            target,
            outputs.strides[0],
            accumulate,
            upcoming,
            pace,
        )
        _tile(panel, operands)
        source += rows * inputs.strides[0]
        target += rows * outputs.strides[0]
        upcoming += pace * (steps // UNROLL)
        left -= rows
