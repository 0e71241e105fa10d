"""BERT and its kin: their layers, and what each calls its parts."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.activations import GELU, Activation
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT
from djl_python.engine.models.description import Attention, Branch, Layer, Mlp, Norm
from djl_python.engine.weights.linear import Linear, Module, linear
from djl_python.engine.weights.tensors import Tensor

_ROBERTAS = "roberta", "xlm-roberta", "camembert"
# By model type: the dense layers between the first token's state and a classifier's logits.
CLASSIFIERS = {
    "bert": {"pooler.dense": "Tanh", "classifier": "Identity"},
    "distilbert": {"pre_classifier": "ReLU", "classifier": "Identity"},
    **{name: {"classifier.dense": "Tanh", "classifier.out_proj": "Identity"} for name in _ROBERTAS},
}
_TO_BERTS_NAMES = {
    r"^(bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
}


class Bert(NamedTuple):
    layers: tuple[Layer, ...]  # from the sum of the embeddings on
    width: int
    classifier: dict[str, str]


def describe_bert(config: dict[str, Any]) -> Bert:
    kind = config.get("model_type")
    if not HAS_VECTOR_UNIT:
        raise Unsupported("this CPU has neither AVX2 nor NEON")
    if kind not in CLASSIFIERS or config.get("auto_map"):
        raise Unsupported(f"the kernels do not cover this {kind} model")
    is_plain = config.get("position_embedding_type", "absolute") == "absolute" and not config.get("is_decoder")
    if not is_plain or config.get("hidden_act", config.get("activation", "gelu")) != "gelu":
        raise Unsupported("the kernels cover only absolute positions, full attention and GELU")
    keys = "num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size"
    try:
        layers, heads, width, inner = map(
            config.__getitem__, ("n_layers", "n_heads", "dim", "hidden_dim") if kind == "distilbert" else keys
        )
    except KeyError as missing:
        raise Unsupported(f"config.json has no {missing}") from None
    if width % heads:
        raise Unsupported("the heads do not divide the width")
    epsilon, size = float(config.get("layer_norm_eps", 1e-12)), width // heads

    def norm(module: str) -> Norm:
        return Norm(f"{module}.LayerNorm.weight", width, epsilon, is_layer_norm=True, bias=f"{module}.LayerNorm.bias")

    def layer(at: str) -> Iterator[Layer]:
        qkv = Linear(
            tuple(Module(f"{at}attention.self.{name}", width, True) for name in ("query", "key", "value")), width
        )
        out = linear(f"{at}attention.output.dense", width, width, True)
        yield Branch(None, (Attention(qkv, out, heads, heads, size, size**-0.5, is_causal=False),))
        yield norm(f"{at}attention.output")
        up, down = (
            linear(f"{at}intermediate.dense", width, inner, True),
            linear(f"{at}output.dense", inner, width, True),
        )
        yield Branch(None, (Mlp(up, Activation(GELU), down),))
        yield norm(f"{at}output")

    body = (each for index in range(layers) for each in layer(f"encoder.layer.{index}."))
    return Bert((norm("embeddings"), *body), width, CLASSIFIERS[kind])


def first_position(config: dict[str, Any]) -> int:
    """RoBERTa and its kin number tokens from just past the padding id."""
    return int(config.get("pad_token_id", 1)) + 1 if config.get("model_type") in (*_ROBERTAS, "mpnet") else 0


def with_berts_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for pattern, replacement in _TO_BERTS_NAMES.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors
