"""A step's tokens over the KV pool, and the phase in which they all attend."""

from typing import NamedTuple

from djl_python.engine.kernels.attention import AttentionSpec, SoftmaxOptions, attend
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.page_products import PageProducts, QuerySpan, Scratch
from djl_python.engine.kernels.thread_pool import PoolThread, phase


class PagedBatch(NamedTuple):
    """The step's tokens, one to a row, sequence after sequence."""

    tokens: Integers
    positions: Integers
    table_starts: Integers  # where each row's block table begins in `tables`
    tables: Integers
    spans: Integers  # [spans, 2]: a first row and an end row, which attend together
    lengths: Integers  # of each span's sequence, with the step's tokens
    aheads: Integers  # for each span, how many later positions its rows see: those of an image see all of it
    logit_rows: Integers


@kernel
def find_span(
    pages: PageProducts, spec: AttentionSpec, batch: PagedBatch, tables: Integers, head: int, index: int
) -> QuerySpan:
    first, last, group = batch.spans[index, 0], batch.spans[index, 1] - 1, spec.query_heads // pages.heads
    ahead, table = spec.ahead + batch.aheads[index], tables[batch.table_starts[first] :]
    end = min(batch.positions[last] + 1 + ahead, batch.lengths[index])
    return QuerySpan(spec.layer, head, group, table, batch.positions[first], end, ahead)


@kernel
def attend_spans(
    thread: PoolThread,
    pages: PageProducts,
    spec: AttentionSpec,
    softmax: SoftmaxOptions,
    batch: PagedBatch,
    tables: Integers,
    qkv: Floats,
    attended: Floats,
    scratch: Scratch,
) -> None:
    spans = batch.spans
    for task in phase(thread, pages.heads * len(spans)):
        head, index = divmod(task, len(spans))
        span, rows = find_span(pages, spec, batch, tables, head, index), slice(spans[index, 0], spans[index, 1])
        next_table = tables[batch.table_starts[spans[(index + 1) % len(spans), 0]] :]
        attend(pages, spec, softmax, span, next_table, qkv[rows], attended[rows], scratch, thread.rank)
