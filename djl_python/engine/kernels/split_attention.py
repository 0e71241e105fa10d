"""Attention with a task for each stretch of positions, for a step whose few spans would leave threads idle.

It gives the bits of `attention.attend`, so a step may take either. For that, a stretch cannot have a peak of its own:
its weights are relative to the highest score up to its end. So there are three phases: the scores; the weights and
each block's sum of values; and, for each row, those sums added in order.
"""

from typing import NamedTuple

from djl_python.engine.kernels import attention
from djl_python.engine.kernels.attention import AttentionSpec, SoftmaxOptions
from djl_python.engine.kernels.closures import call
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers, allocate, allocate_rows, round_up
from djl_python.engine.kernels.page_products import KEYS, VALUES, PageProducts, QuerySpan, Scratch, Upcoming
from djl_python.engine.kernels.paged import PagedBatch, find_span
from djl_python.engine.kernels.pages import BLOCK_TOKENS, STRETCH
from djl_python.engine.kernels.panels import ZERO, address, prefetch
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.vectors import broadcast, load, store

_MOST_BYTES = 2**28
_MOST_TOKENS = 32  # in the step. With more, attention is arithmetic, and the sums would not stay in the caches.
_FEWEST_STRETCHES = 3
_WORTHWHILE = 2.25  # passing the sums between cores about doubles the work, as measured on two


class Partials(NamedTuple):
    """They have a row for each KV head, span, stretch and query row, in that order."""

    rows: Floats  # the scores or weights, then the sum of each block's values
    peaks: Floats  # the highest score in the stretch


class _Stretch(NamedTuple):
    span: QuerySpan
    first_token: int  # among the step's
    rows: int
    start: int
    earlier: int  # stretches of its span
    first_partial: int  # of its span


