"""RMS norm and LayerNorm, of one run of a row."""

import math

import numpy as np

from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.vectors import broadcast, fma, lane_sum, load


@kernel
def _inverse_deviation(source: Floats, size: int, mean: np.float32, epsilon: float) -> np.float32:
    whole, squares = size - size % LANES, broadcast(0.0)
    for index in range(0, whole, LANES):
        squares = fma(load(source, index) - mean, load(source, index) - mean, squares)
    total = lane_sum(squares)
    for index in range(whole, size):
        total += (source[index] - mean) * (source[index] - mean)
    return np.float32(1.0 / math.sqrt(total / size + epsilon))


@kernel
def rms_norm(source: Floats, weight: Floats, epsilon: float, target: Floats) -> None:
    scale = _inverse_deviation(source, len(weight), np.float32(0), epsilon)
    for index in range(len(weight)):
        target[index] = source[index] * scale * weight[index]


@kernel
def layer_norm(source: Floats, weight: Floats, bias: Floats, epsilon: float, target: Floats) -> None:
    size = len(weight)
    whole, sums = size - size % LANES, broadcast(0.0)
    for index in range(0, whole, LANES):
        sums = sums + load(source, index)
    total = lane_sum(sums)
    for index in range(whole, size):
        total += source[index]
    mean = np.float32(total / size)
    scale = _inverse_deviation(source, size, mean, epsilon)
    for index in range(size):
        target[index] = (source[index] - mean) * scale * weight[index] + bias[index]
