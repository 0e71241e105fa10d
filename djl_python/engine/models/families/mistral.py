"""Mistral, Ministral 3, and Mixtral with its experts."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, Experts, Layer, Part, Rope
from djl_python.engine.models.rotary import read_rope, rope_options


def _describe(config: Config, rope: Rope, feed_forward: Callable[[str], Part]) -> Decoder:
    windows = config.windows(lambda _: True)

    def layer(index: int, at: str) -> Iterable[Layer]:
        mixer = parts.attention(config, f"{at}self_attn", rope=rope, window=windows[index])
        return parts.pre_norm(config, at, mixer, feed_forward(f"{at}mlp"))

    return parts.decoder(config, layer)


def mistral(config: Config) -> Decoder:
    return _describe(config, read_rope(config), partial(parts.mlp, config))


def ministral3(config: Config) -> Decoder:
    options = rope_options(config, "llama_4_scaling_beta")
    boost, period = float(options["llama_4_scaling_beta"]), max(1, int(options["original_max_position_embeddings"]))
    rope = replace(read_rope(config, options), boost=boost, boost_period=period)
    return _describe(config, rope, partial(parts.mlp, config))


def mixtral(config: Config) -> Decoder:
    def experts(module: str) -> Experts:
        return Experts(parts.router(config, f"{module}.gate"), parts.expert_mlps(config, module))

    return _describe(config, read_rope(config), experts)


_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
FAMILIES = {
    "mistral": Family(mistral, _DEFAULTS | {"rms_norm_eps": 1e-6, "sliding_window": 4096}, is_lenient=True),
    "ministral3": Family(ministral3, _DEFAULTS | {"max_position_embeddings": 262144, "head_dim": 128}),
    "mixtral": Family(
        mixtral,
        _DEFAULTS | {"rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2},
        aliases={"num_local_experts": "num_experts"},
        harmless="router_jitter_noise",
        renames={
            r"\.block_sparse_moe\.": ".mlp.",
            r"\.w1\.": ".gate_proj.",
            r"\.w3\.": ".up_proj.",
            r"\.w2\.": ".down_proj.",
        },
    ),
}
