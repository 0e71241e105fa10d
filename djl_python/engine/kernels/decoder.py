"""One step of any decoder, from token ids to logits, in a single call that runs a list of operations."""

from typing import NamedTuple

from djl_python.engine.kernels.closures import call
from djl_python.engine.kernels.compiler import entry_point
from djl_python.engine.kernels.low_rank import LowRank
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.paged import PagedBatch
from djl_python.engine.kernels.thread_pool import PoolThread, join


class StateBatch(NamedTuple):
    """Where a step's sequences keep their recurrent state. A run is one sequence's rows."""

    runs: Integers  # [runs, 5]: first row, end row, the slot to start from (-1 for zeros), first save, end save
    saves: Integers  # [saves, 2]: a row, and a slot for the state after it. The rows rise.


class DecoderStep(NamedTuple):
    """What differs from one step to the next. Every operation is a kernel of its own record, a thread and this."""

    rows: int
    batch: PagedBatch
    window_tables: Integers  # as `batch.tables`, for the pool of the windowed layers
    source: PagedBatch  # for cross-attention: each row stands at the last position of its sequence's source
    rotary_positions: Integers  # [rows, 3] for M-RoPE, or no rows if they are `batch.positions`
    states: StateBatch
    adapters: LowRank
    logits: Floats


@entry_point
def forward(thread: PoolThread, body: Integers, step: DecoderStep, tail: Integers, logit_step: DecoderStep) -> None:
    """Operations are addresses of closures. Those of `body` fill the caches; `tail` is for the rows that yield logits.

    Every thread must count the same tasks, however late it comes. So no count may depend on what a step computes.
    """
    for operation in body:
        call(operation, (thread, step))
    if logit_step.rows:
        for operation in tail:
            call(operation, (thread, logit_step))
    join(thread)
