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
    spans: Integers  # [spans, 2]: a first row and an end row, which attend together
    logit_rows: Integers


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
    softmax: SoftmaxOptions,
    batch: PagedBatch,
    tables: Integers,
    qkv: Floats,
    attended: Floats,
    scratch: Scratch,
) -> None:
    kv_heads, layer, window, rank = pages.keys.shape[2], spec.layer, spec.window, thread.rank
    group, spans = spec.query_heads // kv_heads, batch.spans
    for task in phase(thread, kv_heads * len(spans)):
        head, span = divmod(task, len(spans))
        first, end = spans[span, 0], spans[span, 1]
        table, start = tables[batch.table_starts[first] :], batch.positions[first]
        next_table = tables[batch.table_starts[spans[(span + 1) % len(spans), 0]] :]
        inputs, outputs = qkv[first:end], attended[first:end]
        attend(pages, layer, head, table, next_table, start, window, 0, softmax, group, inputs, outputs, scratch, rank)
