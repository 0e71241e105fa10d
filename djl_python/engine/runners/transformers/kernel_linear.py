"""Put our matrix product in the place of a torch model's linear layers.

Weights go back to the precision they were saved in, so a step reads half as much memory, and adapters can add to them.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from djl_python.engine.kernels import layers
from djl_python.engine.kernels.compiler import specialize
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT, LANES, PANEL
from djl_python.engine.kernels.low_rank import NO_ADAPTERS
from djl_python.engine.kernels.memory import allocate
from djl_python.engine.kernels.projection import Product
from djl_python.engine.kernels.thread_pool import ANY_THREAD, ThreadPool
from djl_python.engine.runners.step_layout import AdapterSites, SiteModule
from djl_python.engine.runners.transformers.linear_survey import survey_linears, weight_of
from djl_python.engine.weights.cache import Bytes
from djl_python.engine.weights.formats.plain import PlainGeometry
from djl_python.engine.weights.lora import LinearShape, Lora

_FORMS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_FLOATS_IN_A_PAGE = 1024


class KernelLinears:
    """All those of one model."""

    def __init__(self, thread_pool: ThreadPool, model: Any, run_model: Callable[[], object]) -> None:
        """`run_model` runs the model twice: on one prompt, and on its next token."""
        self.thread_pool = thread_pool
        self.adapters = NO_ADAPTERS  # of the pass in progress
        sites: list[list[SiteModule]] = []
        seen = survey_linears(model, run_model) if HAS_VECTOR_UNIT else {}
        # One allocation, since huge pages would not cover small ones. What narrower weights leave of it costs nothing.
        sizes = (PlainGeometry("F32", 1, *weight_of(model.get_submodule(name)).shape).size for name in seen)
        self._room = allocate(sum(sizes), dtype=np.uint8)
        for name, is_adaptable in seen.items():
            linear = KernelLinear(model.get_submodule(name), self, len(sites) if is_adaptable else None)
            model.set_submodule(name, linear)
            sites += [[SiteModule(name, LinearShape(linear.out_features, linear.in_features))]] * is_adaptable
        self._sites = AdapterSites(sites, thread_pool.size)
        self.shapes = self._sites.shapes

    def adapt(self, runs: Iterable[tuple[Lora | None, int]]) -> None:
        self.adapters = self._sites.lay_out(runs)

    def take_room(self, size: int) -> Bytes:
        taken, self._room = self._room[:size], self._room[size:]
        return taken


class KernelLinear(torch.nn.Module):
    def __init__(self, original: Any, owner: KernelLinears, site: int | None) -> None:
        super().__init__()
        self._owner, self._site, self._is_transposed = owner, site, isinstance(original, Conv1D)
        weight, self.bias = weight_of(original).detach().contiguous(), original.bias
        self.out_features, self.in_features = weight.shape
        form = next((form for form in ("BF16", "F16") if weight.to(_FORMS[form]).float().equal(weight)), "F32")
        geometry = PlainGeometry(form, 1, self.out_features, self.in_features)
        data, biases = (
            owner.take_room(geometry.size),
            np.zeros((1, geometry.width * (self.bias is not None)), np.float32),
        )
        self._dtype, self._width = _FORMS[form], geometry.width
        self._panels, self._places = geometry.split(data)[0][0], geometry.places(np.arange(self.out_features))
        stored = weight.to(self._dtype)
        geometry.write(
            data, 0, np.arange(self.out_features), (stored if form == "F32" else stored.view(torch.uint16)).numpy()
        )
        if self.bias is not None:
            biases[0, : self.out_features] = self.bias.detach().numpy()
        self._product = Product.by(geometry.packed(data)._replace(biases=biases))
        self._kernel = specialize(layers.linear, ANY_THREAD, biases, self._product, NO_ADAPTERS, 0, biases)

    @functools.cached_property
    def weight(self) -> torch.Tensor:
        """A second copy, for the few models that read it themselves."""
        rows = self._panels[self._places // PANEL, :, :, self._places % PANEL].reshape(self.out_features, -1)
        weight = torch.from_numpy(rows).view(self._dtype)[:, : self.in_features].float()
        return weight.T if self._is_transposed else weight

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """In numpy, whose calls cost a fraction of torch's once the weights have swept the caches."""
        given = inputs.numpy()
        rows = np.ascontiguousarray(given, np.float32).reshape(-1, self.in_features)
        # The kernel reads whole vectors. Rows that lie whole pages apart would compete for the same cache sets.
        is_aliased = len(rows) > 4 and not self.in_features % _FLOATS_IN_A_PAGE
        if padding := PANEL if is_aliased else -self.in_features % LANES:
            rows = np.hstack([rows, np.zeros((len(rows), padding), np.float32)])
        outputs = np.empty((len(rows), self._width), np.float32)
        adapters = NO_ADAPTERS if self._site is None else self._owner.adapters
        if len(adapters.tiles) and adapters.tiles[-1, 1] > len(rows):  # kernels check no bounds
            raise RuntimeError("An adapted layer was not given one row for each token")
        self._owner.thread_pool.run(self._kernel, rows, self._product, adapters, self._site or 0, outputs)
        product = np.ascontiguousarray(outputs[:, : self.out_features])
        return torch.from_numpy(product.reshape(*given.shape[:-1], self.out_features))
