"""Attention's two products, over one stretch of positions. Only they depend on the type of the pages."""

from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from djl_python.engine.kernels.closures import bind
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers, allocate, round_up
from djl_python.engine.kernels.pages import BLOCK_TOKENS, STRETCH, Pages
from djl_python.engine.kernels.panels import ADD, OVERWRITE, address, if_int8, multiply, prefetch
from djl_python.engine.kernels.quantization import RotatedInputs, encode_rotated
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES
from djl_python.engine.kernels.vectors import load, store

SPAN_ROWS = 48  # query rows that share one pass over the keys
KEYS, VALUES = 0, 1


class Scratch(NamedTuple):
    """Each array is `[threads, rows, ...]`."""

    queries: Floats
    scores: Floats
    weighted: Floats  # the running sum of values
    totals: Floats  # the running sum of weights, lane by lane
    peaks: Floats  # the highest score so far
    codes: NDArray[np.int8]  # the queries, for keys of int8


class QuerySpan(NamedTuple):
    """Some tokens of one sequence, for one KV head. A row is one token's query head."""

    layer: int
    head: int
    group: int  # query heads that share it
    table: Integers
    position: int  # of the first token
    end: int  # of the positions that any of them sees
    ahead: int  # each sees so many after its own


class Upcoming(NamedTuple):
    """What a product fetches for a later one."""

    kind: int  # KEYS or VALUES
    table: Integers
    start: int  # a position


class PageProducts(NamedTuple):
    """Closures of the kernels below. Its type is the same for all pages, so its callers are compiled once."""

    gather_queries: Integers
    score: Integers
    sum_values: Integers
    heads: int
    head_size: int

    @classmethod
    def over(cls, pages: Pages) -> "PageProducts":
        rows, number = types.float32[:, :], types.int64
        return cls(
            bind(_gather_queries, pages, (_SPAN, rows, _SCRATCH, number)),
            bind(_score, pages, (_SPAN, number, _SCRATCH, number, rows, _UPCOMING)),
            bind(_sum_values, pages, (_SPAN, number, rows, rows, rows, number, _UPCOMING)),
            pages.keys.shape[2],
            pages.head_size,
        )


def allocate_scratch(threads: int, group: int, head_size: int) -> Scratch:
    rows, groups = max(SPAN_ROWS, group), -(-head_size // GROUP)
    widths = groups * GROUP + LANES, STRETCH, round_up(head_size, PANEL), LANES, 1
    codes = allocate(threads, rows, groups, GROUP_BYTES, dtype=np.int8)
    return Scratch(*(allocate(threads, rows, width) for width in widths), codes)  # type: ignore[call-arg]


_TABLE = np.zeros(0, np.int64)
_SPAN, _UPCOMING, _SCRATCH = map(
    numba.typeof, (QuerySpan(0, 0, 0, _TABLE, 0, 0, 0), Upcoming(0, _TABLE, 0), allocate_scratch(1, 1, 1))
)


@kernel
def _locate(pages: Pages, span: QuerySpan, upcoming: Upcoming, offset: int) -> int:
    block = upcoming.table[min((upcoming.start + offset) // BLOCK_TOKENS, len(upcoming.table) - 1)]
    if upcoming.kind == KEYS:
        return int(address(pages.keys[block, span.layer, span.head]))
    return int(address(pages.values[block, span.layer, span.head]))


@kernel
def _gather_queries(pages: Pages, span: QuerySpan, inputs: Floats, scratch: Scratch, rank: int) -> None:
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
def _score(
    pages: Pages, span: QuerySpan, start: int, scratch: Scratch, rank: int, scores: Floats, upcoming: Upcoming
) -> None:
    """The gathered queries times the keys."""
    queries = if_int8(pages.keys, scratch.codes[rank, : len(scores)], scratch.queries[rank, : len(scores)])
    for offset in range(0, min(STRETCH, span.end - start), PANEL):
        index, part = (start + offset) // BLOCK_TOKENS, offset % BLOCK_TOKENS // PANEL
        keys = pages.keys[span.table[index], span.layer, span.head, part]
        scales = address(pages.scales[span.table[index], span.layer, span.head]) + 4 * PANEL * part
        if if_int8(pages.keys, True, False):
            later = pages.scales[span.table[min(index + 4, len(span.table) - 1)], span.layer, span.head]
            for line in range(0, 4 * len(later), 64):
                prefetch(address(later) + line)
        fetched = _locate(pages, span, upcoming, offset) + part * pages.keys.strides[3]
        multiply(queries, keys, scales, scores[:, offset:], OVERWRITE, fetched)


@kernel
def _sum_values(
    pages: Pages,
    span: QuerySpan,
    start: int,
    weights: Floats,
    spare: Floats,
    sums: Floats,
    apart: int,
    upcoming: Upcoming,
) -> None:
    """Add the weighted values to `sums`. Or write each block's own sum, so many columns `apart`."""
    length, inputs = min(STRETCH, span.end - start), if_int8(pages.keys, spare, weights)
    for offset in range(0, length, BLOCK_TOKENS):
        block = span.table[(start + offset) // BLOCK_TOKENS]
        values, scales = pages.values[block, span.layer, span.head], pages.scales[block, span.layer, span.head]
        for row in range(if_int8(pages.keys, len(weights), 0)):
            for index in range(0, BLOCK_TOKENS, LANES):
                scaled = load(weights[row], offset + index) * load(scales, BLOCK_TOKENS + index)
                store(spare[row], offset + index, scaled)
        fetched, first = _locate(pages, span, upcoming, offset), offset // BLOCK_TOKENS * apart
        for part in range(len(values)):
            # Slots past the sequence's end hold another request's values, perhaps NaN: leave them out.
            filled, target = values[part, : length - offset], sums[:, first + part * PANEL :]
            multiply(
                inputs[:, offset:], filled, 0, target, OVERWRITE if apart else ADD, fetched + part * values.strides[0]
            )
