"""Single layers, for a model whose other code runs in torch."""

from djl_python.engine.kernels.attention import Pages, Scratch, Softening, remember
from djl_python.engine.kernels.compiler import entry_point
from djl_python.engine.kernels.low_rank import LowRank, add_low_rank
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.paged import Batch, Focus, attend_spans
from djl_python.engine.kernels.panels import OVERWRITE
from djl_python.engine.kernels.projection import ONLY_LAYER, Matrices, project
from djl_python.engine.kernels.team import Member, join, phase


@entry_point
def linear(member: Member, inputs: Floats, matrix: Matrices, adapters: LowRank, site: int, outputs: Floats) -> None:
    project(member, inputs, None, matrix, ONLY_LAYER, outputs, OVERWRITE)
    add_low_rank(member, inputs, adapters, site, outputs)
    join(member)


@entry_point
def attention(
    member: Member,
    pages: Pages,
    focus: Focus,
    softening: Softening,
    batch: Batch,
    qkv: Floats,
    attended: Floats,
    scratch: Scratch,
) -> None:
    """A row of `qkv` holds a token's scaled queries, its keys and its values, head after head, then padding."""
    kv_heads, size = pages.keys.shape[2], pages.keys.shape[4]
    for row in phase(member, len(qkv)):
        table = batch.tables[batch.table_starts[row] :]
        for head in range(kv_heads):
            key = qkv[row, (focus.query_heads + head) * size :]
            remember(pages, focus.layer, head, table, batch.positions[row], key, key[kv_heads * size :])
    attend_spans(member, pages, focus, softening, batch, batch.spans, qkv, attended, scratch)
    join(member)
