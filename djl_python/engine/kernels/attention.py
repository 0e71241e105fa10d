"""Attention over paged keys and values. Prefill and decode are the same code.

A task is one KV head against a span of one sequence's new tokens, with all the query heads that share it.
The softmax runs online over stretches that start at multiples of `STRETCH`, and values are summed block by
block. A masked position adds an exact zero, so a row gets the same bits in any span.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.activations import soft_cap
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers, allocate, give_back, round_up
from djl_python.engine.kernels.panels import ADD, OVERWRITE, address, multiply, narrow
from djl_python.engine.kernels.vectors import broadcast, exp, lane_max, lane_sum, load, maximum, store

BLOCK_TOKENS = 32
STRETCH = 8 * BLOCK_TOKENS
NO_WINDOW = 2**62
SPAN_ROWS = 48  # query rows that share one pass over the keys

# Below any real score, yet finite, so that a row which has seen only masked positions computes no inf - inf.
_NO_PEAK = -1e30


class Pages(NamedTuple):
    """The KV pool, as panels. Blocks come first, so memory is touched in the order that blocks are used."""

    keys: NDArray[Any]  # [blocks, layers, KV heads, BLOCK_TOKENS / PANEL, head size, PANEL tokens]
    values: NDArray[Any]  # [blocks, layers, KV heads, head size / PANEL, BLOCK_TOKENS, PANEL dimensions]

    @property
    def bytes_per_token(self) -> int:
        return (self.keys.strides[0] + self.values.strides[0]) // BLOCK_TOKENS

    def give_back(self, block: int) -> None:
        for pages in self:
            give_back(pages, block)


class Scratch(NamedTuple):
    """Each array is `[threads, rows, ...]`."""

    queries: Floats
    scores: Floats
    weighted: Floats  # the running sum of values
    totals: Floats  # the running sum of weights, lane by lane
    peaks: Floats  # the highest score so far


class SoftmaxOptions(NamedTuple):
    """What some models do to a softmax."""

    cap: float  # a score becomes `cap * tanh(score / cap)`, unless this is 0
    sinks: Floats  # for each query head, the score of a position that has no value; or empty
    slopes: Floats  # ALiBi: for each query head, what a score loses with each position of distance; or empty


def allocate_pages(blocks: int, layers: int, heads: int, head_size: int, is_float16: bool = False) -> Pages:
    dtype = np.uint16 if is_float16 else np.float32
    return Pages(
        allocate(blocks, layers, heads, BLOCK_TOKENS // PANEL, head_size, PANEL, dtype=dtype),
        allocate(blocks, layers, heads, round_up(head_size, PANEL) // PANEL, BLOCK_TOKENS, PANEL, dtype=dtype),
    )


def allocate_scratch(threads: int, group: int, head_size: int) -> Scratch:
    rows, width = max(SPAN_ROWS, group), round_up(head_size, PANEL)
    return Scratch(*(allocate(threads, rows, size) for size in (width, STRETCH, width, LANES, 1)))


def first_block_read(position: int, window: int) -> int:
    """By a token that sees `window` positions. Those before it in the same stretch are read too, and masked."""
    return max(0, position + 1 - window) // STRETCH * STRETCH // BLOCK_TOKENS


@kernel
def write_kv(pages: Pages, layer: int, head: int, table: Integers, position: int, key: Floats, value: Floats) -> None:
    block, slot = table[position // BLOCK_TOKENS], position % BLOCK_TOKENS
    keys, values = pages.keys[block, layer, head, slot // PANEL], pages.values[block, layer, head]
    for index in range(len(keys)):
        keys[index, slot % PANEL] = narrow(keys, key[index])
    for part in range(len(values)):
        source, target = value[part * PANEL :], values[part, slot]
        for index in range(PANEL):  # past the head's end these are padding, whose products nobody reads
            target[index] = narrow(values, source[index])


@kernel
def _adjust(scores: Floats, softmax: SoftmaxOptions, head: int, own: int) -> None:
    """`own` is the index that the query's own position has."""
    if softmax.cap:
        for index in range(0, len(scores), LANES):
            store(scores, index, soft_cap(load(scores, index), softmax.cap))
    if len(softmax.slopes):
        slope = softmax.slopes[head]
        for index in range(len(scores)):
            scores[index] += slope * np.float32(index - own)


