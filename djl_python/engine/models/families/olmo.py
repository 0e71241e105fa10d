"""OLMo 2 and 3, which normalize after each branch, and OLMoE. All normalize queries and keys across heads."""

from collections.abc import Iterable, Iterator
from typing import Any

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, SLIDING, Config, Family
from djl_python.engine.models.description import Attention, Branch, Decoder, Experts, Layer
from djl_python.engine.models.rotary import read_rope, rope_options_for


def _attention(config: Config, at: str, **fields: Any) -> Attention:
    module, size = f"{at}self_attn", config.head_size
    query_norm = parts.rms_norm(config, f"{module}.q_norm", config.heads * size)
    key_norm = parts.rms_norm(config, f"{module}.k_norm", config.kv_heads * size)
    has_bias = config.get("attention_bias")
    return parts.attention(config, module, has_bias=has_bias, query_norm=query_norm, key_norm=key_norm, **fields)


def _post_norm(config: Config, at: str, **fields: Any) -> Iterator[Layer]:
    yield Branch(None, (_attention(config, at, **fields),), parts.rms_norm(config, f"{at}post_attention_layernorm"))
    yield Branch(None, (parts.mlp(config, f"{at}mlp"),), parts.rms_norm(config, f"{at}post_feedforward_layernorm"))


def olmo2(config: Config) -> Decoder:
    rope = read_rope(config)
    return parts.decoder(config, lambda _, at: _post_norm(config, at, rope=rope))


def olmo3(config: Config) -> Decoder:
    windows = config.windows(lambda index: index % 4 != 3)
    full = read_rope(config, rope_options_for(config, FULL, config["rope_theta"]))
    sliding = read_rope(config, rope_options_for(config, SLIDING, 5e5))

    def layer(index: int, at: str) -> Iterable[Layer]:
        return _post_norm(config, at, rope=sliding if windows[index] else full, window=windows[index])

    return parts.decoder(config, layer)


def olmoe(config: Config) -> Decoder:
    rope = read_rope(config)

    def layer(index: int, at: str) -> Iterable[Layer]:
        router = parts.router(config, f"{at}mlp.gate", normalizes=bool(config.get("norm_topk_prob")))
        experts = Experts(router, parts.expert_mlps(config, f"{at}mlp"))
        return parts.pre_norm(config, at, _attention(config, at, rope=rope, clip=config.get("clip_qkv")), experts)

    return parts.decoder(config, layer)


_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
FAMILIES = {
    "olmo2": Family(olmo2, _DEFAULTS),
    "olmo3": Family(olmo3, _DEFAULTS | {"sliding_window": 4096, "rope_theta": 5e5}),
    "olmoe": Family(olmoe, _DEFAULTS | {"max_position_embeddings": 4096}, aliases={"num_local_experts": "num_experts"}),
}
