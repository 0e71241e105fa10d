"""Emit a walk over a panel, which unpacks each group's codes and scales into vectors."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from djl_python.engine.kernels.dots import SHORT, as_bytes
from djl_python.engine.kernels.emitter import BYTE, FLOAT, INT32, INT64, Emitter, Value
from djl_python.engine.kernels.grouped.scheme import CHUNK, STEPS, Scheme
from djl_python.engine.kernels.host import ARM_UNITS, X86_UNITS, VectorUnit

_CACHE_LINE = 64
_BYTES_AHEAD = 6144  # one stream that is fetched so far ahead beats several that the hardware follows


class Group(NamedTuple):
    """At most a chunk of weights. Each list has a vector for each part of the panel's width."""

    steps: range  # of the chunk
    codes: list[list[Value]]  # for each step, as unsigned bytes
    scales: list[Value]  # times their factors
    offsets: list[Value]  # times their minimums; or none


class Unpacker(Emitter):
    def __init__(self, builder: Any, unit: VectorUnit, scheme: Scheme) -> None:
        super().__init__(builder)
        self.unit, self.scheme, self.width = unit, scheme, scheme.vectors * unit.lanes
        self.floats, self.integers = ir.VectorType(FLOAT, unit.lanes), ir.VectorType(INT32, unit.lanes)

    def walk(self, panel: Value, spans: Value, visit: Callable[[Value, list[Group]], None]) -> None:
        """`visit` gets each chunk's index and its groups."""
        builder, scheme, size = self.builder, self.scheme, min(self.scheme.group, CHUNK)
        chunks, chunk_bytes = scheme.span // CHUNK, 4 * scheme.bits * self.width
        count = scheme.vectors * (1 + (scheme.offsets != "none"))
        kept = self.stack(self.floats, scheme.groups * count)
        with cgutils.for_range(builder, spans) as span:
            header = self.offset(panel, (span.index, scheme.span_bytes * self.width))
            self._fetch_ahead(header, scheme.header_bytes * self.width)
            for index, vector in enumerate(self._read_header(header)):
                builder.store(vector, builder.gep(kept, [INT64(index)]))
            with cgutils.for_range(builder, INT64(chunks)) as chunk:
                words = self.offset(header, (scheme.header_bytes, self.width), (chunk.index, chunk_bytes))
                self._fetch_ahead(words, chunk_bytes)
                groups = []
                for start in range(0, CHUNK, size):
                    depth = builder.add(builder.mul(chunk.index, INT64(CHUNK)), INT64(start))
                    group = INT64(0) if scheme.groups == 1 else builder.udiv(depth, INT64(scheme.group))
                    own = builder.gep(kept, [builder.mul(group, INT64(count))])
                    numbers = [builder.load(builder.gep(own, [INT64(index)])) for index in range(count)]
                    steps = range(STEPS)[start // 4 :][: size // 4]
                    codes = [[self._codes(words, step, part) for part in range(scheme.vectors)] for step in steps]
                    groups.append(Group(steps, codes, numbers[: scheme.vectors], numbers[scheme.vectors :]))
                visit(builder.add(builder.mul(span.index, INT64(chunks)), chunk.index), groups)

    def each(self, number: int) -> Value:
        return self.integers([(number + 2**31) % 2**32 - 2**31] * self.unit.lanes)

    def _fetch_ahead(self, address: Value, size: int) -> None:
        for line in range(0, size, _CACHE_LINE):
            self.prefetch(self.offset(address, (_BYTES_AHEAD + line, 1)), 1)

    def _read_header(self, header: Value) -> list[Value]:
        """For each group, its scales and then its offsets."""
        scheme, numbers = self.scheme, []
        fields = self.offset(header, (scheme.header_bytes - scheme.field_bytes, self.width))

        def times_field(number: int, bit: int, width: int, part: int) -> Value:
            value = self._float(header, number, part)
            return self.builder.fmul(value, self._field(fields, bit, width, part)) if width else value

        for group in range(scheme.groups):
            bit, scale = group * (scheme.factor_bits + scheme.minimum_bits), group % scheme.scales
            wanted = [(scale, bit, scheme.factor_bits)]
            if scheme.offsets != "none":
                offset = scheme.scales if scheme.offsets == "own" else scale
                wanted.append((offset, bit + scheme.factor_bits, scheme.minimum_bits))
            numbers += [times_field(*each, part) for each in wanted for part in range(scheme.vectors)]
        return numbers

    def _item(self, kind: Any, size: int, items: Value, index: int, part: int) -> Value:
        lanes = self.unit.lanes
        return self.load(ir.VectorType(kind, lanes), items, (index * self.width + part * lanes) * size)

    def _float(self, header: Value, index: int, part: int) -> Value:
        builder, kind = self.builder, {"F16": ir.HalfType(), "BF16": SHORT, "F32": FLOAT}[self.scheme.scale_type]
        stored = self._item(kind, self.scheme.scale_bytes, header, index, part)
        if kind == SHORT:
            return builder.bitcast(builder.shl(builder.zext(stored, self.integers), self.each(16)), self.floats)
        return builder.fpext(stored, self.floats)

    def _field(self, fields: Value, bit: int, width: int, part: int) -> Value:
        builder, size = self.builder, self.scheme.field_word_bytes
        index, bit = divmod(bit, 8 * size)

        def word(index: int) -> Value:
            return builder.zext(self._item(ir.IntType(8 * size), size, fields, index, part), self.integers)

        value = builder.lshr(word(index), self.each(bit))
        if bit + width > 8 * size:
            value = builder.or_(value, builder.shl(word(index + 1), self.each(8 * size - bit)))
        narrow = builder.ashr if self.scheme.offsets == "none" else builder.lshr
        return builder.sitofp(narrow(builder.shl(value, self.each(32 - width)), self.each(32 - width)), self.floats)

    def _codes(self, words: Value, step: int, part: int) -> Value:
        builder, parts = self.builder, []
        for word, bit, width, shift in self.scheme.places(step):
            move = builder.lshr if bit > shift else builder.shl
            moved = move(self._item(INT32, 4, words, word, part), self.each(abs(bit - shift)))
            parts.append(builder.and_(moved, self.each((2**width - 1 << shift) * 0x01010101)))
        codes = reduce(builder.or_, parts)
        return builder.bitcast(self._look_up(as_bytes(self, codes)), self.integers) if self.scheme.table else codes

    def _look_up(self, codes: Value) -> Value:
        kind, levels = (
            codes.type,
            [(level + self.scheme.unpacked_zero + 128) % 256 - 128 for level in self.scheme.table],
        )
        if self.unit in X86_UNITS:
            name = {32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[kind.count]
            return self.call(f"llvm.x86.{name}", kind, kind(levels * (kind.count // 16)), codes)
        if self.unit in ARM_UNITS:
            table = ir.VectorType(BYTE, 16)(levels)
            low, high = (
                self.call("llvm.aarch64.neon.tbl1.v16i8", table.type, table, self.shuffle(codes, range(at, at + 16)))
                for at in (0, 16)
            )
            return self.shuffle(low, range(32), high)
        found = kind(None)
        for code, level in enumerate(levels):
            is_it = self.builder.icmp_unsigned("==", codes, kind([code] * kind.count))
            found = self.builder.select(is_it, kind([level] * kind.count), found)
        return found
