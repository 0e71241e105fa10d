"""Rotary positions, with the scalings that do not depend on a sequence's length."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.memory import Integers
from djl_python.engine.models.config import FULL, Config
from djl_python.engine.models.description import Rope
from protocol.errors import shorten

_SCALINGS = "default", "linear", "llama3", "yarn", "longrope", "proportional"
_OPTIONS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
    *("original_max_position_embeddings", "max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "short_factor", "long_factor"),
    "frequency_divisors",  # as which a GGUF file has the scalings llama3 and proportional
)


def rope_options(config: Config, *also_known: str) -> dict[str, Any]:
    """Older files keep some beside the scaling rule, and newer ones inside it."""
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    newer = config.get("rope_parameters")
    rope |= config.get("rope_scaling") or newer or {}
    if trained := config.get("original_max_position_embeddings"):  # this one wins from outside
        rope["original_max_position_embeddings"] = trained
    if any(isinstance(value, dict) for value in rope.values()):
        raise Unsupported("the kernels do not cover RoPE that differs by the type of layer in this family")
    config.inside("rope_parameters", rope, _OPTIONS + also_known)
    return rope


def rope_options_for(config: Config, layer_type: str, theta: float) -> dict[str, Any]:
    """In a family where each type of layer has its own. An older file's scaling is for the full layers."""
    by_type, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not all(isinstance(value, dict) for value in by_type.values()):
        raise config.refusal("rope_parameters")
    rope = {"rope_theta": theta, **by_type.get(layer_type, {}), **(scaling if layer_type == FULL else {})}
    config.inside("rope_parameters", rope, _OPTIONS)
    return rope


def read_rope(
    config: Config, options: dict[str, Any] | None = None, head_size: int = 0, may_be_partial: bool = False
) -> Rope:
    rope, head_size = rope_options(config) if options is None else options, head_size or config.head_size
    scaling, share = scaling_of(rope), rope.get("partial_rotary_factor", 1)
    if scaling not in _SCALINGS:
        raise Unsupported(f"the kernels do not cover the RoPE scaling {shorten(repr(scaling))}")
    width = head_size if scaling == "proportional" else int(head_size * share)
    if width > head_size:
        raise Unsupported("the kernels do not cover RoPE that is wider than a head")
    if width % 2 or (width != head_size and not may_be_partial):
        raise Unsupported("the kernels do not cover partial RoPE of this width, or in this family")
    return _scale(config, scaling, rope, width)


def read_mrope(
    config: Config, usual_sections: tuple[int, ...], is_interleaved: bool, may_be_partial: bool = False
) -> Rope:
    """Qwen's. Its sections say how many frequencies follow each of an image's three axes. For text they all agree."""
    options = rope_options(config, "mrope_section", "mrope_interleaved")
    scaling = {"rope_type": "default"} if scaling_of(options) == "mrope" else {}
    rope = read_rope(config, options | scaling, may_be_partial=may_be_partial)
    sections, indices = options.get("mrope_section", usual_sections)[:3], range(len(rope.frequencies))
    if is_interleaved:
        return replace(rope, axes=tuple(index % 3 * (index < 3 * sections[index % 3]) for index in indices))
    return replace(rope, axes=tuple((index >= sections[0]) + (index >= sum(sections[:2])) for index in indices))


def scaling_of(rope: dict[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def pairs_to_halves(heads: int, head_size: int, rotated: slice) -> Integers:
    """An order of outputs. With it, a model that rotates neighbours within `rotated` rotates halves, as we do."""
    order = np.arange(heads * head_size).reshape(heads, head_size)
    order[:, rotated] = np.hstack([order[:, rotated][:, 0::2], order[:, rotated][:, 1::2]])
    return order.ravel()


def _scale(config: Config, scaling: str, rope: dict[str, Any], head_size: int) -> Rope:
    context = config.size("max_position_embeddings")
    theta = rope.get("rope_theta", 10000.0)
    # Rounded to float32 before the division, as in the code that the models were trained with.
    periods = (theta ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size).astype(np.float64)).astype(
        np.float32
    )
    plain = (1 / periods).astype(np.float64) / rope.get("frequency_divisors", 1)
    trained = rope.get("original_max_position_embeddings") or context
    factor = rope.get("factor") or context / trained

    # Most scalings slow each frequency by `factor`, to a degree between 0 and 1.
    slowed, scale = np.full_like(plain, scaling in ("linear", "proportional")), 1.0
    if scaling == "llama3":
        turns = plain * trained / (2 * math.pi)
        slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    elif scaling == "yarn":
        slowed, scale = _yarn_ramp(rope, head_size, theta, trained), _yarn_scale(rope, factor)
        context = max(context, int(trained * factor))
    elif scaling == "proportional":
        plain[int(rope.get("partial_rotary_factor", 1) * head_size // 2) :] = 0
    elif scaling == "longrope":
        plain /= _longrope_factors(config, rope, trained)
        scale = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), trained))
    slowed = slowed.clip(0, 1)
    return Rope(tuple((plain * (1 - slowed + slowed / factor)).tolist()), float(scale), context)


def _longrope_factors(config: Config, rope: dict[str, Any], trained: int) -> Any:
    """transformers switches when a sequence passes `trained`, which no cache can follow. We choose once."""
    if (config.options.max_model_len or config["max_position_embeddings"]) <= trained:
        return rope["short_factor"]
    if not config.options.needs_kernels:  # short sequences would get other tokens, so that takes the user's word
        raise Unsupported(
            f"LongRoPE changes its factors at {trained} tokens, and the kernels cannot. Set option.max_model_len="
            f"{trained} for the short factors, or option.runner=kernels for the long ones throughout"
        )
    return rope["long_factor"]


def _yarn_ramp(rope: dict[str, Any], head_size: int, theta: float, trained: int) -> Any:
    """From 0 for pairs that turn `beta_fast` times in the trained context, to 1 for those that turn `beta_slow`."""
    first, last = (
        head_size / 2 * math.log(trained / (2 * math.pi * turns), theta)
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return (np.arange(head_size // 2) - first) / (last - first or 0.001)


def yarn_boost(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_scale(rope: dict[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_boost(factor, rope["mscale"]) / yarn_boost(factor, rope["mscale_all_dim"])
    return yarn_boost(factor)
