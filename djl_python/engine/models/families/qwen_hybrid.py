"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Iterable
from dataclasses import replace

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, LINEAR, Config, Family
from djl_python.engine.models.description import Attention, Convolution, Decoder, Fusion, Layer, Recurrence
from djl_python.engine.models.families.qwen import sparse_mlp
from djl_python.engine.models.rotary import read_mrope
from djl_python.engine.weights.linear import Linear, Module, linear


def _delta_net(config: Config, module: str) -> Recurrence:
    key_heads, key_size = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, size = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    group, channels = heads // key_heads, 2 * key_heads * key_size + heads * size
    if config["model_type"] == "qwen3_next":
        order = parts.ungroup(key_heads, key_size, key_size, group * size, group * size)
        modules = [
            Module(f"{module}.in_proj_qkvz", channels + heads * size, order=order),
            Module(f"{module}.in_proj_ba", 2 * heads, order=parts.ungroup(key_heads, group, group)),
        ]
    else:
        sizes = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
        modules = [Module(f"{module}.in_proj_{name}", outputs) for name, outputs in sizes.items()]
    return Recurrence(
        is_delta_rule=True,
        module=module,
        into=Linear(tuple(modules), config.hidden_size),
        convolution=Convolution(f"{module}.conv1d", channels, config.size("linear_conv_kernel_dim"), has_bias=False),
        norm=parts.rms_norm(config, f"{module}.norm", size),
        out=linear(f"{module}.out_proj", heads * size, config.hidden_size),
        key_heads=key_heads,
        key_size=key_size,
        value_heads=heads,
        value_size=size,
    )


def _gated_attention(config: Config, module: str) -> Attention:
    rope = read_mrope(config, (11, 11, 10), is_interleaved=True, may_be_partial=True)
    norms, has_bias = parts.head_norms(config, module, offset=1.0), config.get("attention_bias")
    mixer = parts.attention(config, module, has_bias=has_bias, rope=rope, has_output_gate=True, **norms)
    queries, *others = mixer.qkv.modules
    order = parts.ungroup(config.heads, config.head_size, config.head_size)
    return parts.with_modules(mixer, queries._replace(outputs=len(order), order=order), *others)


def describe(config: Config) -> Decoder:
    interval = config.size("full_attention_interval", 4)
    types = config.layer_types(lambda index: LINEAR if (index + 1) % interval else FULL, (LINEAR, FULL))

    def layer(index: int, at: str) -> Iterable[Layer]:
        is_full = types[index] == FULL
        mixer = _gated_attention(config, f"{at}self_attn") if is_full else _delta_net(config, f"{at}linear_attn")
        return parts.pre_norm(config, at, mixer, *sparse_mlp(config, index, f"{at}mlp", has_shared=True), offset=1.0)

    return parts.decoder(config, layer, parts.rms_norm(config, "norm", offset=1.0))


def mtp_head(config: Config, model: Decoder) -> Decoder:
    at, width = "mtp.layers.0.", config.hidden_size
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    of_embedding, of_state, last = (parts.rms_norm(config, f"mtp.{name}", offset=1.0) for name in names)
    feed_forward = sparse_mlp(config, config.layers[-1], f"{at}mlp", has_shared=True)
    layer = parts.pre_norm(config, at, _gated_attention(config, f"{at}self_attn"), *feed_forward, offset=1.0)
    return replace(
        model, layers=(*layer, last), fusion=Fusion(of_embedding, of_state, linear("mtp.fc", 2 * width, width))
    )


_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "norm_topk_prob": True,
    "linear_conv_kernel_dim": 4,
}
_NEXT = Family(
    describe,
    _DEFAULTS,
    fixed={"hidden_act": "silu", "attn_output_gate": True, "use_sliding_window": False},
    harmless="intermediate_size mtp_num_hidden_layers mtp_use_dedicated_embeddings mamba_ssm_dtype",
    mtp_head=mtp_head,
)
FAMILIES = {
    "qwen3_next": _NEXT,
    "qwen3_5_text": replace(_NEXT, defaults=_DEFAULTS | {"num_key_value_heads": 4, "num_experts": 0}),
    "qwen3_5_moe_text": replace(
        _NEXT, fixed={**_NEXT.fixed, "norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
    ),
}
