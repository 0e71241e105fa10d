"""Llama, and SmolLM3, which leaves the positions out of some layers."""

from collections.abc import Iterable

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, Layer, Rope
from djl_python.engine.models.rotary import read_rope


def llama(config: Config) -> Decoder:
    rope = read_rope(config)

    def layer(index: int, at: str) -> Iterable[Layer]:
        mixer = parts.attention(config, f"{at}self_attn", has_bias=config.get("attention_bias"), rope=rope)
        return parts.pre_norm(config, at, mixer, parts.mlp(config, f"{at}mlp", has_bias=config.get("mlp_bias")))

    return parts.decoder(config, layer)


def smollm3(config: Config) -> Decoder:
    rope, interval, may_slide = (
        read_rope(config),
        config.size("no_rope_layer_interval"),
        config.get("use_sliding_window"),
    )
    rotates = config.get("no_rope_layers") or [(index + 1) % interval for index in config.layers]  # despite its name
    windows = config.windows(lambda index: may_slide and not rotates[index])

    def layer(index: int, at: str) -> Iterable[Layer]:
        own, has_bias = rope if rotates[index] else Rope(), config.get("attention_bias")
        mixer = parts.attention(config, f"{at}self_attn", has_bias=has_bias, rope=own, window=windows[index])
        return parts.pre_norm(config, at, mixer, parts.mlp(config, f"{at}mlp", has_bias=config.get("mlp_bias")))

    return parts.decoder(config, layer)


FAMILIES = {
    "llama": Family(
        llama,
        {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
        harmless="is_llama_config rope_interleaved",  # the weights were converted already
        is_lenient=True,
    ),
    "smollm3": Family(
        smollm3,
        {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 2e6, "num_key_value_heads": 4}
        | {"no_rope_layer_interval": 4, "tie_word_embeddings": True},
        harmless="max_window_layers",
    ),
}
