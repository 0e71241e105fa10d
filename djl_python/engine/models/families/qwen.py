"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import (
    Decoder,
    Experts,
    Layer,
    Part,
)
from djl_python.engine.models.rotary import (
    read_rope,
)
from djl_python.engine.weights.linear import linear


def _describe(
    config: Config, slides: Callable[[int], bool], has_bias: bool, feed_forward: Callable[[int, str], Iterable[Part]]
) -> Decoder:
    """Qwen3 normalizes heads. Qwen2 never has a bias on attention's output."""
    rope, windows, may_slide = read_rope(config), config.windows(slides), config.get("use_sliding_window")
    is_qwen3 = config["model_type"].startswith("qwen3")

    def layer(index: int, at: str) -> Iterable[Layer]:
        module, window = f"{at}self_attn", windows[index] if may_slide else None
        more = parts.head_norms(config, module) if is_qwen3 else {"has_out_bias": False}
        mixer = parts.attention(config, module, has_bias=has_bias, rope=rope, window=window, **more)
        return parts.pre_norm(config, at, mixer, *feed_forward(index, f"{at}mlp"))

    return parts.decoder(config, layer)


def dense(config: Config) -> Decoder:
    has_bias, first = config["model_type"] == "qwen2" or config.get("attention_bias"), config.get("max_window_layers")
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
