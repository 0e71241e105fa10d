"""LFM2: gated short convolutions, with attention in some layers. It comes dense and with experts."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, Config, Family
from djl_python.engine.models.description import Branch, Convolution, Decoder, Experts, Layer, Part, ShortConvolution
from djl_python.engine.models.rotary import read_rope
from djl_python.engine.weights.linear import linear

_GATE_UP, _DOWN = ("w1", "w3"), "w2"


def _convolution(config: Config, module: str) -> ShortConvolution:
    size, has_bias = config.hidden_size, bool(config.get("conv_bias"))
    convolution = Convolution(f"{module}.conv", size, config.size("conv_L_cache"), has_bias)
    into, out = (
        linear(f"{module}.in_proj", size, 3 * size, has_bias),
        linear(f"{module}.out_proj", size, size, has_bias),
    )
    return ShortConvolution(into, convolution, out)


def _describe(config: Config, feed_forward: Callable[[int, str], Part]) -> Decoder:
    rope, full = read_rope(config), config.get("full_attn_idxs")
    types = config.layer_types(lambda index: FULL if full is None or index in full else "conv", (FULL, "conv"))

    def layer(index: int, at: str) -> Iterator[Layer]:
        norms = parts.head_norms(config, module := f"{at}self_attn", names=("q_layernorm", "k_layernorm"))
        attention = parts.attention(config, module, out="out_proj", rope=rope, **norms)
        mixer = attention if types[index] == FULL else _convolution(config, f"{at}conv")
        yield Branch(parts.rms_norm(config, f"{at}operator_norm"), (mixer,))
        yield Branch(parts.rms_norm(config, f"{at}ffn_norm"), (feed_forward(index, f"{at}feed_forward"),))

    return parts.decoder(config, layer, parts.rms_norm(config, "embedding_norm"))


def dense(config: Config) -> Decoder:
    size, multiple = config.size("intermediate_size"), config.size("block_multiple_of")
    multiplier = config.get("block_ffn_dim_multiplier")
    if config["block_auto_adjust_ff_dim"]:
        size = 2 * size // 3
        size = size if multiplier is None else -(-int(multiplier * size) // multiple) * multiple
    return _describe(config, lambda _, module: parts.mlp(config, module, size, up=_GATE_UP, down=_DOWN))


def with_experts(config: Config) -> Decoder:
    def feed_forward(index: int, module: str) -> Part:
        if index < config["num_dense_layers"]:
            return parts.mlp(config, module, up=_GATE_UP, down=_DOWN)
        router = parts.router(
            config,
            f"{module}.gate",
            is_sigmoid=True,
            biases=f"{module}.expert_bias" if config["use_expert_bias"] else None,
            normalizes=bool(config["norm_topk_prob"]),
            epsilon=1e-6,
            factor=float(config["routed_scaling_factor"]),
        )
        return Experts(router, parts.expert_mlps(config, module, config.size("moe_intermediate_size")))

    return _describe(config, feed_forward)


_DEFAULTS = {
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
_DENSE = Family(
    dense,
    _DEFAULTS | {"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True},
    aliases={"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"},
    fixed={"block_use_swiglu": True, "use_pos_enc": True},
    # Most repeat other options under the names of Liquid's own code.
    harmless="""conv_L_cache conv_bias intermediate_size block_dim block_norm_eps conv_dim conv_dim_out num_heads theta
        block_mlp_init_scale block_out_init_scale block_use_xavier_init conv_use_xavier_init""",
)
FAMILIES = {
    "lfm2": _DENSE,
    "lfm2_moe": replace(
        _DENSE,
        describe=with_experts,
        defaults=_DEFAULTS
        | {"num_dense_layers": 2, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
        renames={
            rf"(\.experts\.\d+)\.w{number}\.": rf"\1.{name}_proj."
            for number, name in enumerate(("gate", "down", "up"), 1)
        },
    ),
}
