"""Keep one rank's part of a model, by the tensor-parallel plan that transformers has for it.

A column-wise layer keeps some of its outputs, and the row-wise one after it the matching inputs, so their results
only need summing. The parts are plain tensors, which kernels, graphs and adapters can use as they are.
"""

import functools
import re
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed

from djl_python.engine.errors import Unsupported

_COLUMNS, _ROWS = "colwise", "rowwise"
# These stand alone: whole inputs go in, and whole outputs come out.
_GATHERED_COLUMNS, _SPLIT_ROWS = "colwise_gather_output", "rowwise_split_input"
# What has one of these styles is right when it is left whole. Experts are split by their own shapes.
_WHOLE = re.compile(r"replicated.*|embedding_.*|packed_.*|moe_.*|mla_kv_a_proj")


class Cut(NamedTuple):
    """What a rank keeps of a linear layer."""

    outputs: slice = slice(None)
    inputs: slice = slice(None)


def read_plan(model: Any, ranks: int) -> dict[str, str]:
    """The style of each layer that is split. Raises Unsupported if the model cannot have this many ranks."""
    config, rules = model.config.get_text_config(), model.tp_plan or {}
    styles = {name: rule for name, _ in model.named_modules() if (rule := rules.get(re.sub(r"\.\d+\b", ".*", name)))}
    if not any(style.startswith(_ROWS) for style in styles.values()):
        raise Unsupported("transformers has no plan to split it")
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        raise Unsupported("its attention sinks would have to be split too")
    splits_heads = any(style == _COLUMNS and re.search("attn|attention", name) for name, style in styles.items())
    for key in ("num_attention_heads", "num_key_value_heads") if splits_heads else ():
        if (heads := getattr(config, key, None) or 0) % ranks:
            raise Unsupported(f"its {key}, {heads}, is no multiple of {ranks}")
    plan = {}
    for name, style in styles.items():
        layer = model.get_submodule(name)
        if style in (_COLUMNS, _ROWS, _GATHERED_COLUMNS, _SPLIT_ROWS) and isinstance(layer, torch.nn.Linear):
            if style != _GATHERED_COLUMNS or not layer.out_features % ranks:  # a gather takes equal parts
                plan[name] = style
        elif not _WHOLE.fullmatch(style) and not is_experts(layer):
            raise Unsupported(f"its plan has the style {style} for {name}")
    return plan


def shard(model: Any, rank: int, ranks: int, group: Any) -> dict[str, Cut]:
    """`rank` is its place among the `ranks` of `group`."""

    def part(size: int) -> slice:
        return slice(size * rank // ranks, size * (rank + 1) // ranks)

    cuts = {}
    for name, style in read_plan(model, ranks).items():
        linear, has_outputs = model.get_submodule(name), style.startswith(_COLUMNS)
        cut = cuts[name] = (
            Cut(outputs=part(linear.out_features)) if has_outputs else Cut(inputs=part(linear.in_features))
        )
        linear.weight = _own(linear.weight[cut])
        if linear.bias is not None:  # a sum must count it once
            linear.bias = _own(linear.bias[cut.outputs]) if has_outputs or rank == 0 else None
        if style == _SPLIT_ROWS:
            linear.register_forward_pre_hook(functools.partial(_take_inputs, cut.inputs))
        if style != _COLUMNS:
            linear.register_forward_hook(functools.partial(_gather if has_outputs else _sum, group))
    for experts in filter(is_experts, model.modules()):
        kept = part(experts.down_proj.shape[2])
        experts.gate_up_proj = _own(experts.gate_up_proj.unflatten(1, (2, -1))[:, :, kept].flatten(1, 2))
        experts.down_proj = _own(experts.down_proj[:, :, kept])
        experts.register_forward_hook(functools.partial(_sum, group))
    return cuts


def is_experts(module: Any) -> bool:
    """In the usual form: `[experts, gates and then ups, hidden]` and `[experts, hidden, gated]`."""
    has_usual_order = getattr(module, "is_concatenated", False) and not module.is_transposed
    return has_usual_order and dict(module.named_parameters()).keys() == {"gate_up_proj", "down_proj"}


def _own(view: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(view.clone(memory_format=torch.contiguous_format), requires_grad=False)


def _take_inputs(kept: slice, _: object, arguments: tuple[torch.Tensor]) -> torch.Tensor:
    return arguments[0][..., kept]


def _sum(group: Any, _: object, __: object, outputs: torch.Tensor) -> None:
    distributed.all_reduce(outputs, group=group)


def _gather(group: Any, _: object, __: object, outputs: torch.Tensor) -> torch.Tensor:
    parts = outputs.new_empty(distributed.get_world_size(group), *outputs.shape)
    distributed.all_gather(list(parts), outputs, group)
    return torch.cat(list(parts), -1)
