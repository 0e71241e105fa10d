"""Round a product's inputs to 8 bits. Every scheme takes the same form of them."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.emitter import ADDRESS, BYTE, FLOAT, INT32, Emitter
from djl_python.engine.kernels.formats import QuantizedRows, Rounding
from djl_python.engine.kernels.grouped.scheme import CHUNK
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import address, on_stack
from djl_python.engine.kernels.vectors import ROUNDER

# A chunk of a row is its signed bytes, their scale as a float32, and three negated sums of them as int32.
SCALE_AT = CHUNK
SUM_AT = {range(8): CHUNK + 4, range(4): CHUNK + 8, range(4, 8): CHUNK + 12}  # by the steps that each is over
CHUNK_BYTES = CHUNK + 16

_chunk_of_floats = on_stack(CHUNK)


class ChunkedInputs(NamedTuple):
    chunks: int
    order: Integers  # for each place in the weights' depth, its input; or empty


@instruction
def _encode_chunk(_: Any, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter, floats, integers = Emitter(builder), ir.VectorType(FLOAT, CHUNK), ir.VectorType(INT32, CHUNK)
        start, chunk = (builder.inttoptr(place, ADDRESS) for place in arguments)

        def larger(left: Any, right: Any) -> Any:
            return builder.select(builder.icmp_signed(">", left, right), left, right)

        # As an integer a NaN is larger than any number, so it reaches the scale.
        sizes = builder.and_(emitter.load(integers, start), integers([2**31 - 1] * CHUNK))
        peak = builder.bitcast(larger(emitter.fold(larger, sizes), builder.bitcast(FLOAT(1e-30), INT32)), FLOAT)
        factor, rounder = emitter.broadcast(builder.fdiv(FLOAT(127), peak), CHUNK), floats([ROUNDER] * CHUNK)
        rounded = builder.bitcast(emitter.fma(emitter.load(floats, start), factor, rounder), integers)
        negated = builder.sub(builder.bitcast(rounder, integers), rounded)
        low, high = (emitter.fold(builder.add, emitter.shuffle(negated, range(at, at + 16))) for at in (0, 16))
        emitter.store(builder.trunc(rounded, ir.VectorType(BYTE, CHUNK)), chunk)
        emitter.store(builder.fmul(peak, FLOAT(1 / 127)), chunk, SCALE_AT)
        for total, place in zip((builder.add(low, high), low, high), SUM_AT.values(), strict=True):
            emitter.store(total, chunk, place)

    return types.void(types.int64, types.int64), emit


@kernel
def encode_chunks(inputs: ChunkedInputs, row: Floats, codes: QuantizedRows, index: int) -> None:
    gathered, target = _chunk_of_floats(), address(codes) + index * codes.strides[0]
    for chunk in range(inputs.chunks):
        source = address(row) + 4 * CHUNK * chunk
        if len(inputs.order):
            source = address(gathered)
            for place in range(CHUNK):
                gathered[place] = row[inputs.order[CHUNK * chunk + place]]
        _encode_chunk(source, target + chunk * codes.strides[1])


def chunked(depth: int, order: Integers | None) -> Rounding:
    """`depth` is whole chunks, and may have padding that `order` lacks."""
    padded = np.zeros(0, np.int64) if order is None else np.append(order, np.arange(len(order), depth))
    return Rounding(encode_chunks, ChunkedInputs(depth // CHUNK, padded), depth // CHUNK, CHUNK_BYTES, by_group=True)
