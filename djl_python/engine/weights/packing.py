"""Lay a checkpoint's tensors out as the kernels read them: in the precision they were saved in, or as int8."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import STAGGER_BYTES, Floats, Integers, round_up
from djl_python.engine.kernels.projection import Matrices, pack
from djl_python.engine.kernels.quantization import MIXED, quantize_weights
from djl_python.engine.kernels.tiles import STRIPES, UNROLL
from djl_python.engine.weights.cache import Bytes, WeightCache
from djl_python.engine.weights.checkpoint import STORAGE_TYPES, Tensor
from djl_python.engine.weights.linear import Linear
from djl_python.progress import Report
from protocol.system.resources import cpu_budget

_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_ROWS_AT_ONCE = 256  # so that no tensor is ever mapped or widened whole
_ALIGNMENT = 128


class Geometry:
    """Where the panels and scales of some matrices of one shape lie in a run of bytes."""

    def __init__(self, form: str, count: int, columns: int, depth: int) -> None:
        is_int8 = form == "int8"
        self._form, self.width = form, round_up(columns, PANEL)
        steps = round_up(depth, MIXED) // 4 if is_int8 else round_up(depth, UNROLL)
        self._dtype = np.dtype(np.int32 if is_int8 else STORAGE_TYPES[form])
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

    def matrices(self, data: Bytes, biases: Floats) -> Matrices:
        panels, scales = self.split(data)
        return Matrices(panels.view(np.uint32) if self._form == "BF16" else panels, scales, biases)


class _Source(NamedTuple):
    """One module of one matrix of a stack."""

    matrix: int
    name: str
    weight: Tensor
    columns: Integers  # of the panels, for each of the module's outputs


class _Plan(NamedTuple):
    linear: Linear
    form: str
    geometry: Geometry
    sources: list[_Source]


class Packer:
    def __init__(self, tensors: dict[str, Tensor], report: Report, quantizes: bool = False) -> None:
        if not tensors:
            raise Unsupported("the weights are not in safetensors files")
        self.used: set[str] = set()  # the names that `tensor` was asked for
        self._tensors = tensors
        self._report = report
        self._quantizes = quantizes
        self._cache = WeightCache({each.path for each in tensors.values()}, "int8" if quantizes else "exact", _VERSION)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        # Kernels check no bounds, so nothing of the wrong shape may reach them.
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or tensor.dtype not in STORAGE_TYPES:
            raise Unsupported(f"the checkpoint has no floating-point {name} of shape {list(shape)}")
        self.used.add(name)
        return tensor

    def bias(self, name: str, size: int) -> Floats:
        """One that was not saved is zero, as transformers initialises it."""
        return self.tensor(name, size).floats() if self.has(name) else np.zeros(size, np.float32)

    def are_equal(self, modules: list[str], *shape: int) -> bool:
        """Of two modules' weights. The answer is cached, so that a warm start reads neither."""
        pair = [self.tensor(f"{module}.weight", *shape) for module in modules]

        def fill(data: Bytes) -> None:
            parts = ((rows for _, rows in _read_rows(each, False)) for each in pair)
            data[0] = all(map(np.array_equal, *map(map, (each.widen for each in pair), parts)))

        return bool(self._cache.get(("are equal", modules), 1, fill)[0])

    def pack(self, linears: Iterable[Linear]) -> dict[Linear, Matrices]:
        """All of a model's at once, into one file. Depths are padded with zero weights. Raises NotFinite."""
        plans = [self._plan(linear) for linear in dict.fromkeys(linears)]
        *starts, size = accumulate((round_up(plan.geometry.size, _ALIGNMENT) for plan in plans), initial=0)

        def parts(data: Bytes) -> Iterator[tuple[_Plan, Bytes]]:
            return ((plan, data[start:][: plan.geometry.size]) for plan, start in zip(plans, starts, strict=True))

        def fill(data: Bytes) -> None:
            jobs = [(plan, source, part) for plan, part in parts(data) for source in plan.sources]
            total, done, shown = sum(math.prod(source.weight.shape) for _, source, _ in jobs), 0, -1
            with ThreadPoolExecutor(cpu_budget()) as threads:
                for weights in threads.map(_pack, *zip(*jobs, strict=True)):
                    if shown != (shown := 100 * (done := done + weights) // total):
                        self._report(f"Packing weights: {shown}%")

        data = self._cache.get([_identify(plan) for plan in plans], size, fill)
        return {plan.linear: plan.geometry.matrices(part, self._biases(plan)) for plan, part in parts(data)}

    def _plan(self, linear: Linear) -> _Plan:
        shapes = [(module.outputs, linear.inputs)[:: -1 if linear.is_transposed else 1] for module in linear.modules]
        for module, shape in zip(linear.modules, shapes, strict=True):  # before an absurd size takes any memory
            self.tensor(f"{module.name.format(0)}.weight", *shape)
        columns, sources = _panel_columns(linear), []
        width = int(columns.max()) + 1
        for module, shape in zip(linear.modules, shapes, strict=True):
            own, columns = np.split(columns, [module.outputs])
            own = own if module.order is None else own[np.argsort(module.order)]
            for index, name in enumerate(map(module.name.format, range(linear.count))):
                sources.append(_Source(index, name, self.tensor(f"{name}.weight", *shape), own))
        dtypes = {source.weight.dtype for source in sources}
        exact = dtypes.pop() if len(dtypes) == 1 else "F32"  # which holds any mixture
        form = "int8" if self._quantizes and not linear.is_exact else exact
        return _Plan(linear, form, Geometry(form, linear.count, width, linear.inputs), sources)

    def _biases(self, plan: _Plan) -> Floats:
        linear = plan.linear
        biased = {each.name.format(index) for each in linear.modules if each.has_bias for index in range(linear.count)}
        packed = np.zeros((linear.count, plan.geometry.width if biased else 0), np.float32)
        for index, name, _, columns in plan.sources:
            if name in biased:
                packed[index, columns] = self.bias(f"{name}.bias", len(columns))
        return packed


def _panel_columns(linear: Linear) -> Integers:
    """For each output. A gated panel holds `LANES` gate columns, then the matching up columns."""
    if not linear.is_gated:
        return np.arange(linear.outputs)
    panels, lanes = np.divmod(np.arange(linear.outputs // 2), LANES)
    return np.concatenate([panels * PANEL + lanes, panels * PANEL + lanes + LANES])


def _identify(plan: _Plan) -> object:
    columns = [xxhash.xxh3_64_digest(source.columns.data) for source in plan.sources if not source.matrix]
    linear = plan.linear
    return (
        [module.name for module in linear.modules],
        linear.inputs,
        linear.count,
        linear.is_transposed,
        plan.form,
        columns,
    )


def _read_rows(tensor: Tensor, is_transposed: bool) -> Iterator[tuple[slice, NDArray[Any]]]:
    for start in range(0, tensor.shape[is_transposed], _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        yield some, np.array(tensor.stored().T[some] if is_transposed else tensor.stored()[some], order="C")


def _pack(plan: _Plan, source: _Source, data: Bytes) -> int:
    """Returns the count of weights."""
    panels, scales = (stack[source.matrix] for stack in plan.geometry.split(data))
    tensor, places = source.weight, plan.geometry.places(source.columns)
    for some, rows in _read_rows(tensor, plan.linear.is_transposed):
        tensor.checked(rows)
        if plan.form == "int8":
            rows, scales[places[some]] = _quantize(tensor.widen(rows))
        elif plan.form != tensor.dtype:
            rows = tensor.widen(rows)
        pack(rows, places[some], panels)
    return math.prod(tensor.shape)


def _quantize(rows: Floats) -> tuple[NDArray[np.int32], Floats]:
    """Four weights to an integer, and each row's scale."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % MIXED)))
    levels, scales = np.empty(padded.shape, np.uint8), np.empty(len(rows), np.float32)
    quantize_weights(padded, levels, scales)
    return levels.view(np.int32), scales
