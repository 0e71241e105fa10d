"""Attention over paged keys and values. Prefill and decode are the same code.

A task is one KV head against a span of one sequence's new tokens, with all the query heads that share it.
The softmax runs online over stretches that start at multiples of `STRETCH`, and values are summed block by
block. A masked position adds an exact zero, so a row gets the same bits in any span.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.activations import soft_cap
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers, allocate, round_up
from djl_python.engine.kernels.pages import BLOCK_TOKENS, Pages
from djl_python.engine.kernels.panels import ADD, OVERWRITE, ZERO, address, if_int8, multiply, prefetch
from djl_python.engine.kernels.quantization import RotatedInputs, encode_rotated
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES
from djl_python.engine.kernels.vectors import Vector, broadcast, exp, lane_max, lane_sum, load, maximum, store

STRETCH = 8 * BLOCK_TOKENS
NO_WINDOW = 2**62
SPAN_ROWS = 48  # query rows that share one pass over the keys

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


class Scratch(NamedTuple):
    """Each array is `[threads, rows, ...]`."""

    queries: Floats
    scores: Floats
    weighted: Floats  # the running sum of values
    totals: Floats  # the running sum of weights, lane by lane
    peaks: Floats  # the highest score so far
    codes: NDArray[np.int8]  # the queries, for keys of int8


class Span(NamedTuple):
    """Some tokens of one sequence, for one KV head. A row is one token's query head."""

    layer: int
    head: int
    group: int  # query heads that share it
    table: Integers
    position: int  # of the first token
    end: int  # of the positions that any of them sees


class Upcoming(NamedTuple):
    """The keys or the values that a pass fetches for a later one."""

    first: int  # their address in block 0
    stride: int
    table: Integers
    start: int  # a position


