"""A model's linear layers on a device, with hooks through which adapters add to them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from djl_python.engine.runners.device.sharding import Cut
from djl_python.engine.runners.step_layout import adapter_rows
from djl_python.engine.runners.transformers.linear_survey import survey_linears, weight_of
from djl_python.engine.weights.lora import LinearShape, Lora

_Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]  # by module: `[inputs, rank]` and `[rank, outputs]`


class DeviceLinears:
    def __init__(self, cuts: dict[str, Cut], model: Any, run_model: Callable[[], object]) -> None:
        self.shapes: dict[str, LinearShape] = {}  # of this stage, and before any cut, since an adapter is whole
        self._cuts, self._like = cuts, model.get_input_embeddings().weight
        self._uploaded: WeakKeyDictionary[Lora, _Factors] = WeakKeyDictionary()
        self._runs: list[tuple[slice, _Factors]] = []
        for name, is_adaptable in survey_linears(model, run_model).items():
            if is_adaptable:
                linear = model.get_submodule(name)
                self.shapes[name] = LinearShape(
                    *((linear.out_features, linear.in_features) if name in cuts else weight_of(linear).shape)
                )
                # First, so that a rank adds its part before the ranks' results are joined.
                linear.register_forward_hook(functools.partial(self._add, name), prepend=True)

    def adapt(self, runs: Iterable[tuple[Lora | None, int]]) -> None:
        self._runs = []
        for lora, rows in adapter_rows(runs):
            if lora not in self._uploaded:
                self._uploaded[lora] = {name: self._upload(lora, name) for name in lora.factors if name in self.shapes}
            self._runs.append((slice(rows.start, rows.stop), self._uploaded[lora]))

    def _upload(self, lora: Lora, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        (down, up), cut = lora.factors[name].unpack(self.shapes[name]), self._cuts.get(name, Cut())
        return torch.tensor(down[:, cut.inputs].T).to(self._like), torch.tensor(up[cut.outputs].T).to(self._like)

    def _add(self, name: str, _: object, arguments: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
        for rows, factors in self._runs:
            if name in factors:
                down, up = factors[name]
                outputs.view(-1, up.shape[1])[rows] += (
                    arguments[0].reshape(-1, len(down))[rows].to(down.dtype) @ down @ up
                )
