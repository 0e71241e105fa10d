"""Gemma 4. Its layers differ in their heads, may share keys and values, and may have embeddings of their own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, SLIDING, Config, Family
from djl_python.engine.models.description import (
    Attention,
    Branch,
    Decoder,
    Experts,
    Layer,
    Norm,
    Part,
    PerLayerInputs,
    Rescale,
)
from djl_python.engine.models.families.gemma import ALIASES, DEFAULTS, sandwich
from djl_python.engine.models.rotary import read_rope, rope_options_for
from djl_python.engine.weights.linear import linear


def _head_shapes(config: Config, types: list[str]) -> list[tuple[int, int]]:
    """Each layer's KV heads and their size."""
    kv_heads = config.get("num_global_key_value_heads")
    full = {"head_dim": config["global_head_dim"], "num_key_value_heads": config.get("attention_k_eq_v") and kv_heads}
    by_layer = {index: full for index, kind in enumerate(types) if kind == FULL}
    if (listed := config.get("per_layer_config")) is not None:
        by_layer = {int(index): own for index, own in listed.items()}
    layers = [by_layer.get(index, {}) for index in config.layers]
    for own in layers:
        config.inside("per_layer_config", own, full)
    return [
        (own.get("num_key_value_heads") or config.kv_heads, own.get("head_dim") or config.head_size) for own in layers
    ]


def _attention(config: Config, module: str, kind: str, shape: tuple[int, int], source: Attention | None) -> Attention:
    if not config.get("rope_parameters"):  # the defaults are not those of other families
        raise config.refusal("rope_parameters")
    (kv_heads, size), window = shape, config.size("sliding_window")
    mixer = parts.attention(
        config,
        module,
        has_bias=config.get("attention_bias"),
        scale=1,
        kv_heads=kv_heads,
        head_size=size,
        rope=read_rope(config, rope_options_for(config, kind, 1e4), size),
        window=window if kind == SLIDING else None,
        value_norm=parts.rms_norm(config, None, size),
        **parts.head_norms(config, module, size),
    )
    queries, keys, values = mixer.qkv.modules
    if source:
        return replace(parts.with_modules(mixer, queries), key_norm=None, value_norm=None, kv_source=source)
    return parts.with_modules(mixer, queries, keys, keys if config.get("attention_k_eq_v") and kind == FULL else values)


def _feed_forward(config: Config, at: str, is_wide: bool) -> Iterator[Part]:
    mlp = parts.mlp(config, f"{at}mlp", config.size("intermediate_size") * (1 + is_wide))
    if not config.get("enable_moe_block"):
        yield mlp
        return

    def norm(name: str) -> Norm:
        return parts.rms_norm(config, f"{at}{name}")

    scores_norm = replace(parts.rms_norm(config, None), weight=f"{at}router.scale", factor=config.hidden_size**-0.5)
    router = parts.router(config, f"{at}router.proj", norm=scores_norm, expert_factors=f"{at}router.per_expert_scale")
    stacks = parts.expert_mlps(config, at.removesuffix("."), config.size("moe_intermediate_size"))
    experts = Experts(router, stacks, norm=norm("pre_feedforward_layernorm_2"))
    yield Branch(norm("pre_feedforward_layernorm"), (mlp,), norm("post_feedforward_layernorm_1"))
    yield Branch(None, (experts,), norm("post_feedforward_layernorm_2"))


def _per_layer_inputs(config: Config, size: int) -> PerLayerInputs:
    width, tokens = len(config.layers) * size, config.size("vocab_size_per_layer_input")
    if tokens < config["vocab_size"]:
        raise config.refusal("vocab_size_per_layer_input")
    projection = linear("per_layer_model_projection", config.hidden_size, width)
    norm = parts.rms_norm(config, "per_layer_projection_norm", size)
    return PerLayerInputs(linear("embed_tokens_per_layer", width, tokens), projection, norm)


def describe(config: Config) -> Decoder:
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.refusal("use_bidirectional_attention")
    types = [*config.layer_types(lambda index: SLIDING if (index + 1) % 6 else FULL)[:-1], FULL]
    shapes, own_size = _head_shapes(config, types), config.get("hidden_size_per_layer_input")
    first_sharing, widens = len(types) - config.get("num_kv_shared_layers", 0), config.get("use_double_wide_mlp")
    latest: dict[str, Attention] = {}  # of each type, with keys of its own

    def layer(index: int, at: str) -> Iterator[Layer]:
        kind, shares = types[index], index >= first_sharing
        mixer = _attention(config, f"{at}self_attn", kind, shapes[index], latest[kind] if shares else None)
        latest[kind] = mixer.kv_source or mixer
        first, second = sandwich(config, at, mixer, *_feed_forward(config, at, shares and bool(widens)), offset=0.0)
        yield first
        yield replace(second, before=None) if config.get("enable_moe_block") else second  # those parts have their own
        if own_size:
            names: dict[str, Any] = {"up": ("per_layer_input_gate",), "down": "per_layer_projection"}
            mlp = replace(
                parts.mlp(config, at.removesuffix("."), own_size, is_gated=False, **names), per_layer_input=index
            )
            yield Branch(None, (mlp,), parts.rms_norm(config, f"{at}post_per_layer_input_norm"))
        yield Rescale(f"{at}layer_scalar")

    return parts.decoder(
        config,
        layer,
        embedding_scale=math.sqrt(config.hidden_size),
        per_layer_inputs=_per_layer_inputs(config, own_size) if own_size else None,
        logit_cap=config.get("final_logit_softcapping"),
    )


_FAMILY = Family(
    describe,
    DEFAULTS | {"num_hidden_layers": 30, "vocab_size": 262144, "sliding_window": 512, "global_head_dim": 512},
    aliases=ALIASES | {"top_k_experts": "num_experts_per_tok"},
    harmless="vocab_size_per_layer_input num_experts num_experts_per_tok moe_intermediate_size",
)
FAMILIES = {
    "gemma4_text": replace(
        _FAMILY,
        defaults={**_FAMILY.defaults, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
    ),
    "gemma4_unified_text": replace(_FAMILY, fixed={"hidden_size_per_layer_input": 0, "enable_moe_block": False}),
}