def allocate_scratch(threads: int, group: int, head_size: int) -> Scratch:
    rows, groups = max(SPAN_ROWS, group), -(-head_size // GROUP)
    widths = groups * GROUP + LANES, STRETCH, round_up(head_size, PANEL), LANES, 1
    codes = allocate(threads, rows, groups, GROUP_BYTES, dtype=np.int8)
    return Scratch(*(allocate(threads, rows, width) for width in widths), codes)  # type: ignore[call-arg]


def first_block_read(position: int, window: int) -> int:
    """By a token that sees `window` positions. Those before it in the same stretch are read too, and masked."""
    return max(0, position + 1 - window) // STRETCH * STRETCH // BLOCK_TOKENS


@kernel
def keys_from(pages: Pages, span: Span, table: Integers, start: int) -> Upcoming:
    return Upcoming(address(pages.keys[0, span.layer, span.head]), pages.keys.strides[0], table, start)


@kernel
def values_from(pages: Pages, span: Span, start: int) -> Upcoming:
    return Upcoming(address(pages.values[0, span.layer, span.head]), pages.values.strides[0], span.table, start)


@kernel
def _block_at(upcoming: Upcoming, offset: int) -> int:
    return int(upcoming.table[min((upcoming.start + offset) // BLOCK_TOKENS, len(upcoming.table) - 1)])


@kernel
def gather_queries(pages: Pages, span: Span, inputs: Floats, scratch: Scratch, rank: int) -> None:
    """Rows of `inputs` begin with their scaled queries, head after head."""
    for token in range(len(inputs)):
        for member in range(span.group):
            row, query = (
                token * span.group + member,
                inputs[token, (span.head * span.group + member) * pages.head_size :],
            )
            target = scratch.queries[rank, row]
            for index in range(pages.head_size):
                target[index] = query[index]
            if if_int8(pages.keys, True, False):
                encode_rotated(RotatedInputs(scratch.codes.shape[2]), target, scratch.codes[rank], row)


@kernel
def score(
    pages: Pages, span: Span, start: int, scratch: Scratch, rank: int, scores: Floats, upcoming: Upcoming
) -> None:
    """The gathered queries times the keys of one stretch."""
    queries = if_int8(pages.keys, scratch.codes[rank, : len(scores)], scratch.queries[rank, : len(scores)])
    for offset in range(0, min(STRETCH, span.end - start), PANEL):
        block, part = span.table[(start + offset) // BLOCK_TOKENS], offset % BLOCK_TOKENS // PANEL
        scales = address(pages.scales[block, span.layer, span.head]) + 4 * PANEL * part
        if if_int8(pages.keys, True, False):
            later = span.table[min((start + offset) // BLOCK_TOKENS + 2, len(span.table) - 1)]
            for line in range(0, 8 * BLOCK_TOKENS, 64):
                prefetch(address(pages.scales[later, span.layer, span.head]) + line)
        fetched = upcoming.first + _block_at(upcoming, offset) * upcoming.stride + part * pages.keys.strides[3]
        multiply(
            queries, pages.keys[block, span.layer, span.head, part], scales, scores[:, offset:], OVERWRITE, fetched
        )


@kernel
def mask(scores: Floats, spec: AttentionSpec, softmax: SoftmaxOptions, head: int, own: int, end: int) -> np.float32:
    """Finish one row's scores, and return the highest. `own` and `end` count from the stretch's start."""
    if softmax.cap:
        for index in range(0, len(scores), LANES):
            store(scores, index, soft_cap(load(scores, index), softmax.cap))
    if len(softmax.slopes):
        slope = softmax.slopes[head]
        for index in range(len(scores)):
            scores[index] += slope * np.float32(index - own)
    for index in range(min(own + 1 - spec.window, len(scores))):
        scores[index] = -np.inf
    for index in range(max(min(own + 1 + spec.ahead, end), 0), len(scores)):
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
def sum_values(
    pages: Pages, span: Span, start: int, weights: Floats, spare: Floats, sums: Floats, apart: int, upcoming: Upcoming
) -> None:
    """Add the weighted values of one stretch to `sums`. Or write each block's own, so many columns `apart`."""
    length = min(STRETCH, span.end - start)
    for offset in range(0, length, BLOCK_TOKENS):
        block = span.table[(start + offset) // BLOCK_TOKENS]
        values, scales = pages.values[block, span.layer, span.head], pages.scales[block, span.layer, span.head]
        for row in range(if_int8(pages.keys, len(weights), 0)):
            for index in range(0, BLOCK_TOKENS, LANES):
                scaled = load(weights[row], offset + index) * load(scales, BLOCK_TOKENS + index)
                store(spare[row], offset + index, scaled)
        inputs, fetched = (
            if_int8(pages.keys, spare, weights),
            upcoming.first + _block_at(upcoming, offset) * upcoming.stride,
        )
        for part in range(len(values)):
            # Slots past the sequence's end hold another request's values, perhaps NaN: leave them out.
            filled, target = values[part, : length - offset], sums[:, offset // BLOCK_TOKENS * apart + part * PANEL :]
            multiply(
                inputs[:, offset:], filled, 0, target, OVERWRITE if apart else ADD, fetched + part * values.strides[0]
            )


@kernel
def divide(totals: Floats, weighted: Floats, target: Floats, size: int) -> None:
    total = lane_sum(load(totals, 0))
    for index in range(size):
        target[index] = weighted[index] / total


@kernel
def attend(
    pages: Pages,
    spec: AttentionSpec,
    softmax: SoftmaxOptions,
    span: Span,
    next_table: Integers,
    inputs: Floats,
    outputs: Floats,
    scratch: Scratch,
    rank: int,
) -> None:
    """`next_table` is that of the task that probably follows."""
    rows, first_head = len(inputs) * span.group, span.head * span.group
    scores, weighted = scratch.scores[rank, :rows, :STRETCH], scratch.weighted[rank, :rows]
    totals, peaks = scratch.totals[rank], scratch.peaks[rank]
    gather_queries(pages, span, inputs, scratch, rank)
    for token in range(len(inputs)):
        for member in range(span.group):
            peaks[token * span.group + member, 0] = first_peak(softmax, first_head + member)
            clear_sums(softmax, totals[token * span.group + member], weighted[token * span.group + member])

    for start in range(max(0, span.position + 1 - spec.window) // STRETCH * STRETCH, span.end, STRETCH):
        # The key pass prefetches this stretch's values, and the value pass the next stretch's keys.
        score(pages, span, start, scratch, rank, scores, values_from(pages, span, start))
        width = (min(STRETCH, span.end - start) + LANES - 1) // LANES * LANES
        for token in range(len(inputs)):
            for member in range(span.group):
                row, own = token * span.group + member, span.position + token - start
                highest = mask(
                    scratch.scores[rank, row, :width], spec, softmax, first_head + member, own, span.end - start
                )
                peak = max(peaks[row, 0], highest)
                shrink_sums(peaks[row, 0], peak, totals[row], weighted[row])
                peaks[row, 0] = peak
        for row in range(rows):
            store(totals[row], 0, weigh(scratch.scores[rank, row, :width], peaks[row, 0], load(totals[row], 0)))
        is_last = start + STRETCH >= span.end
        upcoming = keys_from(pages, span, next_table if is_last else span.table, 0 if is_last else start + STRETCH)
        sum_values(pages, span, start, scores, scores, weighted[:, 0:], ZERO, upcoming)

    for token in range(len(inputs)):
        for member in range(span.group):
            row, target = token * span.group + member, outputs[token, (first_head + member) * pages.head_size :]
            divide(totals[row], weighted[row], target, pages.head_size)
