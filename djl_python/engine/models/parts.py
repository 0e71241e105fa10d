"""Parts of a description under the names and config keys that most families use. `at` is a layer's prefix."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from djl_python.engine.kernels import activations
from djl_python.engine.kernels.activations import Activation
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.models.config import Config
from djl_python.engine.models.description import (
    Attention,
    Branch,
    Convolution,
    Decoder,
    Layer,
    Mlp,
    Norm,
    Part,
    Recurrence,
    Rope,
    Router,
    find_all,
)
from djl_python.engine.weights.linear import Linear, Module, linear

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), activations.SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), activations.GELU_TANH),
    "gelu": activations.GELU,
    "quick_gelu": activations.QUICK_GELU,
    "relu": activations.RELU,
    "relu2": activations.RELU_SQUARED,
}
_GATE_UP = "gate_proj", "up_proj"


def decoder(
    config: Config,
    layer: Callable[[int, str], Iterable[Layer]],
    final_norm: Norm | None = None,
    *,
    first: Iterable[Layer] = (),
    stack: str = "layers",
    embedding: str = "embed_tokens",
    **fields: Any,
) -> Decoder:
    """`layer` describes one by its index and its prefix."""
    body = [each for index in config.layers for each in layer(index, f"{stack}.{index}.")]
    layers = *first, *body, final_norm or rms_norm(config, "norm")
    shape = config.hidden_size, config.size("vocab_size")
    context = max([config.size("max_position_embeddings"), *(rope.context_length for rope in find_all(Rope, layers))])
    ties = bool(config.get("tie_word_embeddings"))
    return Decoder(linear(embedding, *shape), layers, linear("lm_head", *shape), ties, context, **fields)


def rms_norm(config: Config, module: str | None, size: int = 0, **fields: Any) -> Norm:
    return Norm(module and f"{module}.weight", size or config.hidden_size, float(config["rms_norm_eps"]), **fields)


def layer_norm(config: Config, module: str, has_bias: bool = True) -> Norm:
    bias, epsilon = f"{module}.bias" if has_bias else None, float(config["layer_norm_epsilon"])
    return Norm(f"{module}.weight", config.hidden_size, epsilon, is_layer_norm=True, bias=bias)


def pre_norm(
    config: Config, at: str, mixer: Part, *feed_forward: Part, scale: float = 1.0, offset: float = 0.0
) -> tuple[Branch, Branch]:
    """Llama's layer: two branches, each behind an RMS norm."""
    return (
        Branch(rms_norm(config, f"{at}input_layernorm", offset=offset), (mixer,), scale=scale),
        Branch(rms_norm(config, f"{at}post_attention_layernorm", offset=offset), feed_forward, scale=scale),
    )


def attention(
    config: Config,
    module: str,
    *,
    has_bias: bool = False,
    has_out_bias: bool | None = None,
    fused: str | None = None,
    out: str = "o_proj",
    scale: float | None = None,
    kv_heads: int = 0,
    head_size: int = 0,
    **fields: Any,
) -> Attention:
    """`fused` is a module that holds all queries, all keys and all values."""
    kv_heads, head_size, hidden = kv_heads or config.kv_heads, head_size or config.head_size, config.hidden_size
    queries, keys = config.heads * head_size, kv_heads * head_size
    sizes = {fused: queries + 2 * keys} if fused else {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    qkv = Linear(tuple(Module(f"{module}.{name}", size, bool(has_bias)) for name, size in sizes.items()), hidden)
    output = linear(f"{module}.{out}", queries, hidden, bool(has_bias if has_out_bias is None else has_out_bias))
    scale = 1 / math.sqrt(head_size) if scale is None else float(scale)
    return Attention(qkv, output, config.heads, kv_heads, head_size, scale, **fields)


def head_norms(
    config: Config, module: str, size: int = 0, names: tuple[str, str] = ("q_norm", "k_norm"), offset: float = 0.0
) -> dict[str, Any]:
    """Fields of an `Attention` that normalizes each head's query and key."""
    query, key = (rms_norm(config, f"{module}.{name}", size or config.head_size, offset=offset) for name in names)
    return {"query_norm": query, "key_norm": key}


def with_modules(mixer: Attention, *modules: Module) -> Attention:
    return replace(mixer, qkv=replace(mixer.qkv, modules=modules))


def ungroup(groups: int, *sizes: int) -> Integers:
    """An order of outputs: from `[group, (a, b, …)]` with parts of these sizes, to all a, then all b."""
    outputs = np.arange(groups * sum(sizes)).reshape(groups, -1)
    return np.concatenate([part.ravel() for part in np.split(outputs, np.cumsum(sizes)[:-1], axis=1)])


def alibi_slopes(heads: int) -> Floats:
    """A geometric series over the largest power of two. Other heads fall between its first terms."""
    most = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(1, most + 1), np.arange(heads - most) + 0.5])
    return np.array(np.exp2(-8 * steps / most), np.float32)


