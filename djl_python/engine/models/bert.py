"""The encoders that our kernels cover, and what each calls its parts."""

import re
from typing import Any, NamedTuple

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT, LANES
from djl_python.engine.weights.tensors import Tensor

_ROBERTAS = "roberta", "xlm-roberta", "camembert"
# By model type: the dense layers between the first token's state and a classifier's logits.
_CLASSIFIERS = {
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


class EncoderConfig(NamedTuple):
    layers: int
    heads: int
    width: int
    inner_width: int
    epsilon: float
    classifier: dict[str, str]


def read_architecture(config: dict[str, Any]) -> EncoderConfig:
    kind = config.get("model_type")
    if not HAS_VECTOR_UNIT:
        raise Unsupported("this CPU has neither AVX2 nor NEON")
    if kind not in _CLASSIFIERS or config.get("auto_map"):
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
    if width % LANES or width % heads:
        raise Unsupported(f"the width is no multiple of {LANES}")
    return EncoderConfig(layers, heads, width, inner, float(config.get("layer_norm_eps", 1e-12)), _CLASSIFIERS[kind])


def first_position(config: dict[str, Any]) -> int:
    """RoBERTa and its kin number tokens from just past the padding id."""
    return int(config.get("pad_token_id", 1)) + 1 if config.get("model_type") in (*_ROBERTAS, "mpnet") else 0


def with_berts_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for pattern, replacement in _TO_BERTS_NAMES.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors
