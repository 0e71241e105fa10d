"""A vector of `LANES` floats that kernels use like a number. In any operation a scalar stands for all lanes."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.emitter import FLOAT, INT32, Emitter
from djl_python.engine.kernels.host import LANES

Vector: TypeAlias = Any  # It exists only in compiled code.

FLOATS, INTEGERS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType(f"float32x{LANES}")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _emit_broadcast(builder: Any, value: Any) -> Any:
    return Emitter(builder).broadcast(value, LANES)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return Emitter(builder).maximum(left, right)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an emitter of vector IR so that it also takes scalars."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            value if kind == _VECTOR else _emit_broadcast(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    return lower


def _define_operator(function: Callable[..., Any], opcode: str) -> None:
    type_callable(function)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    lower = _lanewise(lambda builder, left, right: getattr(builder, opcode)(left, right))
    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *kinds)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), FLOATS.as_pointer())


@instruction
def load(_: Any, row: Any, start: Any) -> Any:
    """`row[start : start + LANES]`, unchecked."""
    return _VECTOR(row, types.int64), lambda *call: call[1].load(_emit_address(*call), align=4)


@instruction
def store(_: Any, row: Any, start: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_address(context, builder, signature, arguments), align=4)

    return types.void(row, types.int64, _VECTOR), emit


@instruction
def _lane(_: Any, value: Any, index: Any) -> Any:
    return types.float32(_VECTOR, types.int64), lambda context, builder, _, values: builder.extract_element(*values)


@kernel
def store_first(row: Any, start: int, value: Vector, count: int) -> None:
    """Store at most `count` lanes. What follows them may be another thread's."""
    if count >= LANES:
        store(row, start, value)
    else:
        for lane in range(count):
            row[start + lane] = _lane(value, lane)


@instruction
def broadcast(_: Any, value: Any) -> Any:
    return _VECTOR(value), _lanewise(lambda builder, lanes: lanes)


@instruction
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, rounded once."""
    return _VECTOR(left, right, addend), _lanewise(lambda builder, *operands: Emitter(builder).fma(*operands))


@instruction
def maximum(_: Any, left: Any, right: Any) -> Any:
    return _VECTOR(left, right), _lanewise(_emit_maximum)


@instruction
def where_less(_: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    def emit(builder: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), if_less, otherwise)

    return _VECTOR(left, right, if_less, otherwise), _lanewise(emit)


@instruction
def where_bit(_: Any, bits: Any, if_set: Any, otherwise: Any) -> Any:
    """Lane `i` goes by bit `i` of an integer."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.bitcast(builder.trunc(arguments[0], ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))
        return builder.select(flags, arguments[1], _emit_broadcast(builder, arguments[2]))

    return _VECTOR(types.int64, _VECTOR, types.float32), emit


@instruction
def lane_sum(_: Any, value: Any) -> Any:
    return types.float32(_VECTOR), _lanewise(lambda builder, lanes: Emitter(builder).fold(builder.fadd, lanes))


@instruction
def lane_max(_: Any, value: Any) -> Any:
    return types.float32(_VECTOR), _lanewise(
        lambda builder, lanes: (emit := Emitter(builder)).fold(emit.maximum, lanes)
    )


@instruction
def next_power_of_two(_: Any, value: Any) -> Any:
    """The least one that is no smaller than a positive value."""

    def emit(builder: Any, lanes: Any) -> Any:
        raised = builder.add(builder.bitcast(lanes, INTEGERS), INTEGERS([0x7F_FFFF] * LANES))
        return builder.bitcast(builder.and_(raised, INTEGERS([0x7F80_0000] * LANES)), FLOATS)

    return _VECTOR(value), _lanewise(emit)


@instruction
def _low_bits_as_exponent(_: Any, value: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(lanes, INTEGERS), INTEGERS([23] * LANES)), FLOATS)

    return _VECTOR(value), _lanewise(emit)


ROUNDER = 1.5 * 2**23  # adding it rounds a float to an integer, and leaves that in the low bits
_BIASED_ROUNDER = ROUNDER + 127  # as an exponent is


@kernel
def exp(x: Vector) -> Vector:
    """e**x for x up to 88, within 3 units in the last place. Exactly 1 at 0 and exactly 0 below -87."""
    rounded = fma(x, 1.4426950408889634, _BIASED_ROUNDER)
    twos = rounded - _BIASED_ROUNDER
    # x = twos * ln 2 + rest, with ln 2 in two parts so that the first product is exact.
    rest = fma(twos, 2.1219444005469057e-4, fma(twos, -0.693359375, x))
    series = fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 0.5), rest, 1.0), rest, 1.0)
    return where_less(x, -87.0, 0.0, series * _low_bits_as_exponent(rounded))
