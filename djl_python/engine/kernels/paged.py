"""A step's tokens over the KV pool, and the phase in which they all attend."""

from typing import NamedTuple

from djl_python.engine.kernels.attention import Pages, Scratch, SoftmaxOptions, attend
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.thread_pool import PoolThread, phase


class PagedBatch(NamedTuple):
    """The step's tokens, one to a row, sequence after sequence."""

    tokens: Integers
    positions: Integers
    table_starts: Integers  # where each row's block table begins in `tables`
    tables: Integers
    spans: Integers  # three for each attention span: its first row, its end row, and the first row of its results
    logit_rows: Integers
    logit_spans: Integers  # over those rows alone, with results that follow one another


class AttentionSpec(NamedTuple):
    """How one layer attends."""

    layer: int  # of the pages
    query_heads: int
    window: int


@kernel
def attend_spans(
    thread: PoolThread,
    pages: Pages,
    spec: AttentionSpec,
    softmax: SoftmaxOptions | None,
    batch: PagedBatch,
    spans: Integers,
    qkv: Floats,
    attended: Floats,
    scratch: Scratch,
) -> None:
    kv_heads, layer, window, rank = pages.keys.shape[2], spec.layer, spec.window, thread.rank
    group, count = spec.query_heads // kv_heads, len(spans) // 3
    for task in phase(thread, kv_heads * count):
        head, span = divmod(task, count)
        first, end, first_result = spans[3 * span], spans[3 * span + 1], spans[3 * span + 2]
        table, start = batch.tables[batch.table_starts[first] :], batch.positions[first]
        next_table = batch.tables[batch.table_starts[spans[3 * ((span + 1) % count)]] :]
        inputs, outputs = qkv[first:end], attended[first_result:]
        attend(pages, layer, head, table, next_table, start, window, 0, softmax, group, inputs, outputs, scratch, rank)
