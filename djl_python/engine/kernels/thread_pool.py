"""Threads that run one kernel together.

Every thread runs the same code, a series of phases:

    for task in phase(thread, task_count):
        ...

A phase starts when the tasks before it are done, not when all threads have arrived. So a thread that the
operating system gave to another process delays the rest only if it holds a task.
"""

import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from djl_python.engine.kernels.compiler import instruction, kernel
from djl_python.engine.kernels.host import IS_ARM
from djl_python.engine.kernels.memory import Integers
from djl_python.engine.kernels.panels import address

# Tasks are numbered through all phases of a call. The shared counters lie a cache line apart.
_CLAIMED, _DONE = 0, 16
_PHASE_START, _PHASE_END, _CLAIM_START, _CLAIM_END, _NEXT, _TRACED = range(6)
_CURSOR_WORDS = 32  # a longer cursor asks for a trace: after these, each phase's tasks, seconds and nanoseconds

# A wait longer than any task means that the task's thread lost its core. Sleeping offers it ours.
_SPINS_BEFORE_SLEEP = 4000
_SLEEP_MICROSECONDS = 20
_CLOCK = time.CLOCK_MONOTONIC


class PoolThread(NamedTuple):
    rank: int
    pool_size: int
    counters: Integers  # shared by the pool
    cursor: Integers  # this thread's own


ANY_THREAD = PoolThread(0, 1, np.zeros(0, np.int64), np.zeros(0, np.int64))  # for its type


class ThreadPool:
    """The calling thread and `size - 1` helpers, which sleep between calls."""

    def __init__(self, size: int, active: int | None = None) -> None:
        self.size = size
        self.active = active or size  # how many of them take part in the next call
        self._counters: Integers = np.zeros(32, np.int64)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(size - 1)]
        self._helpers = [threading.Thread(None, _help, "kernel", [inbox], daemon=True) for inbox in self._inboxes]
        for helper in self._helpers:
            helper.start()

    @property
    def tasks_done(self) -> int:
        """In the latest call."""
        return int(self._counters[_DONE])

    def run(self, function: Callable[..., None], *arguments: Any, alone: bool = False) -> None:
        """Call `function(thread, *arguments)` on every thread. It must end with `join`."""
        # Each call has its own counters, so a helper that wakes after the end finds nothing to do.
        state = np.zeros((self.size + 1, _CURSOR_WORDS), np.int64)
        self._counters = state[-1]
        size = 1 if alone else min(self.active, self.size)
        for rank, inbox in enumerate(self._inboxes[: size - 1], start=1):
            inbox.put((function, PoolThread(rank, size, state[-1], state[rank]), *arguments))
        function(PoolThread(0, size, state[-1], state[0]), *arguments)

    def close(self) -> None:
        for inbox, helper in zip(self._inboxes, self._helpers, strict=True):
            inbox.put(None)
            helper.join()  # it may free a tensor of torch's, which aborts a process that is already exiting


def trace(threads: int, function: Callable[..., None], *arguments: Any) -> list[tuple[int, float]]:
    """Run on this thread alone what a pool of that size would. Returns each phase's tasks and seconds."""
    cursor = np.zeros(_CURSOR_WORDS + 3 * 2**14, np.int64)
    function(PoolThread(0, threads, np.zeros(_CURSOR_WORDS, np.int64), cursor), *arguments)
    end, phases = time.clock_gettime(_CLOCK), cursor[_CURSOR_WORDS:].reshape(-1, 3)[: cursor[_TRACED]]
    seconds = np.diff(phases[:, 1] + phases[:, 2] / 1e9, append=end)
    return list(zip(phases[:, 0].tolist(), seconds.tolist(), strict=True))


def _help(inbox: SimpleQueue[Any]) -> None:
    for function, *arguments in iter(inbox.get, None):
        function(*arguments)


def _emit_counter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@instruction
def _read(_: Any, counters: Any, index: Any) -> Any:
    return types.int64(counters, types.int64), lambda *call: call[1].load_atomic(_emit_counter(*call), "acquire", 8)


