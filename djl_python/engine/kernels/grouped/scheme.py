"""What a format's codes mean, and how a panel of them lies in memory.

A panel is a list of spans along the depth. Every item in it is a vector with an entry for each column:

    scales     one for the span; or, where there are no factors, one for each group
    offsets    one, if the format has its own
    fields     for each group its factor and then its minimum, as one string of bits that is cut into words
    chunks     for each 32 weights, `bits` words. A byte of a word holds codes of several steps, and a step is
               four weights in a row of the depth, one in each byte.

So a packed matrix has the size that it had in its file.
"""

from typing import Literal, NamedTuple

CHUNK = 32  # weights along the depth that are unpacked at once, and inputs that share a scale
STEPS = CHUNK // 4


class Scheme(NamedTuple):
    """A weight is `scale * factor * level - offset * minimum`. The level is `code - zero`, or `table[code]`."""

    bits: int
    zero: int = 0  # 0 in a format that has a table or offsets
    table: tuple[int, ...] = ()
    group: int = CHUNK  # weights that share a factor and a minimum: 16, or a multiple of 32
    span: int = CHUNK  # weights that share a scale and an offset
    factor_bits: int = 0  # with none, factors are 1. They are signed unless there are offsets.
    minimum_bits: int = 0  # with none, minimums are 1
    offsets: Literal["none", "own", "scale"] = "none"  # with the last, a minimum is the group's zero point
    scale_type: Literal["F16", "BF16", "F32"] = "F16"
    vectors: int = 2  # that a panel is wide

    @property
    def unpacked_zero(self) -> int:
        """Unpacked, a code is an unsigned byte: its level plus this."""
        return -min(self.table) if self.table else self.zero

    @property
    def highest_unpacked(self) -> int:
        return max(self.table) - min(self.table) if self.table else int(2**self.bits) - 1

    @property
    def groups(self) -> int:
        """In a span."""
        return self.span // self.group

    @property
    def scales(self) -> int:
        """In a span."""
        return 1 if self.factor_bits else self.groups

    @property
    def scale_bytes(self) -> int:
        return 4 if self.scale_type == "F32" else 2

    @property
    def field_bytes(self) -> int:
        """Of one column's span, as are the next two."""
        return -(-self.groups * (self.factor_bits + self.minimum_bits) // 8)

    @property
    def header_bytes(self) -> int:
        return (self.scales + (self.offsets == "own")) * self.scale_bytes + self.field_bytes

    @property
    def span_bytes(self) -> int:
        return self.header_bytes + self.span * self.bits // 8

    @property
    def field_word_bytes(self) -> int:
        return next(size for size in (4, 2, 1) if self.field_bytes % size == 0)

    def places(self, step: int) -> list["CodeBits"]:
        """Where a chunk has the parts of a step's codes. Five bits are four and one, and so on."""
        places, word, shift = [], 0, 0
        for width in (width for width in (8, 4, 2, 1) if self.bits & width):
            index, bit = divmod(step * width, 8)
            places.append(CodeBits(word + index, bit, width, shift))
            word, shift = word + width, shift + width
        return places


class CodeBits(NamedTuple):
    word: int
    bit: int  # of each byte
    width: int
    shift: int  # in the code
