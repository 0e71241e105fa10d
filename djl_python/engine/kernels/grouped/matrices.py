"""The kernels for grouped codes. Each scheme has its own, which are compiled when a model first uses it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import instruction, kernel, variant
from djl_python.engine.kernels.emitter import ADDRESS, BYTE, FLOAT, INT32
from djl_python.engine.kernels.formats import Packed, QuantizedRows
from djl_python.engine.kernels.grouped.inputs import chunked
from djl_python.engine.kernels.grouped.scheme import CHUNK, Scheme
from djl_python.engine.kernels.grouped.tile import GroupedOperands, GroupedTile, zero_in_sums
from djl_python.engine.kernels.grouped.unpacking import Group, Unpacker
from djl_python.engine.kernels.host import LANES, PANEL, UNIT
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import address
from djl_python.engine.kernels.projection import bind_multiply, call_multiply


class GroupedMatrices(NamedTuple):
    spans: NDArray[np.uint8]  # [matrices, panels, spans, bytes]


def grouped(scheme: Scheme, spans: NDArray[np.uint8], input_order: Integers | None) -> Packed:
    rounding = chunked(spans.shape[2] * scheme.span, input_order, zero_in_sums(UNIT, scheme))
    return Packed(GroupedMatrices(spans), spans.shape[1], _multiplier(scheme), _column_reader(scheme), rounding)


def side_by_side(gate: Packed, up: Packed) -> Packed:
    """A gated product whose halves differ in their scheme. The panels of each are one vector wide."""
    return gate._replace(record=Halves(bind_multiply(gate), bind_multiply(up)), multiply=_multiply_halves)


class Halves(NamedTuple):
    gate: Integers
    up: Integers


@kernel
def _multiply_halves(
    halves: Halves, index: int, panel: int, rows: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    call_multiply(halves.gate, index, panel, rows, codes, outputs, adds)
    call_multiply(halves.up, index, panel, rows, codes, outputs[:, LANES:], adds)


@functools.cache
def _multiplier(scheme: Scheme) -> Callable[..., None]:
    @instruction
    def tile(_: Any, operands: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            at = GroupedOperands(*(builder.extract_value(arguments[0], index) for index in range(len(operands))))
            places = {name: builder.inttoptr(getattr(at, name), ADDRESS) for name in ("inputs", "panel", "outputs")}
            GroupedTile(builder, UNIT, scheme, at._replace(**places)).emit()

        return types.void(operands), emit

    @variant(scheme)
    def multiply_grouped(
        stack: GroupedMatrices, index: int, panel: int, _: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
    ) -> None:
        weights = address(stack.spans) + index * stack.spans.strides[0] + panel * stack.spans.strides[1]
        inputs, spans, target = address(codes), stack.spans.shape[2], address(outputs)
        tile(GroupedOperands(len(codes), inputs, codes.strides[1], weights, spans, target, outputs.strides[0], adds))

    return multiply_grouped


@functools.cache
def _column_reader(scheme: Scheme) -> Callable[..., None]:
    @instruction
    def widen(_: Any, panel: Any, spans: Any, column: Any, target: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            panel, spans, column, target = arguments
            panel, target = (builder.inttoptr(each, ADDRESS) for each in (panel, target))
            _emit_column(Unpacker(builder, UNIT, scheme), panel, spans, column, target)

        return types.void(*[types.int64] * 4), emit

    @variant(scheme)
    def read_grouped(stack: GroupedMatrices, column: int, target: Floats) -> None:
        widen(address(stack.spans[0, column // PANEL]), stack.spans.shape[2], column % PANEL, address(target))

    return read_grouped


def _emit_column(emit: Unpacker, panel: Any, spans: Any, column: Any, target: Any) -> None:
    builder, floats, integers = emit.builder, ir.VectorType(FLOAT, 4), ir.VectorType(INT32, 4)

    def own(parts: list[Any]) -> Any:
        return builder.extract_element(emit.shuffle(parts[0], range(PANEL), parts[1]), column)

    def write(chunk: Any, groups: list[Group]) -> None:
        for group in groups:
            for step, codes in zip(group.steps, group.codes, strict=True):
                quad = builder.zext(builder.bitcast(own(codes), ir.VectorType(BYTE, 4)), integers)
                levels = builder.sitofp(builder.sub(quad, integers([emit.scheme.unpacked_zero] * 4)), floats)
                weights = builder.fmul(levels, emit.broadcast(own(group.scales), 4))
                if group.offsets:
                    weights = builder.fsub(weights, emit.broadcast(own(group.offsets), 4))
                emit.store(weights, emit.offset(target, (chunk, 4 * CHUNK), (step, 16)))

    emit.walk(panel, spans, write)