@instruction
def _add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.atomic_rmw("add", _emit_counter(context, builder, signature, arguments), arguments[2], "acq_rel")

    return types.void(counters, types.int64, types.int64), emit


@instruction
def _replace(_: Any, counters: Any, index: Any, expected: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = _emit_counter(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(counter, arguments[2], arguments[3], "monotonic"), 1)

    return types.boolean(counters, types.int64, types.int64, types.int64), emit


@instruction
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        name, operands = ("llvm.aarch64.isb", [ir.IntType(32)(15)]) if IS_ARM else ("llvm.x86.sse2.pause", [])
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    return types.void(), emit


_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))
_read_clock = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


@kernel
def _wait_until_done(counters: Integers, tasks: int) -> None:
    spins = 0
    while _read(counters, _DONE) < tasks:
        spins += 1
        if spins < _SPINS_BEFORE_SLEEP:
            _pause()
        else:
            _usleep(_SLEEP_MICROSECONDS)


@kernel
def _next_task(thread: PoolThread) -> int:
    """Mark this thread's previous task done, and return its next one in the phase, or -1."""
    counters, cursor = thread.counters, thread.cursor
    if cursor[_NEXT] == cursor[_CLAIM_END]:
        _add(counters, _DONE, cursor[_CLAIM_END] - cursor[_CLAIM_START])
        cursor[_CLAIM_START] = cursor[_CLAIM_END]
        while True:
            first = _read(counters, _CLAIMED)
            left = cursor[_PHASE_END] - first
            if left <= 0:
                return -1
            # Long runs first, which prefetch well; single tasks last, so that all threads end together.
            end = first + max(1, left // (2 * thread.pool_size))
            if _replace(counters, _CLAIMED, first, end):
                break
        cursor[_CLAIM_START], cursor[_NEXT], cursor[_CLAIM_END] = first, first, end
    task: int = cursor[_NEXT] - cursor[_PHASE_START]
    cursor[_NEXT] += 1
    return task


class _Tasks(types.SimpleIteratorType):  # type: ignore[misc]
    """Lets a kernel's `for` loop call `_next_task`."""

    def __init__(self, thread: Any) -> None:
        self.thread = thread
        super().__init__("tasks", types.int64)


register_model(_Tasks)(lambda manager, kind: models.StructModel(manager, kind, [("thread", kind.thread)]))


@instruction
def _tasks(_: Any, thread: Any) -> Any:
    return _Tasks(thread)(thread), lambda context, builder, _, values: cgutils.make_anonymous_struct(builder, values)


def _emit_next(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    thread = builder.extract_value(arguments[0], 0)
    task = context.compile_internal(builder, lambda m: _next_task(m), types.int64(signature.args[0].thread), [thread])
    result.set_valid(builder.icmp_signed(">=", task, task.type(0)))
    result.yield_(task)


lower_builtin("iternext", _Tasks)(iternext_impl(RefType.UNTRACKED)(_emit_next))


@kernel
def phase(thread: PoolThread, task_count: int) -> Iterator[int]:
    """Wait for the phase before, then yield this thread's share of `range(task_count)`. Never break out early."""
    cursor = thread.cursor
    cursor[_PHASE_START] = cursor[_PHASE_END]
    cursor[_PHASE_END] += task_count
    _wait_until_done(thread.counters, cursor[_PHASE_START])
    entry = _CURSOR_WORDS + 3 * cursor[_TRACED]
    if entry < len(cursor):
        cursor[entry], cursor[_TRACED] = task_count, cursor[_TRACED] + 1
        _read_clock(_CLOCK, address(cursor) + 8 * (entry + 1))
    tasks: Iterator[int] = _tasks(thread)
    return tasks


@kernel
def join(thread: PoolThread) -> None:
    """Hold the calling thread until every task is done. Helpers just leave."""
    if thread.rank == 0:
        _wait_until_done(thread.counters, thread.cursor[_PHASE_END])
