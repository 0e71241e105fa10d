"""Rotary frequencies, for the scalings that do not depend on a sequence's length."""

import math
from typing import Any

import numpy as np

from djl_python.engine.kernels.memory import Floats

SCALINGS = "default", "linear", "llama3", "yarn"


def rotary_frequencies(scaling: str, rope: dict[str, Any], head_size: int, context: int) -> tuple[Floats, float, int]:
    """Radians per position for each pair of dimensions, the factor on sines and cosines, and the usable context."""
    theta = rope.get("rope_theta", 10000.0)
    # Rounded to float32 before the division, as in the code that the models were trained with.
    periods = (theta ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size).astype(np.float64)).astype(
        np.float32
    )
    plain = (1 / periods).astype(np.float64)
    trained = rope.get("original_max_position_embeddings") or context
    factor = rope.get("factor") or context / trained

    # Every scaling slows each frequency by `factor`, to a degree between 0 and 1.
    slowed, scale = np.full_like(plain, scaling == "linear"), 1.0
    if scaling == "llama3":
        turns = plain * trained / (2 * math.pi)
        slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    elif scaling == "yarn":
        slowed, scale = _yarn_ramp(rope, head_size, theta, trained), _yarn_scale(rope, factor)
        context = max(context, int(trained * factor))
    slowed = slowed.clip(0, 1)
    return (plain * (1 - slowed + slowed / factor)).astype(np.float32), scale, context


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


def _yarn_scale(rope: dict[str, Any], factor: float) -> float:
    def boost(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return boost(rope["mscale"]) / boost(rope["mscale_all_dim"])
    return boost(1)
