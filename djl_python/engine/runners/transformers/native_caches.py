"""Join the caches of transformers' models into one for a batch, and take a sequence's own out again.

Keys and values are padded on the left, as `generate` pads prompts. Recurrent states have one size at any length.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

_PER_TOKEN = "keys", "values"  # [sequences, heads, tokens, head size]
_PER_SEQUENCE = "conv_states", "recurrent_states"  # [sequences, ...], alone or in a dict


def join(caches: list[Any], lengths: list[int]) -> Any:
    """A copy. Its counters are those of the longest."""
    return _rebuild(caches, lengths.index(max(lengths)), _pad_and_stack, torch.cat)


def select(joined: Any, row: int, length: int) -> Any:
    """A view, which keeps all of `joined` alive."""
    own = _rebuild([joined], 0, lambda one: one[0][row : row + 1, :, -length:], lambda one: one[0][row : row + 1])
    for layer in own.layers:
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.clamp_(max=length)
    return own


def _pad_and_stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    longest = max(tensor.shape[2] for tensor in tensors)
    stacked = tensors[0].new_zeros(len(tensors), tensors[0].shape[1], longest, tensors[0].shape[3])
    for row, tensor in zip(stacked, tensors, strict=True):
        row[:, longest - tensor.shape[2] :] = tensor[0]
    return stacked


Combine = Callable[[list[torch.Tensor]], torch.Tensor]


def _rebuild(caches: list[Any], model: int, per_token: Combine, per_sequence: Combine) -> Any:
    """A cache like `caches[model]`, whose tensors are made from those of all."""

    def merge(values: list[Any], combine: Combine) -> Any:
        if isinstance(values[model], dict):
            return {key: merge([value[key] for value in values], combine) for key in values[model]}
        return combine(values) if isinstance(values[model], torch.Tensor) and values[model].numel() else values[model]

    cache = copy.copy(caches[model])
    cache.layers = list(map(copy.copy, cache.layers))
    for index, layer in enumerate(cache.layers):
        for name, value in list(vars(layer).items()):
            if name in _PER_TOKEN or name in _PER_SEQUENCE:
                values = [getattr(each.layers[index], name) for each in caches]
                setattr(layer, name, merge(values, per_token if name in _PER_TOKEN else per_sequence))
            elif isinstance(value, torch.Tensor | dict | list):
                setattr(layer, name, value.clone() if isinstance(value, torch.Tensor) else value.copy())
    return cache
