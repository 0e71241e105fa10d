"""Watch a model run, to learn which of its layers are plain matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D


def weight_of(linear: Any) -> torch.Tensor:
    """`[outputs, inputs]`"""
    weight: torch.Tensor = linear.weight
    return weight.T if isinstance(linear, Conv1D) else weight


def survey_linears(model: Any, run_model: Callable[[], object]) -> dict[str, bool]:
    """The layers that were seen to be plain products, and for each whether it got every token, once and in order."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    impostors: set[str] = set()

    def note(name: str, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if keywords or len(arguments) != 1 or not _is_plain_product(module, arguments[0], output):
            impostors.add(name)
        else:
            shapes.setdefault(name, []).append(tuple(arguments[0].shape[:-1]))

    tokens: list[int] = []
    hooks = [
        model.register_forward_pre_hook(
            lambda _, __, given: tokens.append(given["input_ids"].numel()), with_kwargs=True
        )
    ]
    hooks += [
        module.register_forward_hook(functools.partial(note, name), with_kwargs=True)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    ]
    run_model()
    for hook in hooks:
        hook.remove()
    every_token = [(1, count) for count in tokens], [(count,) for count in tokens]
    head = model.get_output_embeddings()
    return {
        name: seen in every_token and model.get_submodule(name) is not head
        for name, seen in shapes.items()
        if name not in impostors
    }


def _is_plain_product(module: Any, inputs: Any, output: Any) -> bool:
    if type(module.weight) is not torch.nn.Parameter or not module.weight.is_floating_point():
        return False
    if type(module) in (torch.nn.Linear, Conv1D):
        return True
    # A subclass may be a router, or work on groups of columns.
    if not isinstance(output, torch.Tensor) or inputs.shape[-1] != weight_of(module).shape[1]:
        return False
    product = torch.nn.functional.linear(inputs, weight_of(module), module.bias)
    return product.shape == output.shape and torch.allclose(product, output, atol=1e-5)
