"""Read a `config.json` of the Llama family, with the defaults that transformers would apply."""

from dataclasses import dataclass
from typing import Any

from djl_python.engine.kernels.attention import NO_WINDOW
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.runners.base import Unsupported
from djl_python.engine.runners.rotary import SCALINGS, rotary_frequencies

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
_MLP = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    context_length: int
    epsilon: float
    ties_embeddings: bool
    biased: tuple[str, ...]  # the modules of a layer that have a bias
    norms_heads: bool  # of queries and keys
    windows: list[int]  # positions that each layer sees
    rotary_frequencies: Floats
    rotary_scale: float


def read_architecture(stored: dict[str, Any]) -> Architecture:
    if not HAS_VECTOR_UNIT:
        raise Unsupported("this CPU has neither AVX2 nor NEON")
    kind = stored.get("model_type")
    if kind not in _DEFAULTS:
        raise Unsupported(f"the kernels do not cover the model type {kind!r}")
    config = _DEFAULTS[kind] | stored
    # Older files keep these beside the scaling rule, newer ones inside it.
    rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if trained := config.get("original_max_position_embeddings"):  # this one wins from outside
        rope["original_max_position_embeddings"] = trained
    scaling = rope.get("rope_type", rope.get("type", "default"))

    for is_obstacle, obstacle in (
        (any(key not in config for key in _SIZES), "a config.json that leaves sizes out"),
        (config.get("quantization_config"), "quantized checkpoints"),
        ("AutoModelForCausalLM" in config.get("auto_map", {}), "models that bring their own code"),
        (config.get("hidden_act", "silu") != "silu", f"the activation {config.get('hidden_act')!r}"),
        (scaling not in SCALINGS, f"the RoPE scaling {scaling!r}"),
        (rope.get("partial_rotary_factor", 1) != 1, "partial RoPE"),
        (any(isinstance(value, dict) for value in rope.values()), "RoPE that differs by the type of layer"),
        (config.get("per_layer_config"), "a per_layer_config"),
        (not config.get("is_causal", True), "attention that is not causal"),
    ):
        if is_obstacle:
            raise Unsupported(f"the kernels do not cover {obstacle}")

    vocab_size, hidden_size, mlp_size, layers, query_heads = (config[key] for key in _SIZES)
    head_size = config.get("head_dim") or hidden_size // query_heads
    frequencies, scale, context = rotary_frequencies(scaling, rope, head_size, config["max_position_embeddings"])
    return Architecture(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        mlp_size=mlp_size,
        layers=layers,
        query_heads=query_heads,
        kv_heads=config.get("num_key_value_heads") or query_heads,
        head_size=head_size,
        context_length=context,
        epsilon=float(config.get("rms_norm_eps", 1e-6)),
        ties_embeddings=config.get("tie_word_embeddings", False),
        biased=_biased(config),
        norms_heads=kind == "qwen3",
        windows=[_window(config, layer) or NO_WINDOW for layer in range(layers)],
        rotary_frequencies=frequencies,
        rotary_scale=scale,
    )


def _biased(config: dict[str, Any]) -> tuple[str, ...]:
    attention = (*_QKV, "self_attn.o_proj") if config.get("attention_bias") else ()
    mlp = _MLP if config.get("mlp_bias") else ()
    return {"llama": attention + mlp, "mistral": (), "qwen2": _QKV, "qwen3": attention}[config["model_type"]]


def _window(config: dict[str, Any], layer: int) -> int | None:
    if config["model_type"] == "llama" or (config["model_type"] != "mistral" and not config.get("use_sliding_window")):
        return None
    if config.get("layer_types"):
        slides = config["layer_types"][layer] == "sliding_attention"
    else:
        slides = config["model_type"] == "mistral" or layer >= config["max_window_layers"]
    return config["sliding_window"] if slides else None
