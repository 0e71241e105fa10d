"""Fewer launches for the models whose layers are written like Llama's. The modules and their weights stay."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from djl_python.engine.runners.device import triton_layers

_LIKE_LLAMA = "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"


def fuse(model: Any) -> Callable[[], None]:
    """Returns how to undo it."""
    config, forwards = model.config.get_text_config(), dict[Any, Callable[..., Any]]()
    for module in model.get_decoder().modules() if config.model_type in _LIKE_LLAMA else ():
        if type(module).__name__.endswith("RMSNorm"):
            forwards[module] = functools.partial(
                triton_layers.rms_norm, weight=module.weight, epsilon=module.variance_epsilon
            )
        elif hasattr(module, "q_proj"):
            forwards |= _share_product(module.q_proj, module.k_proj, module.v_proj)
            forwards[module] = _with_global(module, apply_rotary_pos_emb=triton_layers.rotate)
        elif hasattr(module, "gate_proj") and config.hidden_act == "silu":
            forwards |= _share_product(module.gate_proj, module.up_proj)
            forwards[module] = functools.partial(_gated_mlp, module)
    for module, forward in forwards.items():
        module.forward = forward

    def undo() -> None:
        for module in forwards:
            del module.forward

    return undo


def _gated_mlp(mlp: Any, inputs: torch.Tensor) -> Any:
    return mlp.down_proj(triton_layers.gated_silu(mlp.gate_proj(inputs), mlp.up_proj(inputs)))


def _with_global(module: Any, **replacements: object) -> Callable[..., Any]:
    """The module's own `forward`, seeing other functions. A patch of its file would reach other users of the model."""
    function = inspect.unwrap(type(module).forward)
    copy = types.FunctionType(function.__code__, function.__globals__ | replacements, argdefs=function.__defaults__)
    return types.MethodType(copy, module)


def _share_product(*linears: Any) -> dict[Any, Callable[..., Any]]:
    """For layers that are called in this order on one input. The first computes for all, and their hooks still run."""
    widths = [len(linear.weight) for linear in linears]
    weight = torch.cat([linear.weight for linear in linears])
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    for linear, own in zip(linears, weight.split(widths), strict=True):
        linear.weight.data = own
    waiting: list[torch.Tensor] = []

    def compute(inputs: torch.Tensor) -> torch.Tensor:
        waiting[:] = torch.nn.functional.linear(inputs, weight, bias).split(widths, -1)
        return waiting.pop(0)

    return {linear: compute if linear is linears[0] else lambda _: waiting.pop(0) for linear in linears}
