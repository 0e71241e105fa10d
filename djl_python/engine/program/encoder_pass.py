"""A program over whole inputs, which lie end to end with no padding. It keeps nothing from one call to the next."""

from collections.abc import Callable, Sequence

import numpy as np

from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.operations.rowwise import EMBEDDED
from djl_python.engine.kernels.page_products import SPAN_ROWS
from djl_python.engine.kernels.paged import PagedBatch
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.program.builder import Builder, Limits, Program
from djl_python.engine.program.linking import NO_STEP, LinkedProgram
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.packing import Packer


class EncoderPass:
    """One thread at a time may run it."""

    def __init__(
        self,
        packer: Packer,
        matrices: dict[Linear, list[Packed]],
        lower: Callable[[Builder], tuple[Floats, Floats]],
        thread_pool: ThreadPool,
        rows: int,
        most_inputs: int = 1,
    ) -> None:
        """`lower` returns the buffer that the program reads, and the part of one that holds its output."""
        build = Builder(packer, matrices, Limits(rows, thread_pool.size, widest_window=0, keeps_pages=False))
        self._inputs, self._outputs = lower(build)
        build.pages.reserve(max(most_inputs, -(-rows // BLOCK_TOKENS)))  # each input begins a block
        self._program = LinkedProgram(Program(build.take_all(), []), thread_pool)
        self._span_tokens = max(1, SPAN_ROWS // build.group)

    def run(self, lengths: Sequence[int], given: Integers | Floats) -> Floats:
        """`given` has an id or an embedding for each row. The next call overwrites the output."""
        if (rows := len(given)) > len(self._inputs):
            raise ValueError(f"A pass of {rows} tokens is longer than the {len(self._inputs)} that have room")
        if given.ndim > 1:
            self._inputs[:rows, : given.shape[1]], self._inputs[:rows, given.shape[1] :] = given, 0
        positions, blocks = number_rows(lengths), -(-np.array(lengths) // BLOCK_TOKENS)
        starts = np.flatnonzero(positions % self._span_tokens == 0)
        batch = PagedBatch(
            tokens=np.full(rows, EMBEDDED) if given.ndim > 1 else np.asarray(given, np.int64),
            positions=positions,
            table_starts=np.repeat(np.cumsum(blocks) - blocks, lengths),
            tables=np.arange(blocks.sum()),
            spans=np.stack([starts, np.append(starts[1:], rows)], 1),
            lengths=np.repeat(lengths, lengths)[starts],
            aheads=np.zeros_like(starts),
            logit_rows=NO_STEP.batch.logit_rows,
        )
        self._program.run(NO_STEP._replace(rows=rows, batch=batch))
        return self._outputs[:rows]


def number_rows(lengths: Sequence[int]) -> Integers:
    """Each row's position in its input."""
    ends = np.cumsum(lengths)
    return np.asarray(np.arange(ends[-1]) - np.repeat(ends - lengths, lengths))


def in_place(hidden: Floats, width: int) -> tuple[Floats, Floats]:
    """What `lower` returns for a stack of layers."""
    return hidden, hidden[:, :width]
