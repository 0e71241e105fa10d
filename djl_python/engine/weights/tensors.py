"""A checkpoint's tensors. Nothing is read until it is asked for, and then only some rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.weights.formats import Form, Rows
from djl_python.engine.weights.formats.floats import FLOAT_TYPES, is_finite, widen
from protocol.errors import LoadError, shorten

ENTRY_TYPES = FLOAT_TYPES | {"F8_E4M3": np.uint8, "F8_E8M0": np.uint8, "U8": np.uint8, "I8": np.int8}
ENTRY_TYPES |= {"I32": np.int32, "I64": np.int64}


class NotFinite(LoadError):
    def __init__(self, tensor: str) -> None:
        super().__init__(f"The weights are not finite: {shorten(tensor, 200)} holds NaN or infinite values")


@dataclass(frozen=True, eq=False)
class Weight:
    name: str  # in its file
    path: Path
    shape: tuple[int, ...]

    @property
    def is_numeric(self) -> bool:
        """Whether it can be read as floats."""
        return True

    def rows(self, start: int, count: int) -> Self:
        """A part along the first axis."""
        raise NotImplementedError

    def floats(self) -> Floats:
        """Raises NotFinite."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Tensor(Weight):
    """A plain array in a file. Its pages are mapped only while an array from it lives."""

    offset: int
    dtype: str

    @property
    def is_numeric(self) -> bool:
        return self.dtype in FLOAT_TYPES

    @property
    def form(self) -> Form:
        return self.dtype

    def stored(self) -> NDArray[Any]:
        return np.asarray(np.memmap(self.path, ENTRY_TYPES[self.dtype], "r", self.offset, self.shape))

    def rows(self, start: int, count: int) -> Self:
        row_bytes = math.prod(self.shape[1:]) * np.dtype(ENTRY_TYPES[self.dtype]).itemsize
        return replace(self, offset=self.offset + start * row_bytes, shape=(count, *self.shape[1:]))

    def read(self, some: slice, is_transposed: bool = False) -> NDArray[Any]:
        rows = np.array(self.stored().T[some] if is_transposed else self.stored()[some], order="C")
        if not is_finite(rows, self.dtype):
            raise NotFinite(self.name)
        return rows

    def widen(self, stored: Rows) -> Floats:
        """Any part of `stored()` as float32."""
        return widen(np.asarray(stored), self.dtype)

    def floats(self) -> Floats:
        return self.widen(self.read(slice(None)) if self.shape else self.stored())


@dataclass(frozen=True, eq=False)
class Decoded(Weight):
    """One that takes work to read, such as a quantized one. A matrix is always `[outputs, inputs]`."""

    form: Form
    decode: Callable[[slice], Rows]  # some rows, which are counted through all axes but the last
    first: int = 0

    def rows(self, start: int, count: int) -> Self:
        return replace(self, first=self.first + start * math.prod(self.shape[1:-1]), shape=(count, *self.shape[1:]))

    def read(self, some: slice, is_transposed: bool = False) -> Rows:
        start, stop, _ = some.indices(math.prod(self.shape[:-1]))
        rows = self.decode(slice(self.first + start, self.first + stop))
        if not (np.isfinite(rows).all() if isinstance(rows, np.ndarray) else rows.is_finite()):
            raise NotFinite(self.name)
        return rows

    def widen(self, rows: Rows) -> Floats:
        return rows if isinstance(rows, np.ndarray) else rows.floats()[:, : self.shape[-1]]

    def floats(self) -> Floats:
        return self.widen(self.read(slice(None))).reshape(self.shape)


Stored: TypeAlias = Tensor | Decoded


class Piece(NamedTuple):
    tensor: Stored
    outputs: Integers  # of the whole, for each of its rows


@dataclass(frozen=True, eq=False)
class Arranged(Weight):
    """A matrix, `[outputs, inputs]`, whose file has it in several tensors or in another order."""

    pieces: tuple[Piece, ...]
    input_order: Integers | None = None  # the input that each place in a stored row is for

    def rows(self, start: int, count: int) -> Self:
        """Only of one tensor whose rows are in order."""
        ((tensor, _),) = self.pieces
        return replace(self, shape=(count, self.shape[1]), pieces=(Piece(tensor.rows(start, count), np.arange(count)),))

    def floats(self) -> Floats:
        whole = np.empty(self.shape, np.float32)
        for tensor, outputs in self.pieces:
            whole[outputs] = tensor.floats()
        return whole if self.input_order is None else whole[:, np.argsort(self.input_order)]


def arranged(*tensors: Stored, outputs: Integers | None = None, inputs: Integers | None = None) -> Arranged:
    """`outputs` has a place for each row of the tensors, one tensor after another. By default they stay in order."""
    ends = np.cumsum([tensor.shape[0] for tensor in tensors])
    places = np.split(np.arange(ends[-1]) if outputs is None else outputs, ends[:-1])
    first, pieces = tensors[0], tuple(map(Piece, tensors, places))
    if any(tensor.shape != (len(own), first.shape[-1]) for tensor, own in pieces) or (
        inputs is not None and len(inputs) != first.shape[1]
    ):
        raise LoadError(f"The tensor {shorten(first.name, 200)} has a shape that does not fit the model's sizes")
    return Arranged(first.name, first.path, (int(ends[-1]), first.shape[1]), pieces, inputs)


def computed(source: Weight, change: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None) -> Decoded:
    """A small tensor that is made from another."""
    own = shape or source.shape

    def decode(some: slice) -> Floats:
        with np.errstate(all="ignore"):  # `read` reports a NaN
            return np.ascontiguousarray(change(source.floats()), np.float32).reshape(-1, own[-1])[some]

    return Decoded(source.name, source.path, own, "F32", decode)
