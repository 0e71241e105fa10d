"""Attention over paged keys and values. Prefill and decode are the same code.

A task is one KV head against a span of one sequence's new tokens, with all the query heads that share it.
The softmax runs online over stretches that start at multiples of `STRETCH`, and values are summed block by
block. A masked position adds an exact zero, so a row gets the same bits in any span.
"""

from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.activations import soft_cap
from djl_python.engine.kernels.closures import call
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.page_products import KEYS, VALUES, PageProducts, QuerySpan, Scratch, Upcoming
from djl_python.engine.kernels.pages import BLOCK_TOKENS, STRETCH
from djl_python.engine.kernels.panels import address
from djl_python.engine.kernels.vectors import Vector, broadcast, exp, lane_max, lane_sum, load, maximum, store

NO_WINDOW = 2**62

# Below any real score, yet finite, so that a row which has seen only masked positions computes no inf - inf.
NO_PEAK = np.float32(-1e30)


class AttentionSpec(NamedTuple):
    """How one layer attends."""

    layer: int  # of the pages
    query_heads: int
    window: int  # a token sees so many positions, up to its own
    ahead: int = 0  # and in an encoder so many after it


class SoftmaxOptions(NamedTuple):
    """What some models do to a softmax."""

    cap: float  # a score becomes `cap * tanh(score / cap)`, unless this is 0
    sinks: Floats  # for each query head, the score of a position that has no value; or empty
    slopes: Floats  # ALiBi: for each query head, what a score loses with each position of distance; or empty
    # T5's: for each query head, what a score gains by its key's offset, from -reach to reach; or no rows.
    biases: Floats = np.zeros((0, 0), np.float32)


def first_block_read(position: int, window: int) -> int:
    """By a token that sees `window` positions. Those before it in the same stretch are read too, and masked."""
    return max(0, position + 1 - window) // STRETCH * STRETCH // BLOCK_TOKENS


@kernel
def mask(scores: Floats, window: int, softmax: SoftmaxOptions, span: QuerySpan, row: int, start: int) -> np.float32:
    """Finish one row's scores over the stretch from `start` on, and return the highest."""
    head, own = span.head * span.group + row % span.group, span.position + row // span.group - start
    if softmax.cap:
        for index in range(0, len(scores), LANES):
            store(scores, index, soft_cap(load(scores, index), softmax.cap))
    if len(softmax.slopes):
        slope = softmax.slopes[head]
        for index in range(len(scores)):
            scores[index] += slope * np.float32(index - own)
    if len(softmax.biases):
        biases, reach = softmax.biases[head], softmax.biases.shape[1] // 2
        for index in range(len(scores)):
            scores[index] += biases[reach + min(max(index - own, -reach), reach)]
    for index in range(min(own + 1 - window, len(scores))):
        scores[index] = -np.inf
    for index in range(max(min(own + 1 + span.ahead, span.end - start), 0), len(scores)):
        scores[index] = -np.inf
    highest = broadcast(NO_PEAK)
    for index in range(0, len(scores), LANES):
        highest = maximum(load(scores, index), highest)
    peak: np.float32 = lane_max(highest)
    return peak


@kernel
def first_peak(softmax: SoftmaxOptions, head: int) -> np.float32:
    return np.float32(softmax.sinks[head]) if len(softmax.sinks) else NO_PEAK


@kernel
def clear_sums(softmax: SoftmaxOptions, totals: Floats, weighted: Floats) -> None:
    store(totals, 0, broadcast(0.0))
    totals[0] = len(softmax.sinks) > 0
    for index in range(0, len(weighted), LANES):
        store(weighted, index, broadcast(0.0))


@kernel
def shrink_sums(old_peak: np.float32, new_peak: np.float32, totals: Floats, weighted: Floats) -> None:
    if new_peak != old_peak:
        shrink = exp(broadcast(old_peak - new_peak))
        store(totals, 0, load(totals, 0) * shrink)
        for index in range(0, len(weighted), LANES):
            store(weighted, index, load(weighted, index) * shrink)


@kernel
def weigh(scores: Floats, peak: np.float32, total: Vector) -> Vector:
    """Turn scores into weights, and add those to `total`."""
    for index in range(0, len(scores), LANES):
        weights = exp(load(scores, index) - peak)
        store(scores, index, weights)
        total = total + weights
    return total


@kernel
def divide(totals: Floats, weighted: Floats, target: Floats, size: int) -> None:
    total = lane_sum(load(totals, 0))
    for index in range(size):
        target[index] = weighted[index] / total


@kernel
def attend(
    pages: PageProducts,
    spec: AttentionSpec,
    softmax: SoftmaxOptions,
    span: QuerySpan,
    next_table: Integers,
    inputs: Floats,
    outputs: Floats,
    scratch: Scratch,
    rank: int,
) -> None:
    """`next_table` is that of the task that probably follows."""
    rows, first_head = len(inputs) * span.group, span.head * span.group
    scores, weighted = scratch.scores[rank, :rows], scratch.weighted[rank, :rows]
    totals, peaks = scratch.totals[rank], scratch.peaks[rank]
    call(address(pages.gather_queries), (span, inputs, scratch, rank))
    for token in range(len(inputs)):
        for member in range(span.group):
            peaks[token * span.group + member, 0] = first_peak(softmax, first_head + member)
            clear_sums(softmax, totals[token * span.group + member], weighted[token * span.group + member])

    for start in range(max(0, span.position + 1 - spec.window) // STRETCH * STRETCH, span.end, STRETCH):
        # The key pass prefetches this stretch's values, and the value pass the next stretch's keys.
        call(address(pages.score), (span, start, scratch, rank, scores, Upcoming(VALUES, span.table, start)))
        width = (min(STRETCH, span.end - start) + LANES - 1) // LANES * LANES
        for row in range(rows):
            peak = max(peaks[row, 0], mask(scores[row, :width], spec.window, softmax, span, row, start))
            shrink_sums(peaks[row, 0], peak, totals[row], weighted[row])
            peaks[row, 0] = peak
        for row in range(rows):
            store(totals[row], 0, weigh(scores[row, :width], peaks[row, 0], load(totals[row], 0)))
        is_last = start + STRETCH >= span.end
        upcoming = Upcoming(KEYS, next_table if is_last else span.table, 0 if is_last else start + STRETCH)
        call(address(pages.sum_values), (span, start, scores, scores, weighted, 0, upcoming))

    for token in range(len(inputs)):
        for member in range(span.group):
            row, target = token * span.group + member, outputs[token, (first_head + member) * pages.head_size :]
            divide(totals[row], weighted[row], target, pages.head_size)
