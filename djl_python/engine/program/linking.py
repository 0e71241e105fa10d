"""A program as the machine code that runs it. Its pools must have their sizes by now."""

import numba
import numpy as np

from djl_python.engine.kernels.closures import bind, holding
from djl_python.engine.kernels.compiler import specialize
from djl_python.engine.kernels.decoder import DecoderStep, StateBatch, forward
from djl_python.engine.kernels.low_rank import NO_ADAPTERS
from djl_python.engine.kernels.memory import Integers
from djl_python.engine.kernels.paged import PagedBatch
from djl_python.engine.kernels.thread_pool import ANY_THREAD, ThreadPool
from djl_python.engine.program.builder import KernelCall, Program


def _none(*shape: int) -> Integers:
    return np.zeros((0, *shape), np.int64)


_NO_BATCH = PagedBatch(*(_none(2) if name == "spans" else _none() for name in PagedBatch._fields))
_NO_STATES, _NO_LOGITS = StateBatch(_none(5), _none(2)), np.zeros((0, 0), np.float32)
NO_STEP = DecoderStep(0, _NO_BATCH, _none(), _NO_BATCH, _none(3), _NO_STATES, NO_ADAPTERS, _NO_LOGITS)
_OPERATION_TYPES = numba.typeof(ANY_THREAD), numba.typeof(NO_STEP)


class LinkedProgram:
    def __init__(self, program: Program, thread_pool: ThreadPool) -> None:
        self._body, self._tail = map(_link, program)
        self._forward = specialize(forward, ANY_THREAD, self._body, NO_STEP, self._tail, NO_STEP)
        self._threads = thread_pool

    def run(self, step: DecoderStep, logit_step: DecoderStep = NO_STEP) -> None:
        self._threads.run(self._forward, self._body, step, self._tail, logit_step)


def _link(operations: list[KernelCall]) -> Integers:
    closures = [
        bind(kernel, record._replace(cache=find_cache()) if find_cache else record, _OPERATION_TYPES)
        for kernel, record, find_cache in operations
    ]
    return holding([closure.ctypes.data for closure in closures], closures)
