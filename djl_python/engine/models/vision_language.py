"""Vision-language models whose decoder sees an image as nothing but other embeddings for some of its tokens."""

import re
from typing import Any, NamedTuple

from djl_python.engine.weights.checkpoint import Checkpoint, Tensor

# By model type: transformers' name for the decoder, which adapters use too.
DECODER_MODULES = {
    "idefics3": "model.text_model",
    "llava": "model.language_model",
    "llava_next": "model.language_model",
}

# Checkpoints spell it in several ways.
_DECODER_TENSOR = re.compile(r"(model\.)?(text_model|language_model)\.(model\.)?(?P<rest>.+)|(?P<head>lm_head\..+)")


class Decoder(NamedTuple):
    """As if it had been saved alone."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    module: str


def decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("model_type") not in DECODER_MODULES:
        return config
    return {**config.get("text_config", {}), "quantization_config": config.get("quantization_config")}


def find_decoder(checkpoint: Checkpoint) -> Decoder:
    if not (module := DECODER_MODULES.get(checkpoint.config.get("model_type", ""))):
        return Decoder(checkpoint.config, checkpoint.tensors, "model")
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if match := _DECODER_TENSOR.fullmatch(name):
            own = match["rest"] or match["head"]
            tensors[own if own.startswith("lm_head.") else f"model.{own}"] = tensor
    inner = decoder_config(checkpoint.config)
    # Older releases of transformers tied by default, and saved only what differed from their defaults.
    may_tie = checkpoint.config.get("tie_word_embeddings", True) or inner.get("tie_word_embeddings", False)
    return Decoder(inner | {"tie_word_embeddings": may_tie and "lm_head.weight" not in tensors}, tensors, module)
