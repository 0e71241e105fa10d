"""Models that hold a text decoder beside a vision tower."""

from typing import Any

# Those whose decoder sees an image as nothing but other embeddings for some of its tokens.
# By model type: transformers' name for the decoder, which adapters use too.
DECODER_MODULES = {
    "idefics3": "model.text_model",
    "llava": "model.language_model",
    "llava_next": "model.language_model",
}

# Those whose decoder sees more of an image, which only the kernels can show it. With the type of that decoder.
WITH_KERNELS_ONLY = {
    "gemma3": "gemma3_text",
    **{
        kind: f"{kind}_text"
        for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
}
# With those that are served for text only.
_DECODER_TYPES = WITH_KERNELS_ONLY | {
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
}


def decoder_module(config: dict[str, Any]) -> str | None:
    """None if the model is not one of these."""
    kind = str(config.get("model_type"))
    return "model.language_model" if kind in _DECODER_TYPES else DECODER_MODULES.get(kind)


def decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    """As if the decoder had been saved alone, with what it must know of the images."""
    if not decoder_module(config):
        return config
    kind, text = config["model_type"], config.get("text_config") or {}
    inner = {"model_type": _DECODER_TYPES.get(kind), **text}
    if kind in ("qwen2_vl", "qwen2_5_vl") and not text:  # the first files had no level for it
        inner = config | inner | {"vision_config": None}
    elif kind.startswith("qwen3_vl"):
        inner["deepstack_layers"] = len(config["vision_config"].get("deepstack_visual_indexes", (8, 16, 24)))
        if kind.endswith("moe") and not config.get("quantization_config"):
            inner["expert_layout"] = (
                "transposed" if config.get("transformers_version", "4").startswith("4") else "plain"
            )
    elif kind == "gemma3":
        inner["mm_tokens_per_image"] = config.get("mm_tokens_per_image", 256)
    # Older releases of transformers tied by default, and saved only what differed from their defaults.
    may_tie = config.get("tie_word_embeddings", True) or inner.get("tie_word_embeddings", False)
    return inner | {"tie_word_embeddings": may_tie}
