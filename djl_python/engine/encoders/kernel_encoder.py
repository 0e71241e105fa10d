"""An encoder on our CPU kernels. Inputs lie end to end with no padding, and one call runs the program over all."""

import heapq
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from queue import SimpleQueue

import numpy as np

from djl_python.engine.encoders.models import PackedEncoder
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.page_products import SPAN_ROWS
from djl_python.engine.kernels.projection import BLOCK_ROWS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.program.builder import Builder
from djl_python.engine.program.encoder_pass import EncoderPass, in_place, number_rows
from protocol.wire.encoding import EncoderInput

_PART_TOKENS = 144  # whose buffers stay near a core
_LONGEST_IN_A_PART = 512


class KernelEncoder:
    """Where it can, each thread takes whole inputs. Then none waits for another, and they share no cache lines."""

    name = "CPU kernels"

    def __init__(self, model: PackedEncoder, threads: int, pass_tokens: int, longest: int) -> None:
        """A pass has at most `pass_tokens`, or one input of at most `longest`."""
        self.classifier, self._threads = model.classifier, threads
        self._together = _Pass(model, threads, max(pass_tokens, longest, SPAN_ROWS), pass_tokens)
        self._idle: SimpleQueue[_Pass] = SimpleQueue()
        self._helpers = ThreadPoolExecutor(threads, "encoder")
        for _ in range(threads if threads * BLOCK_ROWS <= pass_tokens else 0):
            self._idle.put(_Pass(model, 1, rows := _PART_TOKENS + _LONGEST_IN_A_PART, rows))

    def run(self, inputs: list[EncoderInput]) -> list[Floats]:
        """Each input's token states, which the next call may overwrite."""
        lengths = [len(each.ids) for each in inputs]
        share = sum(lengths) / self._threads
        if self._idle.empty() or share < BLOCK_ROWS or max(lengths) > min(share, _LONGEST_IN_A_PART):
            return self._together.run(inputs)
        parts = _deal(lengths, self._threads * math.ceil(share / _PART_TOKENS))
        results = self._helpers.map(self._run_alone, ([inputs[at] for at in part] for part in parts))
        states = dict(zip(chain(*parts), chain(*results), strict=True))
        return [states[at] for at in range(len(inputs))]

    def _run_alone(self, inputs: list[EncoderInput]) -> list[Floats]:
        own = self._idle.get()
        try:
            return [each.copy() for each in own.run(inputs)]
        finally:
            self._idle.put(own)


def _deal(lengths: list[int], count: int) -> list[list[int]]:
    """Their indices, in at most so many parts. None passes the mean by more than one input."""
    parts: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        heapq.heapreplace(parts, (parts[0][0] + lengths[at], [*parts[0][1], at]))
    return [part for _, part in sorted(parts, reverse=True) if part]


class _Pass:
    def __init__(self, model: PackedEncoder, threads: int, rows: int, most_inputs: int) -> None:
        def lower(build: Builder) -> tuple[Floats, Floats]:
            return in_place(model.lower(build), model.width)

        self._pass = EncoderPass(model.packer, model.matrices, lower, ThreadPool(threads), rows, most_inputs)
        self._embed = model.embed

    def run(self, inputs: list[EncoderInput]) -> list[Floats]:
        lengths = [len(each.ids) for each in inputs]
        ids, type_ids = (np.fromiter(chain(*column), np.int64) for column in [*zip(*inputs, strict=True)][:2])
        given = self._embed(ids, type_ids, number_rows(lengths)) if self._embed else ids
        return np.split(self._pass.run(lengths, given), np.cumsum(lengths[:-1], dtype=int))
