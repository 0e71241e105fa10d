"""Models that hold a text decoder beside a vision tower."""

from typing import Any

# Those whose decoder sees an image as nothing but other embeddings for some of its tokens.
# By model type: transformers' name for the decoder, which adapters use too.
DECODER_MODULES = {
    "idefics3": "model.text_model",
    "llava": "model.language_model",
    "llava_next": "model.language_model",
}

# Those that are served for text only, with the type of their decoder where the file does not say it.
_TEXT_ONLY = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def decoder_module(config: dict[str, Any]) -> str | None:
    """None if the model is not one of these."""
    kind = str(config.get("model_type"))
    return "model.language_model" if kind in _TEXT_ONLY else DECODER_MODULES.get(kind)


def decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    """As if the decoder had been saved alone."""
    if not decoder_module(config):
        return config
    inner = {"model_type": _TEXT_ONLY.get(config["model_type"]), **(config.get("text_config") or {})}
    # Older releases of transformers tied by default, and saved only what differed from their defaults.
    may_tie = config.get("tie_word_embeddings", True) or inner.get("tie_word_embeddings", False)
    return inner | {"tie_word_embeddings": may_tie}
