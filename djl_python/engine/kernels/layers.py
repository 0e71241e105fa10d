"""Single layers, for a model whose other code runs in torch."""

from djl_python.engine.kernels.attention import AttentionSpec, SoftmaxOptions
from djl_python.engine.kernels.compiler import entry_point
from djl_python.engine.kernels.low_rank import LowRank, add_low_rank
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.page_products import PageProducts, Scratch
from djl_python.engine.kernels.paged import PagedBatch, attend_spans
from djl_python.engine.kernels.pages import Pages, write_kv
from djl_python.engine.kernels.panels import OVERWRITE
from djl_python.engine.kernels.projection import ONLY, Product, project
from djl_python.engine.kernels.thread_pool import PoolThread, join, phase


@entry_point
def linear(thread: PoolThread, inputs: Floats, product: Product, adapters: LowRank, site: int, outputs: Floats) -> None:
    project(thread, inputs, product, ONLY, outputs, OVERWRITE)
    add_low_rank(thread, inputs, adapters, site, outputs)
    join(thread)


@entry_point
def attention(
    thread: PoolThread,
    pages: Pages,
    products: PageProducts,
    spec: AttentionSpec,
    softmax: SoftmaxOptions,
    batch: PagedBatch,
    qkv: Floats,
    attended: Floats,
    scratch: Scratch,
) -> None:
    """A row of `qkv` holds a token's scaled queries, its keys and its values, head after head, then padding."""
    kv_heads, size = pages.keys.shape[2], pages.head_size
    for row in phase(thread, len(qkv)):
        table = batch.tables[batch.table_starts[row] :]
        for head in range(kv_heads):
            key = qkv[row, (spec.query_heads + head) * size :]
            write_kv(pages, spec.layer, head, table, batch.positions[row], key, key[kv_heads * size :])
    attend_spans(thread, products, spec, softmax, batch, batch.tables, qkv, attended, scratch)
    join(thread)
