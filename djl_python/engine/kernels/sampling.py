"""Sample tokens from rows of logits, without sorting the vocabulary.

Top-k, top-p and typical-p all keep the best candidates until their weights reach a target, so one search for a
cutoff serves all three. Candidates that tie at the cutoff are all kept.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import entry_point, kernel
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.thread_pool import PoolThread, join, phase
from djl_python.engine.kernels.vectors import (
    broadcast,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    store,
    where_bit,
    where_less,
)

# Rows are padded with -inf to a multiple of this. A group whose best score is too low is skipped whole.
GROUP = 64

# Columns of the settings, one row for each token to sample.
SOURCE, TEMPERATURE, TOP_K, TOP_P, MIN_P, TYPICAL_P, UNIFORM, IS_ADJUSTED, IS_MASKED, IS_FILTERED = range(10)


class Candidates(NamedTuple):
    """The tokens still in the running, in id order. Each array is `[threads, row width]`."""

    ids: Integers
    keys: Floats
    weights: Floats
    group_peaks: Floats


@kernel
def _find_peaks(scores: Floats, group_peaks: Floats) -> np.float32:
    peak = np.float32(-np.inf)
    for group in range(len(scores) // GROUP):
        highest = load(scores, group * GROUP)
        for index in range(LANES, GROUP, LANES):
            highest = maximum(load(scores, group * GROUP + index), highest)
        group_peaks[group] = lane_max(highest)
        peak = max(peak, group_peaks[group])
    return peak


@kernel
def _log_sum_exp(logits: Floats, peak: np.float32) -> float:
    """NaN if any logit is NaN or +inf, or if all are -inf."""
    total = broadcast(0.0)
    for index in range(0, len(logits), LANES):
        total = total + exp(load(logits, index) - peak)
    return float(peak + math.log(np.float64(lane_sum(total))))


@kernel
def _weight_from(keys: Floats, weights: Floats, count: int, cutoff: np.float32) -> np.float32:
    whole = count - count % LANES
    sums = broadcast(0.0)
    for index in range(0, whole, LANES):
        sums = sums + where_less(load(keys, index), cutoff, 0.0, load(weights, index))
    total: np.float32 = lane_sum(sums)
    for index in range(whole, count):
        if keys[index] >= cutoff:
            total += weights[index]
    return total


@kernel
def _float_at(rank: int) -> np.float32:
    """Number the floats in rising order, with zero at 0 and the infinities at ±0x7F800000."""
    return np.uint32(rank if rank >= 0 else 0x80000000 - rank).view(np.float32)


@kernel
def _find_cutoff(keys: Floats, weights: Floats, count: int, target: float) -> np.float32:
    """The highest key at and above which the weights reach `target`, by bisection over all floats."""
    enough, too_high = -0x7F800000, 0x7F800000
    while too_high - enough > 1:
        middle = (enough + too_high) // 2
        weight = _weight_from(keys, weights, count, _float_at(middle))
        if weight >= target and weight > 0:
            enough = middle
        else:
            too_high = middle
    return _float_at(enough)


@kernel
def _keep_best(ids: Integers, keys: Floats, weights: Floats, count: int, target: float) -> int:
    cutoff, kept = _find_cutoff(keys, weights, count, target), 0
    for index in range(count):
        if keys[index] >= cutoff:
            ids[kept], keys[kept], weights[kept] = ids[index], keys[index], weights[index]
            kept += 1
    return kept


@kernel
def _total(weights: Floats, count: int) -> float:
    total = 0.0
    for index in range(count):
        total += weights[index]
    return total


@kernel
def _rank_by_typicality(keys: Floats, weights: Floats, count: int) -> None:
    """Replace log weights by how close each is to their mean, which is how close its surprise is to the entropy."""
    mean = 0.0
    for index in range(count):
        if weights[index] > 0:
            mean += weights[index] * keys[index]
    mean /= _total(weights, count)
    for index in range(count):
        keys[index] = -abs(keys[index] - mean)


@kernel
def _mask(scores: Floats, allowed: NDArray[np.uint8], target: Floats) -> None:
    for index in range(0, len(scores), LANES):
        bits = np.int64(allowed[index // 8])
        if LANES == 16:
            bits |= np.int64(allowed[index // 8 + 1]) << 8
        store(target, index, where_bit(bits, load(scores, index), -np.inf))


@kernel
def _keep_only(
    scores: Floats, ids: Integers, spare: Floats, peak: np.float32, temperature: float, total: float
) -> None:
    """Turn `scores` into the logprobs of the distribution that is sampled from."""
    normalizer = math.log(total)
    for index in range(len(ids)):
        spare[index] = (scores[ids[index]] - peak) / temperature - normalizer
    for index in range(0, len(scores), LANES):
        store(scores, index, broadcast(-np.inf))
    for index in range(len(ids)):
        scores[ids[index]] = spare[index]


@kernel
def _sample_row(
    scores: Floats, peak: np.float32, settings: NDArray[np.float64], candidates: Candidates, rank: int
) -> int:
    ids, keys, weights = candidates.ids[rank], candidates.keys[rank], candidates.weights[rank]
    group_peaks, groups = candidates.group_peaks[rank], len(scores) // GROUP
    temperature, top_k = settings[TEMPERATURE], settings[TOP_K]

    floor = peak
    if temperature > 0:
        # Tokens below e**-87 of the best have a weight of zero in float32.
        floor = np.float32(peak + temperature * (math.log(settings[MIN_P]) if settings[MIN_P] > 0 else -87.0))
        if 0 < top_k <= groups:
            # The k best groups hold k tokens at least as good as the k-th group's peak.
            for group in range(groups):
                weights[group] = 1.0
            floor = max(floor, _find_cutoff(group_peaks, weights, groups, top_k))
    count = 0
    for group in range(groups):
        if group_peaks[group] >= floor:
            for token in range(group * GROUP, (group + 1) * GROUP):
                if scores[token] >= floor and scores[token] > -np.inf:
                    ids[count], keys[count], weights[count] = token, scores[token], 1.0
                    count += 1
    if count == 0:
        return -1
    if temperature == 0:
        return int(ids[0])

    if 0 < top_k < count:
        count = _keep_best(ids, keys, weights, count, top_k)
    for index in range(count):
        keys[index] = (keys[index] - peak) / temperature
    for index in range(0, count, LANES):
        store(weights, index, exp(load(keys, index)))
    if settings[TOP_P] < 1:
        count = _keep_best(ids, keys, weights, count, settings[TOP_P] * _total(weights, count))
    if settings[TYPICAL_P] < 1:
        _rank_by_typicality(keys, weights, count)
        count = _keep_best(ids, keys, weights, count, settings[TYPICAL_P] * _total(weights, count))

    total = _total(weights, count)
    if settings[IS_FILTERED]:
        _keep_only(scores, ids[:count], keys, peak, temperature, total)
    left = settings[UNIFORM] * total
    for index in range(count):
        left -= weights[index]
        if left < 0:
            return int(ids[index])
    return int(ids[count - 1])


@entry_point
def sample(
    thread: PoolThread,
    logits: Floats,
    adjusted: Floats,
    masks: NDArray[np.uint8],
    settings: NDArray[np.float64],
    candidates: Candidates,
    tokens: Integers,
    normalizers: NDArray[np.float64],
) -> None:
    """Sample from each row of `logits`, or of `adjusted` where the settings say so; -1 if nothing can be sampled.

    A row's logits minus its normalizer are its logprobs. For a filtered row that holds of `adjusted` instead.
    """
    group_peaks = candidates.group_peaks[thread.rank]
    for row in phase(thread, len(tokens)):
        scores = logits[int(settings[row, SOURCE])]
        peak = _find_peaks(scores, group_peaks)
        normalizers[row] = _log_sum_exp(scores, peak)
        if settings[row, IS_MASKED]:
            _mask(adjusted[row] if settings[row, IS_ADJUSTED] else scores, masks[row], adjusted[row])
        if settings[row, IS_ADJUSTED] or settings[row, IS_MASKED]:
            scores = adjusted[row]
            peak = _find_peaks(scores, group_peaks)
        is_sound = math.isfinite(normalizers[row]) and math.isfinite(peak)
        tokens[row] = _sample_row(scores, peak, settings[row], candidates, thread.rank) if is_sound else -1
        if settings[row, IS_FILTERED]:
            normalizers[row] = 0.0 if settings[row, TEMPERATURE] else _log_sum_exp(scores, peak)
    join(thread)
