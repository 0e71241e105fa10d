"""Floats in the precision that they were saved in, and the int8 or the bfloat16 pairs that options make of them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.bfloat16 import RUN, in_pairs
from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import STAGGER_BYTES, Floats, Integers, round_up
from djl_python.engine.kernels.plain import Matrices, pack, plain
from djl_python.engine.kernels.quantization import MIXED, quantize_weights
from djl_python.engine.kernels.tiles import STRIPES, UNROLL
from djl_python.engine.weights.cache import Bytes
from djl_python.engine.weights.formats.floats import FLOAT_TYPES, to_bfloat16

PAIRS = "BF16 pairs"


class PlainGeometry:
    def __init__(self, form: str, count: int, columns: int, depth: int) -> None:
        is_int8 = form == "int8"
        self._form, self.width = form, round_up(columns, PANEL)
        # Of those that put several weights in a 32-bit lane: how many, and what the depth is a multiple of.
        in_a_lane, run = {"int8": (4, MIXED), PAIRS: (2, RUN)}.get(form, (1, UNROLL))
        steps, self._dtype = round_up(depth, run) // in_a_lane, np.dtype(FLOAT_TYPES.get(form, np.int32))
        self._stripe = count * self.width * steps // STRIPES
        self._count = count
        self._shape = STRIPES, self._stripe + STAGGER_BYTES // self._dtype.itemsize  # stripes come before all else
        self._panel_bytes = math.prod(self._shape) * self._dtype.itemsize
        self._scales_shape = count, self.width * is_int8
        self.size = self._panel_bytes + 4 * math.prod(self._scales_shape)

    def split(self, data: Bytes) -> tuple[NDArray[Any], Floats]:
        """The panels, with an entry for each weight, and the scales."""
        stripes = data[: self._panel_bytes].view(self._dtype).reshape(self._shape)[:, : self._stripe]
        panels = stripes.reshape(STRIPES, self._count, self.width // PANEL, -1, PANEL).transpose(1, 2, 3, 0, 4)
        return panels, data[self._panel_bytes :].view(np.float32).reshape(self._scales_shape)

    def places(self, columns: Integers) -> Integers:
        """bfloat16 puts columns j and j + LANES of a panel side by side, where they make one 32-bit lane."""
        if self._form != "BF16":
            return columns
        return columns // PANEL * PANEL + columns % LANES // 4 * 8 + columns % PANEL // LANES * 4 + columns % 4

    def write(self, data: Bytes, matrix: int, columns: Integers, rows: NDArray[Any]) -> None:
        """For int8 and pairs, `rows` are float32. For float16 they may be."""
        (panels, scales), places = self.split(data), self.places(columns)
        if self._form == "int8":
            rows, scales[matrix, places] = _quantize(rows)
        elif self._form == PAIRS:
            rows = to_bfloat16(np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))).view(np.int32)
        elif self._form == "F16" and rows.dtype == np.float32:
            rows = rows.astype(np.float16).view(np.uint16)
        pack(rows, places, panels[matrix])

    def packed(self, data: Bytes) -> Packed:
        panels, scales = self.split(data)
        if self._form == PAIRS:
            return in_pairs(panels.view(np.int16))
        return plain(Matrices(panels.view(np.uint32) if self._form == "BF16" else panels, scales))


def _quantize(rows: Floats) -> tuple[NDArray[np.int32], Floats]:
    """Four weights to an integer, and each row's scale."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % MIXED)))
    levels, scales = np.empty(padded.shape, np.uint8), np.empty(len(rows), np.float32)
    quantize_weights(padded, levels, scales)
    return levels.view(np.int32), scales
