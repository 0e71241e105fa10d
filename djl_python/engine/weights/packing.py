"""Lay a checkpoint's tensors out as the kernels read them. Unless a recipe rounds them, their values stay exact."""

import hashlib
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.grouped.matrices import side_by_side
from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, round_up
from djl_python.engine.weights.cache import Bytes, WeightCache
from djl_python.engine.weights.formats.int4 import round_to
from djl_python.engine.weights.linear import Linear, Module
from djl_python.engine.weights.plans import Plan, Recipe, Source, panel_columns, plan, product_columns
from djl_python.engine.weights.tensors import Tensor, Weight
from djl_python.progress import Report
from protocol.system.resources import cpu_budget

logger = logging.getLogger(__name__)

_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()
_WEIGHTS_AT_ONCE = 2**19  # so that no tensor is ever mapped or widened whole
_ALIGNMENT = 128


class Packer:
    def __init__(self, tensors: Mapping[str, Weight], report: Report, variant: str = "exact") -> None:
        """Each `variant` of a checkpoint has its own place in the cache."""
        if not tensors:
            raise Unsupported("the weights are not in safetensors files")
        self.packed_bytes = 0
        self._used: set[str] = set()
        self._tensors = tensors
        self._report = report
        self._cache = WeightCache({each.path for each in tensors.values()}, variant, _VERSION)

    @property
    def unused(self) -> list[str]:
        """The checkpoint's names for the tensors that nobody has asked for."""
        return sorted({self._tensors[name].name for name in self._tensors.keys() - self._used})

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Weight:
        # Kernels check no bounds, so nothing of the wrong shape may reach them.
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or not tensor.is_numeric:
            found = f" ({tensor.name} is {list(tensor.shape)})" if tensor and tensor.shape != shape else ""
            raise Unsupported(f"the checkpoint has no floating-point {name} of shape {list(shape)}{found}")
        self._used.add(name)
        return tensor

    def matrix(self, name: str, columns: int) -> Weight:
        """One with any number of rows."""
        if name not in self._tensors:
            raise Unsupported(f"the checkpoint has no {name}")
        return self.tensor(name, *self._tensors[name].shape[:1], columns)

    def bias(self, name: str, size: int) -> Floats:
        """One that was not saved is zero, as transformers initialises it."""
        return self.tensor(name, size).floats() if self.has(name) else np.zeros(size, np.float32)

    def are_equal(self, modules: list[str], *shape: int) -> bool:
        """Of two modules' weights. The answer is cached, so that a warm start reads neither."""
        first, second = (self.tensor(f"{module}.weight", *shape) for module in modules)

        def fill(data: Bytes) -> None:
            parts = [(some.start, some.stop - some.start) for some in _cut(*shape)]
            data[0] = all(np.array_equal(first.rows(*part).floats(), second.rows(*part).floats()) for part in parts)

        return bool(self._cache.get(("are equal", modules), 1, fill)[0])

    def were_float16(self, linears: Iterable[Linear]) -> bool:
        """Whether these are float32 and lose nothing at 16 bits, as Whisper's. The answer is cached too."""
        names = [f"{module.name}.weight" for each in linears if not each.is_exact for module in each.modules]
        tensors = [each for each in map(self._tensors.get, names) if isinstance(each, Tensor) and each.dtype == "F32"]
        if (
            not names
            or len(tensors) < len(names)
            or not all(len(each.shape) == 2 and all(each.shape) for each in tensors)
        ):
            return False

        def fits(part: Floats) -> bool:
            return bool(
                np.abs(part).max() <= np.finfo(np.float16).max and np.array_equal(part.astype(np.float16), part)
            )

        def fill(data: Bytes) -> None:
            data[0] = all(fits(each.read(some)) for each in tensors for some in _cut(*each.shape))

        return fits(tensors[0].read(slice(1))) and bool(self._cache.get(("were float16", names), 1, fill)[0])

    def pack(self, linears: Iterable[Linear], recipe: Recipe = lambda *_: None) -> dict[Linear, list[Packed]]:
        """All of a model's at once, into one file. A product has a part for each of its forms. Raises NotFinite."""
        plans = [each for linear in dict.fromkeys(linears) for each in plan(linear, self._weight, recipe)]
        *starts, size = accumulate((round_up(each.geometry.size, _ALIGNMENT) for each in plans), initial=0)

        if widened := [each for each in plans if each.widens_quantized]:
            logger.warning(
                "Some products, such as %s, mix types or orders that cannot share panels. They take %d MB as float32",
                widened[0].linear.modules[0].name,
                sum(each.geometry.size for each in widened) // 10**6,
            )

        def places(data: Bytes) -> Iterator[tuple[Plan, Bytes]]:
            return ((each, data[start:][: each.geometry.size]) for each, start in zip(plans, starts, strict=True))

        def fill(data: Bytes) -> None:
            jobs = [(each, source, place) for each, place in places(data) for source in each.sources]
            total, done, shown = sum(math.prod(source.tensor.shape) for _, source, _ in jobs), 0, -1
            with ThreadPoolExecutor(cpu_budget()) as threads:
                for weights in threads.map(_pack, *zip(*jobs, strict=True)):
                    if shown != (shown := 100 * (done := done + weights) // total):
                        self._report(f"Packing weights: {shown}%")

        data = self._cache.get([each.identity for each in plans], size, fill)
        self.packed_bytes += size
        by_linear = groupby(places(data), lambda pair: pair[0].linear)
        return {linear: self._finish(linear, list(own)) for linear, own in by_linear}

    def _weight(self, linear: Linear, module: Module, matrix: int) -> Weight:
        name = f"{module.name.format(matrix)}.weight"
        is_transposed = linear.is_transposed and isinstance(self._tensors.get(name), Tensor | None)
        return self.tensor(name, *(module.outputs, linear.inputs)[:: -1 if is_transposed else 1])

    def _finish(self, linear: Linear, places: list[tuple[Plan, Bytes]]) -> list[Packed]:
        parts = [each.geometry.packed(place)._replace(column=each.first) for each, place in places]
        parts = [side_by_side(*parts)] if linear.is_gated and len(parts) > 1 else parts
        if not any(module.has_bias for module in linear.modules):
            return parts
        biases = np.zeros((linear.count, parts[-1].column + PANEL * max(part.panels for part in parts)), np.float32)
        for module, columns in product_columns(linear):
            for matrix in range(linear.count * module.has_bias):
                name = f"{module.name.format(matrix)}.bias"
                biases[matrix, panel_columns(linear, columns)] = self.bias(name, module.outputs)
        return [part._replace(biases=biases[:, part.column :].copy()) for part in parts]


def _cut(rows: int, depth: int) -> list[slice]:
    most = round_up(max(1, _WEIGHTS_AT_ONCE // depth), PANEL)
    return [slice(start, min(start + most, rows)) for start in range(0, rows, most)]


def _pack(part: Plan, source: Source, data: Bytes) -> int:
    """Returns the count of weights."""
    tensor, form = source.tensor, part.form
    for some in _cut(len(source.columns), part.linear.inputs):
        rows = tensor.read(some, source.is_transposed)
        if form != tensor.form:
            rows = tensor.widen(rows)
        if isinstance(rows, np.ndarray) and source.input_order is not None:
            rows = np.take(rows, np.argsort(source.input_order), 1)
        if isinstance(rows, np.ndarray) and isinstance(form, Scheme):
            rows = round_to(form, rows)
        part.geometry.write(data, source.matrix, source.columns[some], rows)
    return math.prod(tensor.shape)
