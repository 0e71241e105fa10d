"""Undo what llama.cpp's converter does to tensors. Each function changes a dictionary that still has GGUF's names.

Matrices only change the order of their rows or inputs, so their values stay exact and adapters fit them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.models.gguf.configs import delta_net_sizes, head_size, is_granite_hybrid
from djl_python.engine.models.gguf.metadata import Metadata
from djl_python.engine.models.parts import ungroup
from djl_python.engine.weights.tensors import Weight, arranged, computed

Tensors = dict[str, Any]  # `Stored` until they are restored
Restorer = Callable[[Tensors, Metadata], None]


def _each(tensors: Tensors, *endings: str) -> Iterator[tuple[str, Any]]:
    return iter([(name, tensor) for name, tensor in tensors.items() if name.endswith(endings)])


def _reorder(tensors: Tensors, keys: Metadata, outputs: Integers, *modules: str) -> None:
    """`outputs` has the original's row for each of the file's."""
    endings = (f".{module}{ending}" for module in modules for ending in (".weight", ".bias", ""))
    for name, tensor in _each(tensors, *endings):
        if tensor.shape[0] != len(outputs):
            raise keys.error(f"the tensor {name} has {tensor.shape[0]} rows, but its keys call for {len(outputs)}")
        is_matrix = len(tensor.shape) == 2 and "conv1d" not in name
        take = partial(np.take, indices=np.argsort(outputs), axis=0)
        tensors[name] = arranged(tensor, outputs=outputs) if is_matrix else computed(tensor, take)


def rotary_halves(tensors: Tensors, keys: Metadata) -> None:
    """The file has the two entries that rotate together side by side."""
    size, heads = head_size(keys), keys.size("attention.head_count")
    if size % 2:
        raise keys.refusal("attention.key_length")
    for module, count in (("attn_q", heads), ("attn_k", keys.size("attention.head_count_kv", heads))):
        outputs = np.arange(keys.width(count, size)).reshape(count, 2, -1).swapaxes(1, 2).ravel()
        _reorder(tensors, keys, outputs, module)


def qkv_by_head(tensors: Tensors, keys: Metadata) -> None:
    _reorder(tensors, keys, ungroup(keys.size("attention.head_count"), *[head_size(keys)] * 3), "attn_qkv")


def untransposed(tensors: Tensors, _: Metadata) -> None:
    """The original has `[inputs, outputs]`, which only a plain tensor is taken for."""
    for name, tensor in _each(tensors, "qkv.weight", "attn_output.weight", "up.weight", "down.weight"):
        tensors[name] = arranged(tensor)


def norms_less_one(tensors: Tensors, _: Metadata) -> None:
    for name, tensor in _each(tensors, "_norm.weight"):
        if "ssm_norm" not in name:
            tensors[name] = computed(tensor, lambda weights: weights - 1)


def small_shapes(tensors: Tensors, _: Metadata) -> None:
    """Axes of size 1 were dropped or added, and the decay of a recurrent layer was computed."""

    def reshape(
        shape: Callable[[Weight], tuple[int, ...]], *endings: str, change: Callable[[Floats], Floats] = np.copy
    ) -> None:
        for name, tensor in _each(tensors, *endings):
            tensors[name] = computed(tensor, change, shape(tensor))

    def flat(tensor: Weight) -> tuple[int, ...]:
        return (math.prod(tensor.shape),)

    reshape(lambda tensor: (tensor.shape[0], 1, math.prod(tensor.shape[1:])), "conv1d.weight", "conv.conv.weight")
    reshape(lambda tensor: (1, *flat(tensor)), "ffn_gate_inp_shexp.weight")
    reshape(flat, ".ssm_d", ".ssm_norm.weight")
    reshape(flat, ".ssm_a", change=lambda decays: np.log(-decays))


def shared_mlp(tensors: Tensors, keys: Metadata) -> None:
    """Granite's hybrids have gate and up in one matrix."""
    for name, gate in _each(tensors, "ffn_gate.weight", "ffn_gate_shexp.weight"):
        if is_granite_hybrid(keys) and (up := name.replace("_gate", "_up")) in tensors:
            tensors[up] = arranged(gate, tensors[up])
            del tensors[name]


def delta_net_inputs(tensors: Tensors, keys: Metadata) -> None:
    key_heads, heads, key_size, size = delta_net_sizes(keys)
    group, before_values = heads // key_heads, 2 * key_heads * key_size
    for both, first, second, rows in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate", before_values + heads * size),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads),
    ):
        for name, tensor in _each(tensors, f".{both}.weight"):
            if tensors.pop(name).shape[0] > rows:
                tensors[name.replace(both, first)] = tensor.rows(0, rows)
                tensors[name.replace(both, second)] = tensor.rows(rows, tensor.shape[0] - rows)

    if keys.architecture == "qwen3next":
        order = ungroup(key_heads, key_size, key_size, group * size, group * size)
        for name, gate in _each(tensors, ".attn_gate.weight"):
            if (qkv := name.replace("attn_gate", "attn_qkv")) in tensors:
                tensors[name.replace("attn_gate", "ssm_in")] = arranged(tensors.pop(qkv), gate, outputs=order)
                del tensors[name]
        return
    # The file's value head j goes with key head j mod `key_heads`.
    by_head = np.arange(heads).reshape(key_heads, group).T.ravel()
    values = (by_head[:, None] * size + np.arange(size)).ravel()
    _reorder(tensors, keys, by_head, "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt")
    _reorder(tensors, keys, values, "attn_gate")
    _reorder(tensors, keys, np.append(np.arange(before_values), before_values + values), "attn_qkv", "ssm_conv1d")
    for name, tensor in _each(tensors, ".ssm_out.weight"):
        tensors[name] = arranged(tensor, inputs=values)


def latent_heads(tensors: Tensors, keys: Metadata) -> None:
    """Each head's matrices, as `LatentAttention` names them."""
    for module, part in (("attn_k_b", "keys"), ("attn_v_b", "values")):
        for name, stack in _each(tensors, f".{module}.weight"):
            if len(stack.shape) != 3 or stack.shape[0] != keys.size("attention.head_count"):
                raise keys.error(f"the tensor {name} is not a matrix for each head")
            for head in range(tensors.pop(name).shape[0]):
                own = name.replace("blk", "layers").replace(module, f"self_attn.kv_b_proj.{head}.{part}")
                tensors[own] = arranged(replace(stack.rows(head, 1), shape=stack.shape[1:]))
