"""The forms that a matrix can take in memory. Each has a type for some of its rows, and a geometry that packs those."""

from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.kernels.memory import Integers
from djl_python.engine.weights.cache import Bytes
from djl_python.engine.weights.formats.float8 import Float8, Float8Geometry, Float8Rows
from djl_python.engine.weights.formats.grouped import GroupedGeometry, GroupedRows
from djl_python.engine.weights.formats.plain import PlainGeometry

Form: TypeAlias = str | Scheme | Float8  # a string is "F32", "F16", "BF16", "int8" or `PAIRS`
Rows: TypeAlias = NDArray[Any] | GroupedRows | Float8Rows  # each is the weights of one output


class Geometry(Protocol):
    """Where some matrices of one shape lie in a run of bytes. Columns and depths are padded with zero weights."""

    size: int
    width: int

    def write(self, data: Bytes, matrix: int, columns: Integers, rows: Any) -> None: ...

    def packed(self, data: Bytes) -> Packed: ...


def geometry_of(form: Form, count: int, columns: int, depth: int, input_order: Integers | None = None) -> Geometry:
    """Only a `Scheme` takes its inputs in another order."""
    if isinstance(form, Scheme):
        return GroupedGeometry(form, count, columns, depth, input_order)
    if isinstance(form, Float8):
        return Float8Geometry(form, count, columns, depth)
    return PlainGeometry(form, count, columns, depth)
