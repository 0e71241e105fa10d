"""Integer codes with a scale for each group. `Scheme` says what they mean, and how they lie in a panel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.grouped.matrices import grouped
from djl_python.engine.kernels.grouped.scheme import CHUNK, STEPS, Scheme
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats, Integers, round_up
from djl_python.engine.weights.cache import Bytes
from djl_python.engine.weights.formats.floats import is_finite, widen

FP4_LEVELS = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # twice the values of the type E2M1
MXFP4 = Scheme(4, table=FP4_LEVELS, scale_type="BF16")


class GroupedRows(NamedTuple):
    """Each array has an entry for each row on its first axis, and whole spans after that."""

    scheme: Scheme
    codes: Bytes
    scales: NDArray[Any]  # as `floats` stores their type
    factors: NDArray[Any] | None = None
    offsets: NDArray[Any] | None = None
    minimums: NDArray[Any] | None = None

    def is_finite(self) -> bool:
        return all(is_finite(each, self.scheme.scale_type) for each in (self.scales, self.offsets) if each is not None)

    def floats(self) -> Floats:
        scheme, shape = self.scheme, (len(self.codes), -1, self.scheme.groups)

        def for_groups(scales: NDArray[Any], fields: NDArray[Any] | None) -> Floats:
            wide = widen(scales, scheme.scale_type).reshape(len(scales), -1, scheme.scales)
            return (wide if fields is None else wide * fields.reshape(shape).astype(np.float32))[..., None]

        levels = np.array(scheme.table or np.arange(256) - scheme.zero, np.float32)[self.codes]
        weights = for_groups(self.scales, self.factors) * levels.reshape(*shape, scheme.group)
        if scheme.offsets != "none":
            weights -= for_groups(self.scales if self.offsets is None else self.offsets, self.minimums)
        return weights.reshape(len(weights), -1)


class GroupedGeometry:
    def __init__(self, scheme: Scheme, count: int, columns: int, depth: int, input_order: Integers | None) -> None:
        self._scheme, self._input_order, self._panel = scheme, input_order, scheme.vectors * LANES
        self.width, spans = round_up(columns, self._panel), -(-depth // scheme.span)
        self._shape = count, self.width // self._panel, spans, scheme.span_bytes * self._panel
        self.size = count * self.width * spans * scheme.span_bytes

    def write(self, data: Bytes, matrix: int, columns: Integers, rows: GroupedRows) -> None:
        spans, start = data.reshape(self._shape)[matrix], 0
        panels, lanes = np.divmod(columns, self._panel)
        for items in _list_items(rows):
            items = items.reshape(len(columns), spans.shape[1], -1)
            end = start + items.shape[2] * items.itemsize * self._panel
            target = spans[:, :, start:end].view(items.dtype).reshape(*spans.shape[:2], -1, self._panel)
            target[panels, :, :, lanes], start = items, end

    def packed(self, data: Bytes) -> Packed:
        return grouped(self._scheme, data.reshape(self._shape), self._input_order)


def _list_items(rows: GroupedRows) -> Iterator[NDArray[Any]]:
    """The parts of the rows' spans, in their order."""
    scheme = rows.scheme
    yield from (each for each in (rows.scales, rows.offsets) if each is not None)
    if scheme.field_bytes:
        yield _join_fields(rows).view(f"u{scheme.field_word_bytes}")
    steps = np.ascontiguousarray(rows.codes).reshape(-1, CHUNK).view(np.uint32).T.copy()
    words = np.zeros((scheme.bits, steps.shape[1]), np.uint32)
    for step in range(STEPS):
        for word, bit, width, shift in scheme.places(step):
            words[word] |= (steps[step] >> shift & (2**width - 1) * 0x01010101) << bit
    yield words.T


def _join_fields(rows: GroupedRows) -> Bytes:
    """`[spans, bytes]`."""
    scheme = rows.scheme
    bits = [
        np.unpackbits(fields.astype(np.uint8).ravel(), bitorder="little").reshape(-1, scheme.groups, 8)[..., :width]
        for fields, width in ((rows.factors, scheme.factor_bits), (rows.minimums, scheme.minimum_bits))
        if fields is not None
    ]
    return np.packbits(np.concatenate(bits, 2).reshape(len(bits[0]), -1), 1, bitorder="little")


def split_bytes(data: NDArray[Any], bits: int, run: int = 1) -> Bytes:
    """The fields of `bits` bits along the last axis, lowest first. Each run of bytes gives its lowest ones first."""
    runs = np.ascontiguousarray(data).view(np.uint8).reshape(-1, 1, run)
    if run % 8 == 0:  # eight bytes at a time
        runs = runs.view(np.uint64)
    fields, mask = np.empty((len(runs), 8 // bits, runs.shape[2]), runs.dtype), np.iinfo(runs.dtype).max // 255
    for index in range(8 // bits):
        fields[:, index] = runs[:, 0] >> index * bits & mask * (2**bits - 1)
    return fields.view(np.uint8).reshape(*data.shape[:-1], -1)
