"""Granite: Llama with four multipliers. It comes dense, with experts, and with Mamba-2."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, LINEAR, Config, Family
from djl_python.engine.models.description import Attention, Decoder, Experts, Layer, Part, Rescale, Rope
from djl_python.engine.models.rotary import read_rope


def _describe(config: Config, mixer: Callable[[int, str], Part], feed_forward: Callable[[str], list[Part]]) -> Decoder:
    def layer(index: int, at: str) -> Iterable[Layer]:
        scale = float(config["residual_multiplier"])
        return parts.pre_norm(config, at, mixer(index, at), *feed_forward(at), scale=scale)

    # It scales an image's embeddings too.
    first = [Rescale(float(config["embedding_multiplier"]))]
    return parts.decoder(config, layer, first=first, logit_scale=1 / config["logits_scaling"])


def _attention(config: Config, rope: Rope, _: int, at: str) -> Attention:
    scale, has_bias = config["attention_multiplier"], config.get("attention_bias")
    return parts.attention(config, f"{at}self_attn", has_bias=has_bias, scale=scale, rope=rope)


def _experts(config: Config, at: str) -> list[Part]:
    module = f"{at}block_sparse_moe"
    return [Experts(parts.router(config, f"{module}.router"), parts.expert_mlps(config, module))]


def dense(config: Config) -> Decoder:
    mixer, has_bias = partial(_attention, config, read_rope(config)), config.get("mlp_bias")
    return _describe(config, mixer, lambda at: [parts.mlp(config, f"{at}mlp", has_bias=has_bias)])


def with_experts(config: Config) -> Decoder:
    return _describe(config, partial(_attention, config, read_rope(config)), partial(_experts, config))


def hybrid(config: Config) -> Decoder:
    rope, types = read_rope(config), config.layer_types(lambda _: LINEAR, (LINEAR, FULL))
    rope = rope if config.get("position_embedding_type") == "rope" else Rope()

    def mixer(index: int, at: str) -> Part:
        if types[index] == FULL:
            return _attention(config, rope, index, at)
        if config["hidden_act"] != "silu":
            raise config.refusal("hidden_act")
        inner = int(config["mamba_expand"] * config.hidden_size)
        return parts.mamba2(config, f"{at}mamba", inner // config.size("mamba_n_heads"))

    def feed_forward(at: str) -> list[Part]:
        size = config.size("shared_intermediate_size")
        shared = parts.mlp(config, f"{at}shared_mlp", size, up=("input_linear",), down="output_linear")
        return [*(_experts(config, at) if config["num_experts"] else ()), shared]

    return _describe(config, mixer, feed_forward)


_DEFAULTS = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"), 1),
}
_WITH_EXPERTS = Family(
    with_experts,
    _DEFAULTS,
    aliases={"num_local_experts": "num_experts", "layers_block_type": "layer_types"},
    renames={
        r"_moe\.input_linear\.weight": "_moe.experts.gate_up_proj",
        r"_moe\.output_linear\.weight": "_moe.experts.down_proj",
        r"\.router\.layer\.": ".router.",
    },
)
FAMILIES = {
    "granite": Family(dense, _DEFAULTS),
    "granitemoe": _WITH_EXPERTS,
    "granitemoehybrid": replace(
        _WITH_EXPERTS,
        describe=hybrid,
        defaults=_DEFAULTS | {"hidden_act": "silu", "mamba_conv_bias": True},
        fixed={"normalization_function": "rmsnorm"},
        # A model may have no layer that reads them. The head's size follows from the others.
        harmless="""intermediate_size num_experts_per_tok attention_bias attention_multiplier num_key_value_heads
            mamba_chunk_size mamba_conv_bias mamba_d_conv mamba_d_head mamba_d_state mamba_expand mamba_n_groups
            mamba_n_heads mamba_proj_bias time_step_limit time_step_min time_step_max""",
    ),
}
