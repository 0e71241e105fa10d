"""An encoder on our CPU kernels. Inputs lie end to end with no padding, and one call runs the program over all."""

from itertools import chain

import numpy as np

from djl_python.engine.encoders.models import PackedEncoder
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.page_products import SPAN_ROWS
from djl_python.engine.kernels.paged import PagedBatch
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.program.builder import Builder, Limits, Program
from djl_python.engine.program.linking import NO_STEP, LinkedProgram
from protocol.wire.encoding import EncoderInput


class KernelEncoder:
    name = "CPU kernels"

    def __init__(self, model: PackedEncoder, threads: int, pass_tokens: int, longest: int) -> None:
        """A pass has at most `pass_tokens`, or one input of at most `longest`."""
        rows = max(pass_tokens, longest, SPAN_ROWS)
        build = Builder(model.packer, model.matrices, Limits(rows, threads, widest_window=0, keeps_pages=False))
        self._hidden = model.lower(build)
        build.pages.reserve(max(pass_tokens, -(-rows // BLOCK_TOKENS)))  # each input begins a block
        self._program = LinkedProgram(Program(build.take_all(), []), ThreadPool(threads))
        self._span_tokens, self._embed, self._width = max(1, SPAN_ROWS // build.group), model.embed, model.width
        self.classifier = model.classifier

    def run(self, inputs: list[EncoderInput]) -> list[Floats]:
        """Each input's token states, which the next call overwrites."""
        lengths = np.array([len(each.ids) for each in inputs])
        blocks, ends = -(-lengths // BLOCK_TOKENS), np.cumsum(lengths)
        if (rows := int(ends[-1])) > len(self._hidden):
            raise ValueError(f"A pass of {rows} tokens is longer than the {len(self._hidden)} that have room")
        positions = np.arange(rows) - np.repeat(ends - lengths, lengths)
        starts, tables = np.flatnonzero(positions % self._span_tokens == 0), np.arange(blocks.sum())
        ids, type_ids = (np.fromiter(chain(*column), np.int64) for column in [*zip(*inputs, strict=True)][:2])
        batch = PagedBatch(
            tokens=ids,
            positions=positions,
            table_starts=np.repeat(np.cumsum(blocks) - blocks, lengths),
            tables=tables,
            spans=np.stack([starts, np.append(starts[1:], rows)], 1),
            lengths=np.repeat(lengths, lengths)[starts],
            logit_rows=NO_STEP.batch.logit_rows,
        )
        if self._embed:
            self._hidden[:rows, : self._width], self._hidden[:rows, self._width :] = (
                self._embed(ids, type_ids, positions),
                0,
            )
        self._program.run(NO_STEP._replace(rows=rows, batch=batch))
        return np.split(self._hidden[:rows, : self._width], ends[:-1])
