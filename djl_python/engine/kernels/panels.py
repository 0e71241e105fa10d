"""The one matrix product under both the projections and attention: some rows times a panel of columns.

A panel is `[depth, PANEL]`, contiguous. A weight panel is `[depth / STRANDS, STRANDS, PANEL]`: the same rows in the
same order, but dealt out to strands that lie far apart, since a core reads several streams from memory
faster than one.

Panels widen to float32 in registers. Numba has no 16-bit floats, so the array's type tells the format:

    float32  as it is
    uint16   float16 bits
    uint32   `LANES` to a row, two bfloat16 to a lane: column j in the low half, column j + LANES in the high half

Each output is one chain of fused multiply-adds over the depth, whichever tile its row falls in.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.host import LANES, TILE_ROWS
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.vectors import FLOATS, INT32, INTEGERS, emit_broadcast, emit_fma

STRANDS = 4

# What a product does to its output. Numba would compile a function again for each plain True or False.
OVERWRITE, ADD = np.False_, np.True_

_INT64, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()


def _emit_pointer(builder: Any, base: Any, index: Any, stride: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(builder.bitcast(base, _BYTES), [builder.mul(index, stride)]), kind.as_pointer())


def _emit_widen(builder: Any, dtype: Any, panel: Any, index: Any) -> list[Any]:
    """Row `index` of a panel, as two float32 vectors."""
    if dtype == types.uint32:
        pairs = builder.load(builder.gep(builder.bitcast(panel, INTEGERS.as_pointer()), [index]), align=4)
        halves = builder.shl(pairs, INTEGERS([16] * LANES)), builder.and_(pairs, INTEGERS([-(1 << 16)] * LANES))
        return [builder.bitcast(half, FLOATS) for half in halves]
    stored = FLOATS if dtype == types.float32 else ir.VectorType(ir.HalfType(), LANES)
    first = builder.gep(builder.bitcast(panel, stored.as_pointer()), [builder.mul(index, _INT64(2))])
    vectors = [builder.load(builder.gep(first, [_INT64(half)]), align=2) for half in range(2)]
    return vectors if stored is FLOATS else [builder.fpext(vector, FLOATS) for vector in vectors]


def _emit_prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, INT32, INT32, INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, second_level, data = INT32(0), INT32(2), INT32(1)
    builder.call(prefetch, [builder.inttoptr(address, _BYTES), read, second_level, data])


def _forbid_unrolling(builder: Any, loop: Any) -> None:
    """In an unrolled loop LLVM gathers the loads early, and a tall tile has no registers to hold them."""
    module, (_, latch) = builder.module, loop.index.incomings[-1]
    hints = module.add_metadata([f"loop {len(module.metadata)}"])
    hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])  # a loop's node must name itself
    latch.terminator.set_metadata("llvm.loop", hints)


@instruction
def _tile(_: Any, inputs: Any, panel: Any, outputs: Any, accumulate: Any, upcoming: Any, stride: Any) -> Any:
    """Multiply up to `TILE_ROWS` rows with their sums held in registers. Each row count gets its own loop."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, weights, target = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments, strict=False)
        )
        accumulate, upcoming, stride = arguments[3:]
        strands = _INT64(STRANDS if panel.ndim == 3 else 1)
        strand_bytes = builder.extract_value(weights.strides, 1)

        def row_pointers(array: Any, rows: int, kind: Any) -> list[Any]:
            row_bytes = builder.extract_value(array.strides, 0)
            return [_emit_pointer(builder, array.data, _INT64(row), row_bytes, kind) for row in range(rows)]

        def emit_rows(rows: int) -> None:
            sums = [[cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in range(2)] for _ in range(rows)]
            values = row_pointers(source, rows, ir.FloatType())
            with (
                cgutils.for_range(builder, builder.extract_value(weights.shape, 0)) as turn,
                cgutils.for_range(builder, strands) as strand,
            ):
                ahead = builder.add(builder.mul(strand.index, strand_bytes), builder.mul(turn.index, stride))
                _emit_prefetch(builder, builder.add(upcoming, ahead))
                start = _emit_pointer(builder, weights.data, strand.index, strand_bytes, FLOATS)
                columns = _emit_widen(builder, panel.dtype, start, turn.index)
                depth = builder.add(builder.mul(turn.index, strands), strand.index)
                for row, row_sums in zip(values, sums, strict=True):
                    value = emit_broadcast(builder, builder.load(builder.gep(row, [depth])))
                    for column, total in zip(columns, row_sums, strict=True):
                        builder.store(emit_fma(builder, value, column, builder.load(total)), total)
            if rows > 3 and panel.ndim == 3:
                _forbid_unrolling(builder, strand)
            for row, row_sums in zip(row_pointers(target, rows, FLOATS), sums, strict=True):
                for half, total in enumerate(row_sums):
                    place = builder.gep(row, [_INT64(half)])
                    with builder.if_then(accumulate):
                        builder.store(builder.fadd(builder.load(place, align=4), builder.load(total)), total)
                    builder.store(builder.load(total), place, align=4)

        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", builder.extract_value(source.shape, 0), _INT64(rows))):
                emit_rows(rows)

    return types.void(inputs, panel, outputs, types.boolean, types.int64, types.int64), emit


@instruction
def address(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, _INT64)

    return types.int64(array), emit


@instruction
def widen(_: Any, panel: Any, index: Any, target: Any) -> Any:
    """Copy row `index` of one strand into `target[:PANEL]` as float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights = context.make_array(panel)(context, builder, arguments[0]).data
        place = builder.bitcast(context.make_array(target)(context, builder, arguments[2]).data, FLOATS.as_pointer())
        for half, vector in enumerate(_emit_widen(builder, panel.dtype, weights, arguments[1])):
            builder.store(vector, builder.gep(place, [_INT64(half)]), align=4)

    return types.void(panel, types.int64, target), emit


@kernel
def multiply(inputs: Floats, panel: NDArray[Any], outputs: Floats, accumulate: np.bool_, upcoming: int) -> None:
    """Set `outputs[:, :PANEL]` to `inputs[:, :depth] @ panel`, or add that to it.

    Meanwhile fetch a panel's worth of bytes from the address `upcoming`, spread evenly over the tiles, so that
    memory and arithmetic overlap. A prefetch never faults, so any address will do.
    """
    rows, first = len(inputs), 0
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    stride = (panel.strides[0] + tiles - 1) // tiles
    while first < rows:
        left = rows - first
        # Two middling tiles beat a full and a thin one, which would wait on the latency of its few sums.
        end = first + ((left + 1) // 2 if TILE_ROWS < left < 2 * TILE_ROWS else min(left, TILE_ROWS))
        _tile(inputs[first:end], panel, outputs[first:end], accumulate, upcoming, stride)
        upcoming += stride * len(panel)
        first = end