def allocate_partials(head_size: int, decodes: bool) -> Partials:
    """Only address space, until a step splits. An encoder never does."""
    width = STRETCH + STRETCH // BLOCK_TOKENS * round_up(head_size, PANEL)
    return Partials(allocate_rows(count := _MOST_BYTES // 4 // width * decodes, width), allocate(count))


@kernel
def _stretches(batch: PagedBatch, window: int, index: int) -> tuple[int, int]:
    """The first that a span reads, and how many."""
    first = max(0, batch.positions[batch.spans[index, 0]] + 1 - window) // STRETCH
    last = min(batch.positions[batch.spans[index, 1] - 1] + batch.aheads[index], batch.lengths[index] - 1)
    return first, last // STRETCH + 1 - first


@kernel
def _count(batch: PagedBatch, window: int, spans: int) -> tuple[int, int, int]:
    """Over the first spans: their stretches, those times their tokens, and the most stretches that one has."""
    stretches = tokens = longest = 0
    for index in range(spans):
        own = _stretches(batch, window, index)[1]
        stretches, longest = stretches + own, max(longest, own)
        tokens += own * (batch.spans[index, 1] - batch.spans[index, 0])
    return stretches, tokens, longest


@kernel
def is_worthwhile(threads: int, heads: int, spec: AttentionSpec, batch: PagedBatch, partials: Partials) -> bool:
    if len(batch.positions) > _MOST_TOKENS:
        return False
    stretches, tokens, longest = _count(batch, spec.window, len(batch.spans))
    unsplit, split = (heads + threads - 1) // threads * longest, heads * stretches / threads
    fits = tokens * spec.query_heads <= len(partials.peaks)
    return fits and longest >= _FEWEST_STRETCHES and unsplit > _WORTHWHILE * split


@kernel
def _locate(
    pages: PageProducts, spec: AttentionSpec, batch: PagedBatch, tables: Integers, head: int, index: int, earlier: int
) -> _Stretch:
    """The stretch that comes so many after the first one of span `index`. It may be a later span's."""
    while earlier >= _stretches(batch, spec.window, index)[1]:
        earlier, index = earlier - _stretches(batch, spec.window, index)[1], index + 1
    span, first_token = find_span(pages, spec, batch, tables, head, index), batch.spans[index, 0]
    before = head * _count(batch, spec.window, len(batch.spans))[1] + _count(batch, spec.window, index)[1]
    start, rows = (_stretches(batch, spec.window, index)[0] + earlier) * STRETCH, batch.spans[index, 1] - first_token
    return _Stretch(span, first_token, rows * span.group, start, earlier, before * span.group)


@kernel
def _width(span: QuerySpan, start: int) -> int:
    return (min(STRETCH, span.end - start) + LANES - 1) // LANES * LANES


@kernel
def _score(
    pages: PageProducts,
    spec: AttentionSpec,
    softmax: SoftmaxOptions,
    stretch: _Stretch,
    qkv: Floats,
    partials: Partials,
    scratch: Scratch,
    rank: int,
) -> None:
    span, first_token, rows, start, earlier, first = stretch
    own, upcoming = first + earlier * rows, Upcoming(KEYS, span.table, start + STRETCH)
    call(address(pages.gather_queries), (span, qkv[first_token : first_token + rows // span.group], scratch, rank))
    call(address(pages.score), (span, start, scratch, rank, partials.rows[own : own + rows], upcoming))
    for row in range(rows):
        scores = partials.rows[own + row, : _width(span, start)]
        partials.peaks[own + row] = attention.mask(scores, spec.window, softmax, span, row, start)


@kernel
def _weigh(
    pages: PageProducts, softmax: SoftmaxOptions, stretch: _Stretch, partials: Partials, scratch: Scratch, rank: int
) -> None:
    span, _, rows, start, earlier, first = stretch
    own = partials.rows[first + earlier * rows : first + (earlier + 1) * rows]
    for row in range(rows):
        peak = attention.first_peak(softmax, span.head * span.group + row % span.group)
        for each in range(earlier + 1):
            peak = max(peak, partials.peaks[first + each * rows + row])
        attention.weigh(own[row, : _width(span, start)], peak, broadcast(0.0))
    spare, apart, upcoming = (
        scratch.scores[rank, :rows],
        scratch.weighted.shape[2],
        Upcoming(VALUES, span.table, start + STRETCH),
    )
    call(address(pages.sum_values), (span, start, own, spare, own[:, STRETCH:], apart, upcoming))


@kernel
def _add_up(
    softmax: SoftmaxOptions, first: _Stretch, row: int, partials: Partials, totals: Floats, weighted: Floats
) -> None:
    span, index = first.span, first.first_partial + row
    peak = attention.first_peak(softmax, span.head * span.group + row % span.group)
    attention.clear_sums(softmax, totals, weighted)
    for start in range(first.start, span.end, STRETCH):
        own, new_peak = partials.rows[index], max(peak, partials.peaks[index])
        attention.shrink_sums(peak, new_peak, totals, weighted)
        peak, index, total = new_peak, index + first.rows, load(totals, 0)
        for line in range(0, partials.rows.strides[0], 64):  # another core wrote them
            prefetch(address(own) + first.rows * partials.rows.strides[0] + line)
        for column in range(0, _width(span, start), LANES):
            total = total + load(own, column)
        store(totals, 0, total)
        for column in range(0, len(weighted), LANES):
            total = load(weighted, column)
            for block in range((_width(span, start) + BLOCK_TOKENS - 1) // BLOCK_TOKENS):
                total = total + load(own, STRETCH + block * len(weighted) + column)
            store(weighted, column, total)


@kernel
def attend_split(
    thread: PoolThread,
    partials: Partials,
    pages: PageProducts,
    spec: AttentionSpec,
    softmax: SoftmaxOptions,
    batch: PagedBatch,
    tables: Integers,
    qkv: Floats,
    attended: Floats,
    scratch: Scratch,
) -> None:
    heads, rank = pages.heads, thread.rank
    stretches = _count(batch, spec.window, len(batch.spans))[0]
    for task in phase(thread, heads * stretches):
        stretch = _locate(pages, spec, batch, tables, task // stretches, ZERO, task % stretches)
        _score(pages, spec, softmax, stretch, qkv, partials, scratch, rank)
    for task in phase(thread, heads * stretches):
        stretch = _locate(pages, spec, batch, tables, task // stretches, ZERO, task % stretches)
        _weigh(pages, softmax, stretch, partials, scratch, rank)
    totals, weighted, group = scratch.totals[rank, 0], scratch.weighted[rank, 0], spec.query_heads // heads
    for task in phase(thread, spec.query_heads * len(batch.positions)):
        head, token = divmod(task, len(batch.positions))
        index = ZERO
        while token >= batch.spans[index, 1]:
            index += 1
        first = _locate(pages, spec, batch, tables, head // group, index, ZERO)
        _add_up(softmax, first, (token - first.first_token) * group + head % group, partials, totals, weighted)
        attention.divide(totals, weighted, attended[token, head * pages.head_size :], pages.head_size)
