"""The innermost loops: a few rows times a panel of columns, with the sums held in registers.

A panel is a list of steps, each with an entry for all its columns:

    float32, float16   one weight
    bfloat16           one weight; a 32-bit lane holds column j in its low half, and column j + lanes in its high half
    int8               four weights in a row of the depth, each plus 128
    bytes              one signed weight, which is multiplied as a float
    bfloat16 pairs     two weights in a row of the depth, for inputs that are bfloat16 too

The steps of a weight panel are dealt out to `STRIPES` that lie far apart, since a core reads several streams from
memory faster than one. Keys and values have one stripe.

An output is one chain of operations over the depth, whichever tile its row falls in. Beside the arithmetic a loop
holds few instructions, since a core that is shared with another thread runs out of issue slots first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from djl_python.engine.kernels.dots import (
    dot,
    dot_bfloat16,
    dot_two_steps,
    flip_signs,
    from_blocks,
    in_order,
    to_blocks,
)
from djl_python.engine.kernels.emitter import ADDRESS, BYTE, FLOAT, INT32, INT64, Emitter, Value
from djl_python.engine.kernels.host import VectorUnit

Format = Literal["float32", "float16", "bfloat16", "int8", "bytes", "bfloat16 pairs"]

STRIPES = 4
UNROLL = 8  # steps in one iteration of a loop. A weight panel's steps are a multiple of it.

# For int8 weights a row of inputs is a list of groups: this many signed bytes, then their scale as a float32, then
# -128 times their sum as an int32, which undoes what was added to the weights.
GROUP = 128
GROUP_BYTES = GROUP + 8

_CACHE_LINE = 64
_ITERATIONS_AHEAD = 8  # of int8 weights that a tile fetches for itself. With one, 8 to 24 rows wait a fifth longer.
_ROWS_PER_BASE = 3  # x86 has too few registers to give each row its own


class Operands(NamedTuple):
    """Addresses, and 64-bit integers. Strides are in bytes."""

    rows: Value
    inputs: Value
    input_stride: Value
    panel: Value
    stripe_stride: Value
    steps: Value
    scales: Value  # of the panel's columns, for int8
    outputs: Value
    output_stride: Value
    accumulates: Value  # one bit: add to the outputs
    upcoming: Value  # where to prefetch, in each stripe
    pace: Value  # how far that moves in an iteration

    @classmethod
    def unpack(cls, builder: Any, integers: Value) -> "Operands":
        at = cls(*(builder.extract_value(integers, index) for index in range(len(cls._fields))))
        names = "inputs", "panel", "scales", "outputs", "upcoming"
        return at._replace(**{name: builder.inttoptr(getattr(at, name), ADDRESS) for name in names})


def height(unit: VectorUnit, form: Format) -> int:
    return unit.byte_rows if form == "int8" else unit.float_rows


def heights(unit: VectorUnit, form: Format) -> list[int]:
    """The row counts that have a tile. Each costs time to compile, so the tall ones are few."""
    return [rows for rows in range(1, height(unit, form) + 1) if rows <= 6 or rows % 4 == 0]


def step_bytes(unit: VectorUnit, form: Format) -> int:
    return unit.lanes * {"bytes": 2, "float16": 4, "bfloat16": 4}.get(form, 8)


def emit_tile(builder: Any, unit: VectorUnit, form: Format, stripes: int, operands: Operands) -> None:
    for rows in heights(unit, form):
        with builder.if_then(builder.icmp_signed("==", operands.rows, INT64(rows))):
            tile = _Tile(builder, unit, form, stripes, rows, operands)
            tile.write(tile.sum_bytes() if form == "int8" else tile.sum_floats())


def emit_widen(emit: Emitter, lanes: int, form: Format, step: Value) -> list[Value]:
    """A step of floating-point weights, as two float32 vectors."""
    builder, floats = emit.builder, ir.VectorType(FLOAT, lanes)
    if form == "bfloat16":
        shorts, vectors = ir.VectorType(ir.IntType(16), 2 * lanes), []
        for half in range(2):
            places = [lane // 4 * 8 + 4 * half + lane % 4 for lane in range(lanes)]
            # Each half is one instruction, which interleaves zeros with memory, if it has a load of its own.
            sampled = [index for place in places for index in (place, 2 * lanes + place)]
            vectors.append(builder.bitcast(emit.shuffle(shorts(None), sampled, emit.load(shorts, step)), floats))
            emit.fence()
        return vectors
    if form == "float16":
        stored = ir.VectorType(ir.HalfType(), lanes)
        return [builder.fpext(emit.load(stored, step, 2 * lanes * half), floats) for half in range(2)]
    if form == "bytes":
        return [builder.sitofp(emit.load(ir.VectorType(BYTE, lanes), step, lanes * half), floats) for half in range(2)]
    return [emit.load(floats, step, 4 * lanes * half) for half in range(2)]


class _Tile(Emitter):
    """Sums are `[rows][2]` variables, which LLVM puts in registers."""

    def __init__(self, builder: Any, unit: VectorUnit, form: Format, stripes: int, rows: int, at: Operands) -> None:
        super().__init__(builder)
        self._unit, self._form, self._stripes, self._rows, self._at = unit, form, stripes, rows, at
        self._lanes, self._step_bytes = unit.lanes, step_bytes(unit, form)
        self._floats, self._integers = ir.VectorType(FLOAT, unit.lanes), ir.VectorType(INT32, unit.lanes)
        self._turns = builder.udiv(at.steps, INT64(UNROLL))

    def sum_floats(self) -> list[list[Value]]:
        builder, sums = self.builder, self._zeros(self._floats)
        multiply_add = partial(dot_bfloat16, self) if self._form == "bfloat16 pairs" else self.fma

        def add_step(weights: Value, inputs: list[Value]) -> None:
            columns = emit_widen(self, self._lanes, self._form, weights)
            for row, row_sums in enumerate(sums):
                # AVX-512 folds a broadcast with one user into its product, for free if the address has no index.
                loads = 2 if self._lanes == 16 and row % _ROWS_PER_BASE == 0 else 1
                for half, (column, total) in enumerate(zip(columns, row_sums, strict=True)):
                    if half < loads:
                        value = self.broadcast(self.load(FLOAT, inputs[row]), self._lanes)
                    builder.store(in_order(self, self._unit, multiply_add(value, column, builder.load(total))), total)

        self._loop(INT64(0), self._turns, self._at.inputs, add_step)
        if self._stripes == 1:
            with cgutils.for_range(builder, self._at.steps, builder.mul(self._turns, INT64(UNROLL))) as rest:
                weights = self.offset(self._at.panel, (rest.index, self._step_bytes))
                add_step(weights, self._in_rows(self.offset(self._at.inputs, (rest.index, 4))))
        return sums

    def sum_bytes(self) -> list[list[Value]]:
        builder, sums, dots = self.builder, self._zeros_in_memory(), self._zeros(self._integers)
        group_turns = INT64(GROUP // 4 // UNROLL)

        held: list[tuple[list[Value], list[Value]]] = []  # an even step, which i8mm takes together with the next

        def update(change: Callable[[list[list[Value]]], list[list[Value]]]) -> None:
            for places, totals in zip(dots, change([list(map(builder.load, row)) for row in dots]), strict=True):
                for place, total in zip(places, totals, strict=True):
                    builder.store(total, place)

        def add_step(weights: Value, inputs: list[Value]) -> None:
            columns = [self.load(self._integers, weights, 4 * self._lanes * half) for half in range(2)]
            if self._unit.byte_dot == "i8mm":
                if not held:
                    held.append((columns, inputs))
                    return
                even, rows = held.pop()
                update(lambda totals: dot_two_steps(self, self._unit, totals, (even, columns), rows))
                return
            if self._unit.byte_dot == "sdot":  # these lose their 128 here, and not through the group's last field
                columns = [flip_signs(self, column) for column in columns]
            for row, row_dots in enumerate(dots):
                quad = self.broadcast(self.load(INT32, inputs[row]), self._lanes)
                for column, total in zip(columns, row_dots, strict=True):
                    builder.store(dot(self, self._unit, builder.load(total), column, quad), total)

        groups = builder.udiv(builder.add(self._turns, builder.sub(group_turns, INT64(1))), group_turns)
        with cgutils.for_range(builder, groups) as group:
            inputs, first = (
                self.offset(self._at.inputs, (group.index, GROUP_BYTES)),
                builder.mul(group.index, group_turns),
            )
            for row, row_dots in zip(self._in_rows(inputs), dots, strict=True):
                start = INT32(0) if self._unit.byte_dot == "sdot" else self.load(INT32, row, GROUP + 4)
                for total in row_dots:
                    builder.store(self.broadcast(start, self._lanes), total)
            turns = self.call("llvm.umin.i64", INT64, group_turns, builder.sub(self._turns, first))
            update(partial(to_blocks, self, self._unit))
            self._loop(first, turns, inputs, add_step)
            update(partial(from_blocks, self, self._unit))
            for row, row_dots, row_sums in zip(self._in_rows(inputs), dots, sums, strict=True):
                scale = self.broadcast(self.load(FLOAT, row, GROUP), self._lanes)
                for integers, total in zip(row_dots, row_sums, strict=True):
                    product = builder.sitofp(builder.load(integers), self._floats)
                    builder.store(self.fma(product, scale, builder.load(total)), total)
        for row_sums in sums:
            for half, total in enumerate(row_sums):
                scales = self.load(self._floats, self._at.scales, 4 * self._lanes * half)
                builder.store(builder.fmul(builder.load(total), scales), total)
        return sums

    def write(self, sums: list[list[Value]]) -> None:
        builder = self.builder
        places = [
            (total, self.offset(self._at.outputs, (row, self._at.output_stride), (half, 4 * self._lanes)))
            for row, row_sums in enumerate(sums)
            for half, total in enumerate(row_sums)
        ]
        with builder.if_then(self._at.accumulates):
            for total, place in places:
                builder.store(builder.fadd(self.load(self._floats, place), builder.load(total)), total)
        for total, place in places:
            self.store(builder.load(total), place)

    def _loop(
        self, first: Value, iterations: Value, inputs: Value, add_step: Callable[[Value, list[Value]], None]
    ) -> None:
        """Call `add_step` with the addresses of each step's weights and inputs. A step takes four bytes of a row."""
        at, unroll_bytes = self._at, UNROLL // self._stripes * self._step_bytes
        # A tile of full height is usually one of many, which share the prefetching.
        lines = 1 if self._rows == height(self._unit, self._form) else -(-unroll_bytes // _CACHE_LINE)
        ahead = unroll_bytes * (_ITERATIONS_AHEAD if self._form == "int8" else 1)
        with cgutils.for_range(self.builder, iterations) as loop:
            iteration = self.builder.add(first, loop.index)
            upcoming = self.pin(self.offset(at.upcoming, (iteration, at.pace)), "r")
            panel = self.pin(self.offset(at.panel, (iteration, unroll_bytes)), "r")
            rows = self._in_rows(self.offset(inputs, (loop.index, 4 * UNROLL)))
            for step in range(UNROLL):
                index, stripe = divmod(step, self._stripes)
                if index < lines:
                    self.prefetch(self.offset(upcoming, (stripe, at.stripe_stride), (index, _CACHE_LINE)), 2)
                weights = self.offset(panel, (stripe, at.stripe_stride), (index, self._step_bytes))
                if self._rows > 4 and index * self._step_bytes % _CACHE_LINE == 0:  # thinner tiles wait for memory
                    for line in range(0, self._step_bytes, _CACHE_LINE):
                        self.prefetch(self.offset(weights, (ahead + line, 1)), 1)
                add_step(weights, [self.offset(row, (step, 4)) for row in rows])
                self.fence()

    def _in_rows(self, inputs: Value) -> list[Value]:
        """The same place in each row."""
        stride, rows = self._at.input_stride, range(self._rows)
        bases = [self.pin(self.offset(inputs, (row, stride)), "r") for row in rows[::_ROWS_PER_BASE]]
        return [self.offset(bases[row // _ROWS_PER_BASE], (row % _ROWS_PER_BASE, stride)) for row in rows]

    def _zeros(self, kind: Any) -> list[list[Value]]:
        return [[cgutils.alloca_once_value(self.builder, kind(None)) for _ in range(2)] for _ in range(self._rows)]

    def _zeros_in_memory(self) -> list[list[Value]]:
        """For float sums that the integer ones leave no registers. LLVM would spill them across cache lines."""
        builder, size = self.builder, 4 * self._lanes
        room = builder.ptrtoint(cgutils.alloca_once(builder, BYTE, (2 * self._rows + 1) * size), INT64)
        start = self.pin(builder.and_(builder.add(room, INT64(size - 1)), INT64(-size)), "r")
        first = builder.inttoptr(start, self._floats.as_pointer())
        sums = [builder.gep(first, [INT64(index)]) for index in range(2 * self._rows)]
        for total in sums:
            builder.store(self._floats(None), total)
        return [sums[2 * row : 2 * row + 2] for row in range(self._rows)]
