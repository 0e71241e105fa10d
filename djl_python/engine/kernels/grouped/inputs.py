"""Round a product's inputs to 8 bits. An input is its code, times a power of two for its chunk, times its row's scale.

The power costs no multiplication. A chunk's sums of products start from the bits of its *base*, the float
1.5 * 2**23 * power. Each 1 that is added to those bits adds one power to the float. So that float, less the base, is
exactly the sum times the power.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.emitter import ADDRESS, BYTE, FLOAT, INT32, Emitter
from djl_python.engine.kernels.formats import QuantizedRows, Rounding
from djl_python.engine.kernels.grouped.scheme import CHUNK
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import address, floats_at, on_stack
from djl_python.engine.kernels.vectors import ROUNDER, broadcast, fma, load, maximum, next_power_of_two, store

# A chunk of a row is its signed codes, then as floats its base and three sums: of all its codes, and of each half.
# One more chunk follows the last, with the row's scale for its base.
BASE_AT = CHUNK
SUM_AT = {range(8): CHUNK + 4, range(4): CHUNK + 8, range(4, 8): CHUNK + 12}  # by the steps that each is over
CHUNK_BYTES = CHUNK + 16

# A row tries these shares of the scale that its largest chunk would take, and keeps the one that rounds finest.
_TRIES = 16
_SHARES = np.exp2(-np.arange(_TRIES) / _TRIES).astype(np.float32)
_LEAST_POWER = 2.0**-40

_chunk_of_floats, _tries_of_floats = on_stack(CHUNK), on_stack(_TRIES)


class ChunkedInputs(NamedTuple):
    """A sum is kept as `has_base * base + factor * power * sum`, which is the form that the product needs."""

    chunks: int
    order: Integers  # for each place in the weights' depth, its input; or empty
    has_base: float
    factor: float


def chunked(depth: int, order: Integers | None, zero: int | None) -> Rounding:
    """`depth` is whole chunks. With a `zero`, the sums say what to subtract for it; without, they are negated."""
    padded = np.zeros(0, np.int64) if order is None else np.append(order, np.arange(len(order), depth))
    inputs = ChunkedInputs(depth // CHUNK, padded, *((0.0, -1.0) if zero is None else (1.0, float(zero))))
    return Rounding(encode_chunks, inputs, inputs.chunks + 1, CHUNK_BYTES, by_group=True)


@instruction
def _peak_bits(_: Any, source: Any) -> Any:
    """Of a chunk's largest size. As an integer a NaN is larger than any number, so it is not lost."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter, integers = Emitter(builder), ir.VectorType(INT32, CHUNK)
        bits = emitter.load(integers, builder.inttoptr(arguments[0], ADDRESS))
        return emitter.call(
            f"llvm.vector.reduce.smax.v{CHUNK}i32", INT32, builder.and_(bits, integers([2**31 - 1] * CHUNK))
        )

    return types.int32(types.int64), emit


@instruction
def _round_chunk(_: Any, source: Any, factor: Any, target: Any) -> Any:
    """Returns the sums of the two halves."""
    halves = types.UniTuple(types.int32, 2)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter, floats, integers = Emitter(builder), ir.VectorType(FLOAT, CHUNK), ir.VectorType(INT32, CHUNK)
        given, rounder = emitter.load(floats, builder.inttoptr(arguments[0], ADDRESS)), floats([ROUNDER] * CHUNK)
        rounded = builder.bitcast(emitter.fma(given, emitter.broadcast(arguments[1], CHUNK), rounder), integers)
        emitter.store(builder.trunc(rounded, ir.VectorType(BYTE, CHUNK)), builder.inttoptr(arguments[2], ADDRESS))
        codes = builder.sub(rounded, builder.bitcast(rounder, integers))
        sums = [emitter.fold(builder.add, emitter.shuffle(codes, range(at, at + 16))) for at in (0, 16)]
        return context.make_tuple(builder, halves, sums)

    return halves(types.int64, types.float32, types.int64), emit


@kernel
def _find_chunk(inputs: ChunkedInputs, row: Floats, chunk: int, spare: Floats) -> int:
    """Its address."""
    if not len(inputs.order):
        return int(address(row)) + 4 * CHUNK * chunk
    for place in range(CHUNK):
        spare[place] = row[inputs.order[CHUNK * chunk + place]]
    return int(address(spare))


@kernel
def _choose_share(peaks: Floats, top: np.float32) -> np.float32:
    """The one with the least sum of squared steps."""
    errors, best = _tries_of_floats(), 0
    for first in range(0, _TRIES, LANES):
        shares, total = load(_SHARES, first), broadcast(0.0)
        factors = shares / top
        for chunk in range(len(peaks)):
            power = next_power_of_two(maximum(factors * peaks[chunk, 0], _LEAST_POWER))
            total = fma(power, power, total)
        store(errors, first, total / (shares * shares))
    for index in range(_TRIES):
        best = index if errors[index] < errors[best] else best
    share: np.float32 = _SHARES[best]
    return share


@kernel
def encode_chunks(inputs: ChunkedInputs, row: Floats, codes: QuantizedRows, index: int) -> None:
    first, stride, spare = address(codes) + index * codes.strides[0], codes.strides[1], _chunk_of_floats()
    tails, top_bits = floats_at(first + BASE_AT, inputs.chunks + 1, stride // 4), np.float32(1e-20).view(np.int32)
    for chunk in range(inputs.chunks):
        bits = _peak_bits(_find_chunk(inputs, row, chunk, spare))
        tails[chunk, 0], top_bits = np.int32(bits).view(np.float32), max(top_bits, bits)
    top = np.int32(top_bits).view(np.float32)
    inverse = _choose_share(tails[: inputs.chunks], top) / top
    tails[inputs.chunks, 0] = 1 / (127 * inverse)
    for chunk in range(inputs.chunks):
        tail, bits = tails[chunk], np.float32(max(tails[chunk, 0] * inverse, _LEAST_POWER)).view(np.int32)
        power = np.int32(bits + 0x7F_FFFF & 0x7F80_0000).view(np.float32)
        low, high = _round_chunk(_find_chunk(inputs, row, chunk, spare), 127 * inverse / power, first + chunk * stride)
        start, step = ROUNDER * inputs.has_base * power, inputs.factor * power
        tail[0], tail[1], tail[2], tail[3] = (
            ROUNDER * power,
            start + step * (low + high),
            start + step * low,
            start + step * high,
        )