def activation(config: Config) -> Activation:
    if (kind := _ACTIVATIONS.get(config.get("hidden_act", "silu"))) is None:
        raise config.refusal("hidden_act")
    return Activation(kind)


def mlp(
    config: Config,
    module: str,
    size: int = 0,
    *,
    up: tuple[str, ...] = _GATE_UP,
    down: str = "down_proj",
    is_gated: bool = True,
    has_bias: bool = False,
    count: int = 1,
    width: int = 0,
) -> Mlp:
    """If it is gated, `up` is the gate and the up projection, or one module that holds both in that order."""
    size, width = size or config.size("intermediate_size"), width or config.hidden_size
    modules = tuple(Module(f"{module}.{name}", size * (1 + is_gated) // len(up), bool(has_bias)) for name in up)
    last = Linear((Module(f"{module}.{down}", width, bool(has_bias)),), size, count)
    return Mlp(Linear(modules, width, count, is_gated), activation(config), last)


def expert_mlps(config: Config, module: str, size: int = 0, **options: Any) -> Mlp:
    return mlp(config, f"{module}.experts.{{}}", size, count=config.size("num_experts"), **options)


def router(config: Config, module: str, has_bias: bool = False, **fields: Any) -> Router:
    scores = linear(module, config.hidden_size, config.size("num_experts"), has_bias, is_exact=True)
    return Router(scores, config.size("num_experts_per_tok"), **fields)


def grouped_router(config: Config, module: str) -> Router:
    """DeepSeek-V3's."""
    return router(
        config,
        module,
        is_sigmoid=True,
        biases=f"{module}.e_score_correction_bias",
        groups=config.size("n_group"),
        kept_groups=config.size("topk_group"),
        normalizes=bool(config.get("norm_topk_prob")),
        epsilon=1e-20,
        factor=float(config["routed_scaling_factor"]),
    )


def mamba2(config: Config, module: str, head_size: int) -> Recurrence:
    heads, groups, state = map(config.size, ("mamba_n_heads", "mamba_n_groups", "mamba_d_state"))
    inner, hidden, has_bias = heads * head_size, config.hidden_size, bool(config.get("mamba_proj_bias"))
    channels = inner + 2 * groups * state
    # transformers writes infinity as {"__float__": "Infinity"}.
    limits = config.get("time_step_limit") or (0, math.inf)
    lowest, highest = (float(each["__float__"] if isinstance(each, dict) else each) for each in limits)
    return Recurrence(
        is_delta_rule=False,
        module=module,
        into=linear(f"{module}.in_proj", hidden, inner + channels + heads, has_bias),
        convolution=Convolution(f"{module}.conv1d", channels, config.size("mamba_d_conv"), config["mamba_conv_bias"]),
        norm=rms_norm(config, f"{module}.norm", inner, groups=groups),
        out=linear(f"{module}.out_proj", inner, hidden, has_bias),
        key_heads=groups,
        key_size=state,
        value_heads=heads,
        value_size=head_size,
        step_limits=(lowest, highest),
    )