@kernel
def _weigh(scores: Floats, first: int, end: int, peak: Floats, totals: Floats, weighted: Floats) -> None:
    """Turn one row's scores into weights, zero outside `first:end`, and rescale its sums to the new peak."""
    for index in range(min(first, len(scores))):
        scores[index] = -np.inf
    for index in range(max(end, 0), len(scores)):
        scores[index] = -np.inf
    highest = broadcast(peak[0])
    for index in range(0, len(scores), LANES):
        highest = maximum(load(scores, index), highest)
    new_peak = lane_max(highest)
    shrink = exp(broadcast(peak[0] - new_peak))
    peak[0] = new_peak
    total = load(totals, 0) * shrink
    for index in range(0, len(scores), LANES):
        weights = exp(load(scores, index) - new_peak)
        store(scores, index, weights)
        total = total + weights
    store(totals, 0, total)
    for index in range(0, len(weighted), LANES):
        store(weighted, index, load(weighted, index) * shrink)


@kernel
def attend(
    pages: Pages,
    layer: int,
    head: int,
    table: Integers,
    next_table: Integers,
    position: int,
    window: int,
    visible: int,
    softmax: SoftmaxOptions | None,
    group: int,
    inputs: Floats,
    outputs: Floats,
    scratch: Scratch,
    rank: int,
) -> None:
    """Attend for the tokens from `position` on. Rows of `inputs` begin with their scaled queries, head after head.

    A token sees the last `window` positions, its own included. In an encoder it sees the first `visible` too.
    `next_table` is that of the task that probably follows.
    """
    head_size, rows = pages.keys.shape[4], len(inputs) * group
    queries, scores, weighted = scratch.queries[rank, :rows], scratch.scores[rank, :rows], scratch.weighted[rank, :rows]
    totals, peaks = scratch.totals[rank], scratch.peaks[rank]
    for row in range(rows):
        query = inputs[row // group, (head * group + row % group) * head_size :]
        for index in range(head_size):
            queries[row, index] = query[index]
        for index in range(0, weighted.shape[1], LANES):
            store(weighted[row], index, broadcast(0.0))
        store(totals[row], 0, broadcast(0.0))
        peaks[row, 0] = _NO_PEAK
        if softmax is not None:  # noqa: SIM102 (Numba drops a branch by its own test only)
            if len(softmax.sinks):
                peaks[row, 0], totals[row, 0] = softmax.sinks[head * group + row % group], 1.0

    end = max(position + len(inputs), visible)
    for start in range(max(0, position + 1 - window) // STRETCH * STRETCH, end, STRETCH):
        length = min(STRETCH, end - start)
        # The key pass prefetches this stretch's values, and the value pass the next stretch's keys.
        following = table[(start + STRETCH) // BLOCK_TOKENS :] if start + STRETCH < end else next_table
        for offset in range(0, length, PANEL):
            block, part = table[(start + offset) // BLOCK_TOKENS], offset % BLOCK_TOKENS // PANEL
            upcoming = address(pages.values[block, layer, head]) + part * pages.keys.strides[3]
            multiply(queries, pages.keys[block, layer, head, part], 0, scores[:, offset:], OVERWRITE, upcoming)
        width = (length + LANES - 1) // LANES * LANES
        for row in range(rows):
            seen = max(position + row // group + 1, visible) - start
            if softmax is not None:
                _adjust(scores[row, :width], softmax, head * group + row % group, seen - 1)
            _weigh(scores[row, :width], seen - window, seen, peaks[row], totals[row], weighted[row])
        for offset in range(0, length, BLOCK_TOKENS):
            values = pages.values[table[(start + offset) // BLOCK_TOKENS], layer, head]
            later = following[min(offset // BLOCK_TOKENS, len(following) - 1)]
            for part in range(len(values)):
                upcoming = address(pages.keys[later, layer, head]) + part * values.strides[0]
                # Slots past the sequence's end hold another request's values, perhaps NaN: leave them out.
                filled = values[part, : length - offset]
                multiply(scores[:, offset:], filled, 0, weighted[:, part * PANEL :], ADD, upcoming)

    for row in range(rows):
        total = lane_sum(load(totals[row], 0))
        target = outputs[row // group, (head * group + row % group) * head_size :]
        for index in range(head_size):
            target[index] = weighted[row, index] / total
