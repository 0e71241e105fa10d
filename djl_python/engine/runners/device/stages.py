"""Pipeline parallelism: each stage keeps a run of the model's layers.

Every rank still walks the whole model. It steps over the layers that it lacks, and at the end of each stage takes the
hidden states from the rank that computed them. So all ranks end with the same logits, and sample for themselves.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed

from djl_python.engine.errors import Unsupported
from djl_python.engine.runners.transformers.linear_survey import survey_linears, weight_of
from djl_python.engine.weights.lora import LinearShape
from protocol.errors import shorten


class Grid(NamedTuple):
    """Ranks are numbered stage after stage. Those of one stage split its layers' tensors into `parts`."""

    rank: int
    parts: int
    stages: int

    @property
    def stage(self) -> int:
        return self.rank // self.parts

    @property
    def part(self) -> int:
        return self.rank % self.parts

    def make_groups(self) -> tuple[Any, Any]:
        """The ranks of our stage, and those with our part in every stage. All ranks must call it."""
        if self.stages == 1 or self.parts == 1:
            return None, None  # the one that is used holds all ranks
        ranks = torch.arange(self.stages * self.parts).view(self.stages, self.parts)
        within, across = (distributed.new_subgroups_by_enumeration(each.tolist())[0] for each in (ranks, ranks.T))
        return within, across


@torch.inference_mode()
def survey_for_stages(model: Any, stages: int) -> dict[str, LinearShape]:
    """The whole model's layers that take adapters. Raises Unsupported if it cannot have this many stages."""
    layers, config = getattr(model.get_decoder(), "layers", ()), model.config.get_text_config()
    if not (layers and getattr(config, "base_model_pp_plan", None)):
        raise Unsupported("transformers has no plan for its stages")
    if getattr(config, "num_kv_shared_layers", 0):
        raise Unsupported("its layers share keys and values")
    if len(layers) < stages:
        raise Unsupported(f"it has only {len(layers)} layers")

    def check(_: object, arguments: tuple[Any, ...], output: Any) -> None:
        if not (arguments and isinstance(output, torch.Tensor) and output.shape == arguments[0].shape):
            raise Unsupported("its layers pass on more than hidden states")

    hooks = [layer.register_forward_hook(check) for layer in layers]
    try:
        found = survey_linears(model, lambda: model(input_ids=torch.tensor([[1, 2]]), use_cache=False))
    except RuntimeError as error:
        raise Unsupported(f"a trial on the CPU fails with {shorten(repr(error), 200)}") from None
    finally:
        for hook in hooks:
            hook.remove()
    return {name: LinearShape(*weight_of(model.get_submodule(name)).shape) for name in found if found[name]}


def keep_stage(model: Any, grid: Grid, across: Any) -> None:
    layers = model.get_decoder().layers
    bounds = [len(layers) * stage // grid.stages for stage in range(grid.stages + 1)]
    for stage, (first, end) in enumerate(itertools.pairwise(bounds)):
        for layer in layers[first:end] if stage != grid.stage else ():
            _empty(layer)
        layers[end - 1].register_forward_hook(functools.partial(_share, stage * grid.parts + grid.part, across))


def _empty(layer: Any) -> None:
    """It keeps its plain attributes, which the model's loop may read."""
    owned = *layer.named_children(), *layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)
    for name, _ in owned:
        delattr(layer, name)
    layer.forward = lambda hidden, *_, **__: hidden


def _share(source: int, group: Any, _: object, __: object, hidden: torch.Tensor) -> torch.Tensor:
    # The others get a new tensor, since the model may have a use for the one that they hold.
    shared = hidden.contiguous() if distributed.get_rank() == source else hidden.new_empty(hidden.shape)
    distributed.broadcast(shared, source, group)
    return shared
