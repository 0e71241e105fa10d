"""Threads that prepare new requests, so that a long prompt, a slow formatter or a large grammar stalls no step."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_THREADS = 2
_SECONDS_UNTIL_SLOW = 0.25
_MOST_SLOW = 64
_MOST_STUCK = 32
# Address space only. llguidance recurses along a chain of `$ref`s, and an overflow would end the worker.
_STACK_BYTES = 2**28


class ThreadsStuck(RuntimeError):
    """So many threads cannot be stopped that only a new process will do."""


class TimedExecutor:
    """Work that runs for too long fails its request, and its thread is replaced. A wait in line does not count."""

    def __init__(self, timeout: float, option: str, overtakes_slow_work: bool = False) -> None:
        """With `overtakes_slow_work`, a thread is added for each piece of work that is slow but still in time."""
        self._timeout = timeout
        self._option = option  # that sets it
        self._overtakes_slow_work = overtakes_slow_work
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._running: dict[threading.Thread, tuple[Future[Any], float]] = {}  # with the time at which it began
        self._threads = 0  # that are not stuck
        self._stuck: list[threading.Thread] = []

    def submit(self, parse: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((future, parse))
        with self._lock:
            self._fill_up()
        return future

    def fail_overdue(self) -> None:
        """Call it often. Raises ThreadsStuck, but only once new work has come."""
        if not self._running and self._tasks.empty():
            return
        with self._lock:
            self._stuck = [thread for thread in self._stuck if thread.is_alive()]
            if len(self._stuck) >= _MOST_STUCK and not self._tasks.empty():
                raise ThreadsStuck(f"{len(self._stuck)} calls have not returned within {self._option}")
            for thread, (future, began) in list(self._running.items()):
                if time.monotonic() - began > self._timeout:
                    future.set_exception(TimeoutError(f"It took more than {self._timeout:g} s ({self._option})"))
                    self._abandon(thread)
            self._fill_up()

    def _abandon(self, thread: threading.Thread) -> None:
        """The thread ends at its next line of Python, so one that loops stops using a core."""
        del self._running[thread]
        self._threads -= 1
        self._stuck.append(thread)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))

    def _threads_wanted(self) -> int:
        if len(self._stuck) >= _MOST_STUCK:
            return 0
        slow = sum(time.monotonic() - began > _SECONDS_UNTIL_SLOW for _, began in self._running.values())
        return _THREADS + min(slow * self._overtakes_slow_work, _MOST_SLOW)

    def _fill_up(self) -> None:
        while self._threads < self._threads_wanted():
            usual = threading.stack_size(_STACK_BYTES)
            try:
                threading.Thread(target=self._work, name="parse", daemon=True).start()
            finally:
                threading.stack_size(usual)
            self._threads += 1

    def _work(self) -> None:
        while self._run(*self._tasks.get()):
            pass

    def _run(self, future: Future[Any], parse: Callable[[], Any]) -> bool:
        """False if this thread is no longer needed."""
        if not future.set_running_or_notify_cancel():
            return True
        with self._lock:
            self._running[threading.current_thread()] = future, time.monotonic()
        try:
            settle = partial(future.set_result, parse())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        with self._lock:
            if not self._running.pop(threading.current_thread(), None):
                return False
            settle()
            is_spare = self._threads > self._threads_wanted()
            self._threads -= is_spare
            return not is_spare
