"""The inner loop for AMX, Intel's matrix unit. One instruction multiplies 16 rows by 16 columns over 16 steps.

It reads the panels and the inputs that `tiles` does. For int8 the integer sums are exact and the float operations are
those of `tiles`, so the bits are the same. For bfloat16 they are not, so a matrix takes one of the two for all rows.
"""

from llvmlite import ir
from numba.core import cgutils

from djl_python.engine.kernels.emitter import ADDRESS, BYTE, FLOAT, INT32, INT64, Emitter, Value
from djl_python.engine.kernels.formats import SPARE_ROWS
from djl_python.engine.kernels.projection import BLOCK_ROWS
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES, STRIPES, Format, Operands

_SIDE, _LINE = SPARE_ROWS, 64  # a register's rows, and the bytes of each
_STEP_BYTES = 2 * _LINE
_BYTES_AHEAD = 2048  # in each stripe

# Registers. A group of inputs is two slices of 16 steps, and a panel is two halves of 16 columns.
_SUMS, _INPUTS, _WEIGHTS = (0, 1), (2, 3), ((4, 5), (6, 7))
# Palette 1, then the bytes in a row of each register, then the rows of each.
_CONFIG = bytes([1, *[0] * 15, *[_LINE, 0] * 8, *[0] * 16, *[_SIDE] * 8, *[0] * 8])

_FLOATS, _INTEGERS = ir.VectorType(FLOAT, _SIDE), ir.VectorType(INT32, _SIDE)


class AmxInstructions(Emitter):
    """The tests have a model of them, for CPUs without."""

    def run(self, name: str, *operands: Value | int) -> None:
        """An integer is a register."""
        self.call(
            f"llvm.x86.{name}", ir.VoidType(), *(BYTE(each) if isinstance(each, int) else each for each in operands)
        )


class AmxTile(Emitter):
    """For at most `BLOCK_ROWS` rows. It reads the inputs in whole registers, and drops the sums of the rows beyond."""

    def __init__(self, amx: AmxInstructions, form: Format, at: Operands) -> None:
        super().__init__(amx.builder)
        self._run, self._is_int8, self._at = amx.run, form == "int8", at
        self._sums, self._dots, self._weights = (
            self.builder.bitcast(self.stack(_FLOATS, 2 * rows), ADDRESS) for rows in (BLOCK_ROWS, _SIDE, 2 * _SIDE)
        )

    def emit(self) -> None:
        builder, at = self.builder, self._at
        # Another library may have used this thread's registers with other shapes.
        self.store(ir.VectorType(BYTE, len(_CONFIG))(list(_CONFIG)), self._dots)
        self._run("ldtilecfg", self._dots)
        with cgutils.for_range(builder, INT64(2 * BLOCK_ROWS)) as vector:
            self.store(_FLOATS(None), self.offset(self._sums, (vector.index, _LINE)))
        with cgutils.for_range_slice(builder, INT64(0), at.steps, INT64(2 * _SIDE)) as (step, group):
            is_whole = builder.icmp_signed(">", builder.sub(at.steps, step), INT64(_SIDE))
            self._load_weights(step, 0)
            with builder.if_then(is_whole):
                self._load_weights(step, 1)
            with cgutils.for_range_slice(builder, INT64(0), at.rows, INT64(_SIDE)) as (row, _):
                inputs = self.offset(
                    at.inputs, (row, at.input_stride), (group, GROUP_BYTES if self._is_int8 else GROUP)
                )
                self._add_group(row, inputs, is_whole)
        self._run("tilerelease")
        with cgutils.for_range(builder, at.rows) as row:
            for half in range(2):
                total = self.load(_FLOATS, self.offset(self._sums, (row.index, _STEP_BYTES)), half * _LINE)
                if self._is_int8:
                    total = builder.fmul(total, self.load(_FLOATS, at.scales, half * _LINE))
                place = self.offset(at.outputs, (row.index, at.output_stride), (half, _LINE))
                self.store(builder.select(at.accumulates, builder.fadd(self.load(_FLOATS, place), total), total), place)

    def _load_weights(self, first: Value, part: int) -> None:
        """A register's rows must be evenly spaced, so the steps are gathered from their stripes first."""
        at, gathered = self._at, self.offset(self._weights, (part * _SIDE, _STEP_BYTES))
        start = self.offset(at.panel, (first, _STEP_BYTES // STRIPES), (part * _SIDE, _STEP_BYTES // STRIPES))
        for step in range(_SIDE):
            source = self.offset(start, (step % STRIPES, at.stripe_stride), (step // STRIPES, _STEP_BYTES))
            for line in (0, _LINE):
                self.prefetch(self.offset(source, (_BYTES_AHEAD + line, 1)), 1)
                self.store(self.load(_INTEGERS, source, line), gathered, step * _STEP_BYTES + line)
        for half, register in enumerate(_WEIGHTS[part]):
            self._run("tileloadd64", register, self.offset(gathered, (half, _LINE)), INT64(_STEP_BYTES))

    def _add_group(self, row: Value, inputs: Value, is_whole: Value) -> None:
        sums, stride = self.offset(self._sums, (row, _STEP_BYTES)), INT64(_STEP_BYTES)
        for half, register in enumerate(_SUMS):
            if self._is_int8:
                self._run("tilezero", register)
            else:
                self._run("tileloadd64", register, self.offset(sums, (half, _LINE)), stride)
        self._multiply(inputs, 0)
        with self.builder.if_then(is_whole):
            self._multiply(inputs, 1)
        for half, register in enumerate(_SUMS):
            self._run(
                "tilestored64", register, self.offset(self._dots if self._is_int8 else sums, (half, _LINE)), stride
            )
        if self._is_int8:
            rows = self.call("llvm.umin.i64", INT64, INT64(_SIDE), self.builder.sub(self._at.rows, row))
            with cgutils.for_range(self.builder, rows) as each:
                self._scale(each.index, inputs, sums)

    def _multiply(self, inputs: Value, part: int) -> None:
        self._run("tileloadd64", _INPUTS[part], self.offset(inputs, (part, _LINE)), self._at.input_stride)
        for sums, weights in zip(_SUMS, _WEIGHTS[part], strict=True):
            self._run("tdpbsud" if self._is_int8 else "tdpbf16ps", sums, _INPUTS[part], weights)

    def _scale(self, row: Value, inputs: Value, sums: Value) -> None:
        builder, fields = self.builder, self.offset(inputs, (row, self._at.input_stride), (GROUP, 1))
        scale, start = (self.broadcast(self.load(kind, fields, at), _SIDE) for kind, at in ((FLOAT, 0), (INT32, 4)))
        for half in range(2):
            dots, total = (self.offset(each, (row, _STEP_BYTES), (half, _LINE)) for each in (self._dots, sums))
            product = builder.sitofp(builder.add(self.load(_INTEGERS, dots), start), _FLOATS)
            self.store(self.fma(product, scale, self.load(_FLOATS, total)), total)
