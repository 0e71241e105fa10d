"""Qwen2 and Qwen3, dense and with experts, alone or as the decoder of a vision model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, DeepStack, Experts, Layer, Part
from djl_python.engine.models.rotary import read_mrope, read_rope
from djl_python.engine.weights.linear import Module, linear


def _describe(
    config: Config, slides: Callable[[int], bool], has_bias: bool, feed_forward: Callable[[int, str], Iterable[Part]]
) -> Decoder:
    """Qwen3 normalizes heads. Qwen2 never has a bias on attention's output."""
    windows, may_slide = config.windows(slides), config.get("use_sliding_window")
    is_qwen3, has_images = config["model_type"].startswith("qwen3"), "_vl" in config["model_type"]
    rope = read_mrope(config, (24, 20, 20) if is_qwen3 else (16, 24, 24), is_qwen3) if has_images else read_rope(config)
    stacked = config.get("deepstack_layers", 0)

    def layer(index: int, at: str) -> Iterable[Layer]:
        module, window = f"{at}self_attn", windows[index] if may_slide else None
        more = parts.head_norms(config, module) if is_qwen3 else {"has_out_bias": False}
        mixer = parts.attention(config, module, has_bias=has_bias, rope=rope, window=window, **more)
        yield from parts.pre_norm(config, at, mixer, *feed_forward(index, f"{at}mlp"))
        if index < stacked:
            yield DeepStack(index)

    return parts.decoder(config, layer)


def dense(config: Config) -> Decoder:
    has_bias = config["model_type"].startswith("qwen2") or config.get("attention_bias")
    first = config.get("max_window_layers")
    return _describe(config, lambda index: index >= (first or 0), has_bias, lambda _, name: [parts.mlp(config, name)])


def sparse_mlp(config: Config, index: int, module: str, has_shared: bool) -> Iterator[Part]:
    """Experts, unless the config keeps this layer dense."""
    step, dense_layers = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    if index in dense_layers or (index + 1) % step or not config["num_experts"]:
        yield parts.mlp(config, module)
        return
    router = parts.router(config, f"{module}.gate", normalizes=bool(config.get("norm_topk_prob")))
    yield Experts(router, parts.expert_mlps(config, module, config.size("moe_intermediate_size")))
    if has_shared:
        shared = parts.mlp(config, f"{module}.shared_expert", config.size("shared_expert_intermediate_size"))
        yield replace(shared, output_gate=linear(f"{module}.shared_expert_gate", config.hidden_size, 1, is_exact=True))


def qwen2_moe(config: Config) -> Decoder:
    end, feed_forward = config["max_window_layers"], partial(sparse_mlp, config, has_shared=True)
    return _describe(config, lambda index: index % 2 == 0 and index < end, config["qkv_bias"], feed_forward)


def _stacked_experts(config: Config, index: int, module: str) -> Iterator[Part]:
    """Unless they are quantized, Qwen3-VL's have gate and up in one. transformers 4 saved them transposed."""
    layout = config.get("expert_layout")
    for part in sparse_mlp(config, index, module, has_shared=False):
        if isinstance(part, Experts) and layout:
            both = Module(f"{module}.experts.{{}}.gate_then_up", part.mlp.up.outputs)
            up, down = (
                replace(each, is_transposed=layout == "transposed")
                for each in (replace(part.mlp.up, modules=(both,)), part.mlp.down)
            )
            part = replace(part, mlp=replace(part.mlp, up=up, down=down))
        yield part


def qwen3_vl_moe(config: Config) -> Decoder:
    return _describe(config, lambda _: True, config.get("attention_bias"), partial(_stacked_experts, config))


def qwen3_moe(config: Config) -> Decoder:
    return _describe(
        config, lambda _: True, config.get("attention_bias"), partial(sparse_mlp, config, has_shared=False)
    )


_DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "qwen2": Family(dense, _DEFAULTS | {"num_key_value_heads": 32}, harmless="use_mrope", is_lenient=True),
    "qwen3": Family(dense, _DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}, is_lenient=True),
    "qwen2_moe": Family(
        qwen2_moe, _DEFAULTS | {"num_key_value_heads": 16, "qkv_bias": True}, harmless="intermediate_size"
    ),
    "qwen3_moe": Family(
        qwen3_moe,
        _DEFAULTS | {"num_key_value_heads": 4},
        aliases={"num_local_experts": "num_experts"},
        harmless="intermediate_size max_window_layers",
    ),
}
_VL = _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8, "max_window_layers": 80}
_QWEN3_VL = _DEFAULTS | {"max_position_embeddings": 128_000, "rope_theta": 5e5}
FAMILIES |= {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), Family(dense, _VL, harmless="vision_token_id")),
    "qwen3_vl_text": Family(dense, _QWEN3_VL | {"num_key_value_heads": 32, "head_dim": 128}),
    "qwen3_vl_moe_text": replace(
        FAMILIES["qwen3_moe"],
        defaults=_QWEN3_VL | {"num_key_value_heads": 16, "norm_topk_prob": True},
        fixed={"norm_topk_prob": True},
        describe=qwen3_vl_moe,
        renames={r"\.gate_up_proj$": ".gate_then_up"},
    ),
}
