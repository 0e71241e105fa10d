"""GLM-4: a norm on both sides of each branch, and RoPE on neighbours in the first half of a head."""

from collections.abc import Iterator
from dataclasses import replace

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, Layer
from djl_python.engine.models.rotary import pairs_to_halves, read_rope
from djl_python.engine.weights.linear import Module


def describe(config: Config) -> Decoder:
    rope = read_rope(config, may_be_partial=True)

    def in_halves(module: Module) -> Module:
        heads, rotated = module.outputs // config.head_size, slice(2 * len(rope.frequencies))
        return module._replace(order=pairs_to_halves(heads, config.head_size, rotated))

    def layer(index: int, at: str) -> Iterator[Layer]:
        mixer = parts.attention(
            config, f"{at}self_attn", has_bias=config["attention_bias"], has_out_bias=False, rope=rope
        )
        queries, keys, values = mixer.qkv.modules
        mixer = parts.with_modules(mixer, in_halves(queries), in_halves(keys), values)
        first, second = parts.pre_norm(config, at, mixer, parts.mlp(config, f"{at}mlp", up=("gate_up_proj",)))
        yield replace(first, after=parts.rms_norm(config, f"{at}post_self_attn_layernorm"))
        yield replace(second, after=parts.rms_norm(config, f"{at}post_mlp_layernorm"))

    return parts.decoder(config, layer)


FAMILIES = {
    "glm4": Family(
        describe,
        {"max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5}
        | {"head_dim": 128, "num_key_value_heads": 2, "attention_bias": True},
    )
}
