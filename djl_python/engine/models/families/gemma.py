"""Gemma 2 and Gemma 3: a norm on both sides of each branch, and sliding windows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, SLIDING, Config, Family
from djl_python.engine.models.description import Branch, Decoder, Layer, Norm, Part
from djl_python.engine.models.rotary import read_rope, rope_options_for


def sandwich(config: Config, at: str, mixer: Part, *feed_forward: Part, offset: float) -> tuple[Branch, Branch]:
    def norm(name: str) -> Norm:
        return parts.rms_norm(config, f"{at}{name}_layernorm", offset=offset)

    return (
        Branch(norm("input"), (mixer,), norm("post_attention")),
        Branch(norm("pre_feedforward"), feed_forward, norm("post_feedforward")),
    )


def _describe(config: Config, fields: Callable[[int, str], dict[str, Any]]) -> Decoder:
    """`fields` are those of a layer's attention."""

    def layer(index: int, at: str) -> Iterable[Layer]:
        module, scale = f"{at}self_attn", config["query_pre_attn_scalar"] ** -0.5
        mixer = parts.attention(
            config, module, has_bias=config.get("attention_bias"), scale=scale, **fields(index, module)
        )
        return sandwich(config, at, mixer, parts.mlp(config, f"{at}mlp"), offset=1.0)

    norm, cap = parts.rms_norm(config, "norm", offset=1.0), config.get("final_logit_softcapping")
    return parts.decoder(config, layer, norm, embedding_scale=math.sqrt(config.hidden_size), logit_cap=cap)


def gemma2(config: Config) -> Decoder:
    rope, windows = read_rope(config), config.windows(lambda index: index % 2 == 0)
    cap = config.get("attn_logit_softcapping")
    return _describe(config, lambda index, _: {"rope": rope, "window": windows[index], "cap": cap})


def gemma3(config: Config) -> Decoder:
    period = config.size("sliding_window_pattern", 6)
    windows = config.windows(lambda index: (index + 1) % period > 0)
    full = read_rope(config, rope_options_for(config, FULL, config["rope_theta"]))
    sliding = read_rope(config, rope_options_for(config, SLIDING, config["rope_local_base_freq"]))

    def fields(index: int, module: str) -> dict[str, Any]:
        rope = sliding if windows[index] else full
        return {"rope": rope, "window": windows[index], **parts.head_norms(config, module, offset=1.0)}

    if (image_tokens := config.get("mm_tokens_per_image", 0)) not in range(2**12):
        raise config.refusal("mm_tokens_per_image")
    return replace(_describe(config, fields), whole_image_tokens=image_tokens)


# Inside a vision model the file leaves out even sizes that have their default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
}
# transformers reads only `hidden_activation`, whatever `hidden_act` says.
ALIASES = {"hidden_act": "_hidden_act", "hidden_activation": "hidden_act"}
_FIXED = {"use_bidirectional_attention": False}
FAMILIES = {
    "gemma2": Family(
        gemma2,
        DEFAULTS | {"max_position_embeddings": 8192, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        aliases=ALIASES,
        fixed=_FIXED,
        harmless="sliding_window_size",
    ),
    "gemma3_text": Family(
        gemma3,
        DEFAULTS | {"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        aliases=ALIASES,
        fixed=_FIXED,
    ),
}
