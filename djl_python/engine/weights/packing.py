"""Lay a checkpoint's tensors out as the kernels read them: in the precision they were saved in, or as int8."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import STAGGER_BYTES, Floats, Integers, allocate, round_up
from djl_python.engine.kernels.projection import Matrices, pack
from djl_python.engine.kernels.quantization import MIXED, quantize_weights
from djl_python.engine.kernels.tiles import STRIPES, UNROLL
from djl_python.engine.weights.cache import Bytes, WeightCache
from djl_python.engine.weights.checkpoint import STORAGE_TYPES, Tensor
from djl_python.progress import Report

# For each module that a packed matrix joins, the columns that its outputs go to.
Layout = dict[str, Integers]

_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_ROWS_AT_ONCE = 256  # so that no tensor is ever widened whole


def exact_form(tensors: dict[str, Tensor]) -> str:
    """One format serves a whole model, and float32 holds any mixture exactly."""
    dtypes = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= STORAGE_TYPES.keys() else "F32"


class Geometry:
    """Where the panels and scales of some matrices of one shape lie in a run of bytes."""

    def __init__(self, form: str, count: int, columns: int, depth: int) -> None:
        is_int8 = form == "int8"
        self._form, self.width = form, round_up(columns, PANEL)
        steps = round_up(depth, MIXED) // 4 if is_int8 else round_up(depth, UNROLL)
        self._dtype = np.dtype(np.int32 if is_int8 else STORAGE_TYPES[form])
        self._stripe = self.width * steps // STRIPES
        self._shape = count, STRIPES, self._stripe + STAGGER_BYTES // self._dtype.itemsize  # stripes come before panels
        self._panel_bytes = math.prod(self._shape) * self._dtype.itemsize
        self._scales_shape = count, self.width * is_int8
        self.size = self._panel_bytes + 4 * math.prod(self._scales_shape)

    def split(self, data: Bytes) -> tuple[NDArray[Any], Floats]:
        """The panels, with an entry for each weight, and the scales."""
        stripes = data[: self._panel_bytes].view(self._dtype).reshape(self._shape)[:, :, : self._stripe]
        panels = stripes.reshape(len(stripes), STRIPES, self.width // PANEL, -1, PANEL).transpose(0, 2, 3, 1, 4)
        return panels, data[self._panel_bytes :].view(np.float32).reshape(self._scales_shape)

    def places(self, columns: Integers) -> Integers:
        """bfloat16 puts columns j and j + LANES of a panel side by side, where they make one 32-bit lane."""
        if self._form != "BF16":
            return columns
        return columns // PANEL * PANEL + columns % LANES // 4 * 8 + columns % PANEL // LANES * 4 + columns % 4

    def matrices(self, data: Bytes, biases: Floats) -> Matrices:
        panels, scales = self.split(data)
        return Matrices(panels.view(np.uint32) if self._form == "BF16" else panels, scales, biases)


class Packer:
    def __init__(self, tensors: dict[str, Tensor], layers: list[str], report: Report, quantizes: bool = False) -> None:
        """`layers` are the prefixes of their tensors' names."""
        if not tensors:
            raise Unsupported("the weights are not in safetensors files")
        self.layers = layers
        self.used: set[str] = set()  # the names that `tensor` was asked for
        self._tensors = tensors
        self._report = report
        self._packed = 0
        matrices = [tensor for tensor in tensors.values() if len(tensor.shape) == 2]
        self._total = sum(tensor.shape[0] * tensor.shape[1] for tensor in matrices)
        self._form = "int8" if quantizes else exact_form(tensors)
        self._cache = WeightCache((tensor.path for tensor in tensors.values()), self._form, _VERSION)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        # Kernels check no bounds, so nothing of the wrong shape may reach them.
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or tensor.dtype not in STORAGE_TYPES:
            raise Unsupported(f"the checkpoint has no floating-point {name} of shape {list(shape)}")
        self.used.add(name)
        return tensor

    def are_equal(self, modules: list[str], *shape: int) -> bool:
        """Of two modules' weights. The answer is cached, so that a warm start reads neither."""
        pair = [self.tensor(f"{module}.weight", *shape) for module in modules]

        def fill(data: Bytes) -> None:
            parts = (map(each.widen, np.array_split(each.stored(), -(-shape[0] // _ROWS_AT_ONCE))) for each in pair)
            data[0] = all(map(np.array_equal, *parts))

        return bool(self._cache.get(("are equal", modules), 1, fill)[0])

    def matrices(self, layout: Layout, depth: int, prefixes: list[str] | None = None) -> Matrices:
        """One for each layer, or for each of `prefixes`. The depth is padded with zero weights."""
        prefixes = prefixes or self.layers
        sources = [
            [self.tensor(f"{prefix}{module}.weight", len(columns), depth) for module, columns in layout.items()]
            for prefix in prefixes
        ]
        geometry = Geometry(self._form, len(prefixes), max(int(each[-1]) for each in layout.values()) + 1, depth)

        def fill(data: Bytes) -> None:
            for tensors, panels, scales in zip(sources, *geometry.split(data), strict=True):
                for tensor, columns in zip(tensors, layout.values(), strict=True):
                    self._pack(tensor, geometry.places(columns), panels, scales)

        places = {module: xxhash.xxh3_64_digest(columns.data) for module, columns in layout.items()}
        data = self._cache.get((prefixes, places), geometry.size, fill)
        return geometry.matrices(data, self._biases(layout, prefixes, geometry.width))

    def norms(self, module: str, size: int) -> Floats:
        return np.stack([self.tensor(f"{prefix}{module}.weight", size).floats() for prefix in self.layers])

    def _biases(self, layout: Layout, prefixes: list[str], width: int) -> Floats:
        """One that was not saved is zero, as transformers initialises it."""
        saved = [
            (row, columns, name)
            for row, prefix in enumerate(prefixes)
            for module, columns in layout.items()
            if self.has(name := f"{prefix}{module}.bias")
        ]
        packed = allocate(len(prefixes), width if saved else 0)
        for row, columns, name in saved:
            packed[row, columns] = self.tensor(name, len(columns)).floats()
        return packed

    def _pack(self, tensor: Tensor, columns: Integers, panels: NDArray[Any], scales: Floats) -> None:
        stored = tensor.stored()
        for start in range(0, len(columns), _ROWS_AT_ONCE):
            rows, places = tensor.checked(stored[start : start + _ROWS_AT_ONCE]), columns[start : start + _ROWS_AT_ONCE]
            if self._form == "int8":
                rows, scales[places] = _quantize(tensor.widen(rows))
            elif self._form != tensor.dtype:
                rows = tensor.widen(rows)
            pack(rows, places, panels)
        self._packed += stored.size
        self._report(f"Packing weights: {100 * self._packed // self._total}%")


def _quantize(rows: Floats) -> tuple[NDArray[np.int32], Floats]:
    """Four weights to an integer, and each row's scale."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % MIXED)))
    levels, scales = np.empty(padded.shape, np.uint8), np.empty(len(rows), np.float32)
    quantize_weights(padded, levels, scales)
    return levels.view(np.int32), scales
