"""The Llama family: its `config.json`, with the defaults that transformers would apply, and its tensors."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.attention import NO_WINDOW
from djl_python.engine.kernels.decoder import DecoderWeights
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT, LANES, PANEL
from djl_python.engine.kernels.memory import Floats, allocate, round_up
from djl_python.engine.kernels.projection import Matrices
from djl_python.engine.models.rotary import SCALINGS, rotary_frequencies
from djl_python.engine.weights.checkpoint import Tensor
from djl_python.engine.weights.lora import LinearShape
from djl_python.engine.weights.packing import Packer
from djl_python.progress import Report

logger = logging.getLogger(__name__)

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
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class DecoderConfig:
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


def read_architecture(stored: dict[str, Any]) -> DecoderConfig:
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
    return DecoderConfig(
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


def pack_model(tensors: dict[str, Tensor], shape: DecoderConfig, quantizes: bool, report: Report) -> DecoderWeights:
    """As in transformers, the config says which tensors count. Raises NotFinite if one of those is damaged."""
    biases = tuple(f".{module}.bias" for module in shape.biased)
    allowed = {name: each for name, each in tensors.items() if not name.endswith(".bias") or name.endswith(biases)}
    packer = Packer(allowed, [f"model.layers.{layer}." for layer in range(shape.layers)], report, quantizes)
    hidden, queries, keys = shape.hidden_size, shape.query_heads * shape.head_size, shape.kv_heads * shape.head_size
    gates = np.arange(shape.mlp_size) // LANES * PANEL + np.arange(shape.mlp_size) % LANES
    qkv = {
        "self_attn.q_proj": np.arange(queries),
        "self_attn.k_proj": np.arange(keys) + queries,
        "self_attn.v_proj": np.arange(keys) + queries + keys,
    }
    embedding, unembedding = _pack_embeddings(packer, shape)

    def head_norms(module: str) -> Floats:
        return packer.norms(module, shape.head_size) if shape.norms_heads else allocate(shape.layers, 0)

    model = DecoderWeights(
        query_heads=shape.query_heads,
        epsilon=shape.epsilon,
        rotary_frequencies=shape.rotary_frequencies,
        rotary_scale=shape.rotary_scale,
        embedding=embedding,
        final_norm=packer.tensor("model.norm.weight", hidden).floats(),
        unembedding=unembedding,
        windows=np.array(shape.windows, np.int64),
        attention_norm=packer.norms("input_layernorm", hidden),
        qkv=packer.matrices(qkv, hidden),
        query_norm=head_norms("self_attn.q_norm"),
        key_norm=head_norms("self_attn.k_norm"),
        attention_out=packer.matrices({"self_attn.o_proj": np.arange(hidden)}, queries),
        mlp_norm=packer.norms("post_attention_layernorm", hidden),
        gate_up=packer.matrices({"mlp.gate_proj": gates, "mlp.up_proj": gates + LANES}, hidden),
        down=packer.matrices({"mlp.down_proj": np.arange(hidden)}, shape.mlp_size),
    )
    # Older checkpoints hold their rotary frequencies, which follow from the config.
    if ignored := sorted(name for name in tensors.keys() - packer.used if not name.endswith(".inv_freq")):
        logger.warning("config.json has no place for %d of the tensors, such as %s", len(ignored), ignored[0])
    return model


def _pack_embeddings(packer: Packer, shape: DecoderConfig) -> tuple[Matrices, Matrices]:
    """For input and output. Tied ones may be saved under either name, and two that differ are not tied after all."""

    def packed(module: str) -> Matrices:
        return packer.matrices({module: np.arange(shape.vocab_size)}, shape.hidden_size, [""])

    if shape.ties_embeddings:
        saved = [module for module in (_EMBEDDING, _HEAD) if packer.has(f"{module}.weight")] or [_EMBEDDING]
        if len(saved) == 1 or packer.are_equal(saved, shape.vocab_size, shape.hidden_size):
            return (both := packed(saved[0])), both
        logger.warning("config.json has tie_word_embeddings, but lm_head.weight differs, so it is used as it is")
    return packed(_EMBEDDING), packed(_HEAD)


def adapter_sites(shape: DecoderConfig, decoder_module: str) -> list[dict[str, tuple[int, LinearShape]]]:
    """In the order of `decoder.SITES`, layer after layer: each module's first column, and its shape."""
    hidden, mlp = shape.hidden_size, shape.mlp_size
    queries, keys = shape.query_heads * shape.head_size, shape.kv_heads * shape.head_size
    sites = (
        {
            "self_attn.q_proj": (0, LinearShape(queries, hidden)),
            "self_attn.k_proj": (queries, LinearShape(keys, hidden)),
            "self_attn.v_proj": (queries + keys, LinearShape(keys, hidden)),
        },
        {"self_attn.o_proj": (0, LinearShape(hidden, queries))},
        {
            "mlp.gate_proj": (0, LinearShape(mlp, hidden)),
            "mlp.up_proj": (round_up(mlp, PANEL), LinearShape(mlp, hidden)),
        },
        {"mlp.down_proj": (0, LinearShape(hidden, mlp))},
    )
    return [
        {f"{decoder_module}.layers.{layer}.{module}": place for module, place in site.items()}
        for layer in range(shape.layers)
        for site in sites
    ]
