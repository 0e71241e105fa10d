"""The nonlinearities, a vector at a time."""

import math
from typing import NamedTuple

from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.vectors import Vector, exp, fma, maximum, where_less

IDENTITY, SILU, GELU, GELU_TANH, RELU, RELU_SQUARED, SIGMOID, CLAMPED_SILU, QUICK_GELU = range(9)

_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


class Activation(NamedTuple):
    kind: int
    gated_width: int = 0  # of the gate, if there is one
    # Of CLAMPED_SILU, which is gpt-oss's.
    slope: float = 0.0
    limit: float = 0.0


@kernel
def _inverse_sigmoid(x: Vector) -> Vector:
    return 1.0 + exp(0.0 - maximum(x, -88.0))


@kernel
def _gelu(x: Vector) -> Vector:
    """x times the normal distribution up to x, by formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 / 2**0.5, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * series * t * exp(-0.5 * x * x)
    return x * where_less(x, 0.0, tail, 1.0 - tail)


@kernel
def clamp(x: Vector, limit: float) -> Vector:
    """To between `-limit` and `limit`. NaN stays NaN."""
    return maximum(-limit, where_less(limit, x, limit, x))


@kernel
def soft_cap(x: Vector, cap: float) -> Vector:
    """`cap * tanh(x / cap)`."""
    falling = exp(maximum(x, 0.0 - x) * (-2.0 / cap))
    size = (1.0 - falling) / (1.0 + falling) * cap
    return where_less(x, 0.0, 0.0 - size, size)


@kernel
def activate(kind: int, x: Vector) -> Vector:
    if kind == SILU:
        return x / _inverse_sigmoid(x)
    if kind == GELU:
        return _gelu(x)
    if kind == GELU_TANH:
        return x / _inverse_sigmoid(x * fma(x * x, 0.044715 * _TANH_SLOPE, _TANH_SLOPE))
    if kind == QUICK_GELU:
        return x / _inverse_sigmoid(x * 1.702)
    if kind == RELU:
        return maximum(0.0, x)
    if kind == RELU_SQUARED:
        return maximum(0.0, x) * x
    return 1.0 / _inverse_sigmoid(x) if kind == SIGMOID else x


@kernel
def activate_gated(activation: Activation, gate: Vector, up: Vector) -> Vector:
    if activation.kind != CLAMPED_SILU:
        return activate(activation.kind, gate) * up
    gate = where_less(activation.limit, gate, activation.limit, gate)
    return gate / _inverse_sigmoid(gate * activation.slope) * (clamp(up, activation.limit) + 1.0)
