"""8-bit floats of the type E4M3, with a scale for each span of a row."""

from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.float8 import Float8Matrices, float8
from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, Integers, round_up
from djl_python.engine.weights.cache import Bytes


class Float8(NamedTuple):
    span: int


class Float8Rows(NamedTuple):
    form: Float8
    codes: Bytes
    scales: Floats  # [rows, spans]

    def is_finite(self) -> bool:
        return bool((self.codes & 0x7F).max(initial=0) < 0x7F and np.isfinite(self.scales).all())

    def floats(self) -> Floats:
        exponents, mantissas = np.divmod(np.arange(128), 8)
        sizes = np.where(exponents, 8 + mantissas, 2 * mantissas) * np.exp2(exponents - 10)
        values: Floats = np.concatenate([sizes, -sizes]).astype(np.float32)[self.codes]
        return values * np.repeat(self.scales, self.form.span, 1)[:, : values.shape[1]]


class Float8Geometry:
    def __init__(self, form: Float8, count: int, columns: int, depth: int) -> None:
        self._span, self._count, self.width = form.span, count, round_up(columns, PANEL)
        self._scale_bytes = 4 * count * self.width * -(-depth // form.span)
        self.size = self._scale_bytes + count * self.width * depth

    def write(self, data: Bytes, matrix: int, columns: Integers, rows: Float8Rows) -> None:
        stack, (panels, lanes) = self._split(data), np.divmod(columns, PANEL)
        stack.codes[matrix, panels, :, lanes], stack.scales[matrix, panels, :, lanes] = rows.codes, 256 * rows.scales

    def packed(self, data: Bytes) -> Packed:
        return float8(self._split(data))

    def _split(self, data: Bytes) -> Float8Matrices:
        shape, scales = (self._count, self.width // PANEL, -1, PANEL), data[: self._scale_bytes].view(np.float32)
        return Float8Matrices(data[self._scale_bytes :].reshape(shape), scales.reshape(shape), self._span)
