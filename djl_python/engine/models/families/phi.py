"""Phi-3 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE."""

from collections.abc import Iterable

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, Layer
from djl_python.engine.models.rotary import read_rope, rope_options, scaling_of


def describe(config: Config) -> Decoder:
    options = rope_options(config)
    if scaling_of(options) in ("su", "yarn"):  # its earlier names
        options["rope_type"] = "longrope"
    rope, window = read_rope(config, options, may_be_partial=True), config.get("sliding_window")

    def layer(index: int, at: str) -> Iterable[Layer]:
        mixer = parts.attention(config, f"{at}self_attn", fused="qkv_proj", rope=rope, window=window)
        return parts.pre_norm(config, at, mixer, parts.mlp(config, f"{at}mlp", up=("gate_up_proj",)))

    return parts.decoder(config, layer)


FAMILIES = {
    "phi3": Family(
        describe,
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        fixed={"attention_bias": False, "mlp_bias": False, "lm_head_bias": False}
        | dict.fromkeys(("full_attn_mod", "interpolate_factor"), 1),
    )
}
