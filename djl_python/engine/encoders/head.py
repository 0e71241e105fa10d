"""From an input's token states to its one row: pooling, then dense layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.weights.checkpoint import Checkpoint, list_tensors, read_json
from protocol.errors import LoadError

# Each takes the states, and how many leading ones belong to a prompt that does not count.
_POOLINGS: dict[str, Callable[[Floats, int], Any]] = {
    "cls": lambda states, skip: states[0],
    "max": lambda states, skip: states[skip:].max(0),
    "mean": lambda states, skip: states[skip:].mean(0),
    "mean_sqrt_len_tokens": lambda states, skip: states[skip:].sum(0) / (len(states) - skip) ** 0.5,
    "weightedmean": lambda states, skip: np.average(states[skip:], 0, np.arange(skip, len(states)) + 1),
    "lasttoken": lambda states, skip: states[-1],
}
_OLD_POOLING_KEYS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
_ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {
    "Identity": lambda row: row,
    "Tanh": np.tanh,
    "ReLU": lambda row: np.maximum(row, 0),
    "GELU": lambda row: row * np.fromiter((0.5 + math.erf(each / 2**0.5) / 2 for each in row.tolist()), np.float32),
}


class Dense(NamedTuple):
    weight: Floats
    bias: Floats | float
    activation: str

    def __call__(self, row: Floats) -> Any:
        # Not BLAS, whose threads would spin beside ours.
        return _ACTIVATIONS[self.activation](np.einsum("oi,i->o", self.weight, row) + self.bias)


class LayerNorm(NamedTuple):
    weight: Floats
    bias: Floats
    epsilon: float

    def __call__(self, row: Floats) -> Any:
        return (row - row.mean()) / np.sqrt(row.var() + self.epsilon) * self.weight + self.bias


@dataclass(frozen=True)
class Head:
    poolings: Sequence[str] = ("cls",)  # their results stand side by side
    layers: Sequence[Dense | LayerNorm] = ()
    pools_prompt: bool = True
    width: int | None = None  # where a row is cut

    def __call__(self, states: Floats, unpooled: int) -> Floats:
        row: Floats = np.concatenate([_POOLINGS[name](states, unpooled) for name in self.poolings], dtype=np.float32)
        for layer in self.layers:
            row = layer(row)
        return row[: self.width]


def read_sentence_head(checkpoint: Checkpoint, pooling: str | None, usual: str = "cls") -> Head:
    """As sentence-transformers saved it. `pooling` is the operator's choice. With neither, it is `usual`."""
    stored: dict[str, Any] = {}
    layers = []
    modules = read_json(list, checkpoint.folder / "modules.json")
    for module in modules:
        kind, path = str(module.get("type")).rpartition(".")[2], module.get("path", "")
        if kind == "Pooling":
            stored = checkpoint.read_json(f"{path}/config.json")
            if not (stored or pooling):
                raise LoadError(f"{checkpoint.folder} has no {path}/config.json; restore it, or set option.pooling")
        elif kind == "Dense":
            layers.append(_read_dense(checkpoint.folder / path, checkpoint.read_json(f"{path}/config.json")))
        elif kind not in ("Transformer", "Normalize"):  # a request says whether to normalise
            raise LoadError(f"modules.json has a {kind} module, which is not supported")
    if modules and not (stored or pooling):
        raise LoadError(f"The modules.json of {checkpoint.folder} has no Pooling module; set option.pooling")
    old = [name for name, key in zip(_POOLINGS, _OLD_POOLING_KEYS, strict=True) if stored.get(f"pooling_mode_{key}")]
    chosen = pooling or stored.get("pooling_mode") or old or ("mean" if stored else usual)
    poolings = [chosen] if isinstance(chosen, str) else chosen
    if not _POOLINGS.keys() >= set(poolings):
        raise LoadError(f"The pooling {chosen} is not one of {', '.join(_POOLINGS)}")
    width = checkpoint.read_json("config_sentence_transformers.json").get("truncate_dim")
    return Head(poolings, layers, stored.get("include_prompt", True), width)


def _read_dense(folder: Path, config: dict[str, Any]) -> Dense:
    if not config:
        raise LoadError(f"{folder} has no config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    features = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    if activation not in _ACTIVATIONS or config.get("use_residual") or features != {"sentence_embedding"}:
        raise LoadError(
            f"{folder}: only a plain layer on the pooled vector with one of {', '.join(_ACTIVATIONS)} is supported"
        )
    if (folder / "pytorch_model.bin").is_file() and not (folder / "model.safetensors").is_file():
        import torch

        stored = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        tensors = {name: tensor.float().numpy() for name, tensor in stored.items()}
    else:
        tensors = {name: tensor.floats() for name, tensor in list_tensors(folder / "model.safetensors").items()}
    if missing := {"linear.weight", *["linear.bias"] * bool(config.get("bias"))} - tensors.keys():
        raise LoadError(f"{folder} has no weights for {', '.join(sorted(missing))}")
    return Dense(tensors["linear.weight"], tensors.get("linear.bias", 0.0), activation)
