"""The inner loop: some rows times a panel of grouped codes.

A chunk is unpacked once, and stays in registers while all rows pass by. Its sums of products are exact integers. They
are scaled and added in the order of the depth, so an output has the same bits in any batch and on any vector unit.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from djl_python.engine.kernels import dots
from djl_python.engine.kernels.emitter import FLOAT, INT32, INT64, Value
from djl_python.engine.kernels.grouped.inputs import BASE_AT, CHUNK_BYTES, SUM_AT
from djl_python.engine.kernels.grouped.scheme import CHUNK, Scheme
from djl_python.engine.kernels.grouped.unpacking import Group, Unpacker
from djl_python.engine.kernels.host import VectorUnit
from djl_python.engine.kernels.projection import BLOCK_ROWS


class GroupedOperands(NamedTuple):
    """Addresses, and 64-bit integers. Strides are in bytes."""

    rows: Value  # at most BLOCK_ROWS
    inputs: Value  # [chunks, rows, CHUNK_BYTES]
    chunk_stride: Value
    panel: Value
    spans: Value
    outputs: Value
    output_stride: Value
    accumulates: Value  # one bit: add to the outputs


def _is_signed(unit: VectorUnit, scheme: Scheme) -> bool:
    """Whether codes lose 128 before they multiply. Else two products overflow 16 bits, or `sdot` misreads them."""
    return scheme.highest_unpacked > 127 and unit.byte_dot in ("pairs", "sdot")


def _zero(unit: VectorUnit, scheme: Scheme) -> int:
    return scheme.unpacked_zero - 128 * _is_signed(unit, scheme)


def zero_in_sums(unit: VectorUnit, scheme: Scheme) -> int | None:
    """What `chunked` is given. Offsets need the plain sums, and so do the halves of a product, which share them."""
    return _zero(unit, scheme) if scheme.offsets == "none" and scheme.vectors == 2 else None


class GroupedTile(Unpacker):
    def __init__(self, builder: Any, unit: VectorUnit, scheme: Scheme, at: GroupedOperands) -> None:
        super().__init__(builder, unit, scheme)
        self._at, self._parts = at, range(scheme.vectors)
        self._sums = self.stack(self.floats, BLOCK_ROWS * scheme.vectors)
        self._is_signed, self._highest = _is_signed(unit, scheme), scheme.highest_unpacked

    def emit(self) -> None:
        builder, at = self.builder, self._at
        with cgutils.for_range(builder, at.rows) as row:
            for part in self._parts:
                builder.store(self.floats(None), self._sum(row.index, part))
        with builder.if_else(builder.icmp_signed("==", at.rows, INT64(1))) as (alone, together):
            with alone:
                self.walk(at.panel, at.spans, lambda chunk, groups: self._add_rows(chunk, groups, INT64(0), 1))
            with together:
                self.walk(at.panel, at.spans, self._add_chunk)
        with cgutils.for_range(builder, at.rows) as row:
            last = builder.mul(at.spans, INT64(self.scheme.span // CHUNK))
            scale = self._spread(
                FLOAT, self.offset(at.inputs, (last, at.chunk_stride), (row.index, CHUNK_BYTES)), BASE_AT
            )
            for part in self._parts:
                place = self.offset(at.outputs, (row.index, at.output_stride), (part, 4 * self.unit.lanes))
                total = builder.fmul(builder.load(self._sum(row.index, part)), scale)
                added = builder.fadd(self.load(self.floats, place), total)
                self.store(builder.select(at.accumulates, added, total), place)

    def _sum(self, row: Value, part: int) -> Value:
        first = self.builder.mul(row, INT64(len(self._parts)))
        return self.builder.gep(self._sums, [self.builder.add(first, INT64(part))])

    def _rows_at_once(self, groups: int) -> int:
        """Enough sums to hide the latency of each, and no more than the registers hold."""
        return 2 if groups > 1 or (self.unit.byte_dot == "pairs" and self._highest > 15) else 4

    def _add_chunk(self, chunk: Value, groups: list[Group]) -> None:
        builder, rows, count = self.builder, self._at.rows, self._rows_at_once(len(groups))
        whole = builder.sub(rows, builder.urem(rows, INT64(count)))
        with cgutils.for_range_slice(builder, INT64(0), whole, INT64(count)) as (row, _):
            self._add_rows(chunk, groups, row, count)
        with cgutils.for_range_slice(builder, whole, rows, INT64(1)) as (row, _):
            self._add_rows(chunk, groups, row, 1)

    def _add_rows(self, chunk: Value, groups: list[Group], first: Value, count: int) -> None:
        builder, at = self.builder, self._at
        inputs = self.offset(at.inputs, (chunk, at.chunk_stride), (first, CHUNK_BYTES))
        for line in range(
            0, count * CHUNK_BYTES, 64
        ):  # a few rows' chunks lie too far apart for the hardware to follow
            self.prefetch(self.offset(inputs, (2, at.chunk_stride), (line, 1)), 1)
        rows = [self.offset(inputs, (row, CHUNK_BYTES)) for row in range(count)]
        products = [self._multiply(group, rows) for group in groups]
        for index, row in enumerate(rows):
            sums = []
            for part in self._parts:
                place = self._sum(builder.add(first, INT64(index)), part)
                total = builder.load(place)
                for group, bits in zip(groups, products, strict=True):
                    product = builder.fsub(builder.bitcast(bits[index][part], self.floats), self._excess(group, row))
                    total = self.fma(product, group.scales[part], total)
                    if group.offsets:
                        total = self.fma(self._spread(FLOAT, row, SUM_AT[group.steps]), group.offsets[part], total)
                sums.append((total, place))
            for total, place in sums:
                builder.store(total, place)

    def _multiply(self, group: Group, rows: list[Value]) -> list[list[Value]]:
        """For each row and part, the bits of the base plus the sum of codes times inputs."""
        builder, unit = self.builder, self.unit
        totals = [[self._spread(INT32, row, BASE_AT)] * len(self._parts) for row in rows]
        if unit.byte_dot == "i8mm":
            totals = dots.to_blocks(self, unit, totals)
            for step, even, odd in zip(group.steps[::2], group.codes[::2], group.codes[1::2], strict=True):
                totals = dots.dot_two_steps(
                    self, unit, totals, (even, odd), [self.offset(row, (step, 4)) for row in rows]
                )
            return dots.from_blocks(self, unit, totals)
        pairs: dict[tuple[int, int], Value] = {}
        # So many results of `multiply_pairs` add up within 16 bits.
        run = min(len(group.steps), 1 if self._is_signed else 128 >> self._highest.bit_length())
        for step, codes in zip(group.steps, group.codes, strict=True):
            weights = [dots.flip_signs(self, each) if self._is_signed else each for each in codes]
            for row, own in enumerate(totals):
                quads = self._spread(INT32, rows[row], 4 * step)
                for part, column in enumerate(weights):
                    if unit.byte_dot != "pairs":
                        own[part] = dots.dot(self, unit, own[part], column, quads)
                        continue
                    operands = self._unsigned(column, quads) if self._is_signed else (column, quads)
                    pair = dots.multiply_pairs(self, *operands)
                    pair = dots.in_order(self, unit, builder.add(pairs[row, part], pair)) if step % run else pair
                    pairs[row, part] = pair
                    if (step + 1) % run == 0:
                        own[part] = dots.in_order(self, unit, builder.add(own[part], dots.add_pairs(self, pair)))
        return totals

    def _excess(self, group: Group, row: Value) -> Value:
        """What a group's sum holds beside levels times inputs: the base, and the zero times the inputs."""
        kept = self._spread(FLOAT, row, SUM_AT[group.steps])
        if zero_in_sums(self.unit, self.scheme) is not None:
            return kept
        base, zero = self._spread(FLOAT, row, BASE_AT), _zero(self.unit, self.scheme)
        return self.fma(kept, self.floats([-float(zero)] * self.unit.lanes), base) if zero else base

    def _unsigned(self, weights: Value, inputs: Value) -> tuple[Value, Value]:
        """The same products, with the weights' signs moved to the inputs."""
        builder, signed, given = self.builder, dots.as_bytes(self, weights), dots.as_bytes(self, inputs)
        sizes = self.call(f"llvm.abs.v{signed.type.count}i8", signed.type, signed, ir.IntType(1)(0))
        if self.unit.lanes == 8:
            moved = self.call("llvm.x86.avx2.psign.b", signed.type, given, signed)
        else:
            moved = builder.select(builder.icmp_signed("<", signed, signed.type(None)), builder.neg(given), given)
        return builder.bitcast(sizes, self.integers), builder.bitcast(moved, self.integers)

    def _spread(self, kind: Any, row: Value, offset: int) -> Value:
        return self.broadcast(self.load(kind, row, offset), self.unit.lanes)
