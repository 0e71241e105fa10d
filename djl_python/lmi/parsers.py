"""Threads that prepare new requests, so that a long prompt, a slow formatter or a large grammar stalls no step."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_THREADS = 2
_MOST_STUCK = 4  # a thread cannot be stopped, and a stuck one may well be using a core
# Address space only. llguidance recurses along a chain of `$ref`s, and an overflow would end the worker.
_STACK_BYTES = 2**28


class Parsers:
    """Work that is not done in time fails its request, and a few threads that are stuck in it are replaced."""

    def __init__(self, timeout: float, option: str) -> None:
        self._timeout = timeout
        self._option = option  # that sets it
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._deadlines: dict[Future[Any], float] = {}  # of unsettled work, earliest first
        self._threads = self._stuck = 0

    def submit(self, parse: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._deadlines[future] = time.monotonic() + self._timeout
            self._fill_up()
        self._tasks.put((future, parse))
        return future

    def fail_overdue(self) -> None:
        with self._lock:
            while self._deadlines and self._deadlines[future := next(iter(self._deadlines))] < time.monotonic():
                del self._deadlines[future]
                self._stuck += future.running()
                if not future.cancelled():
                    future.set_exception(TimeoutError(f"It took more than {self._timeout:g} s ({self._option})"))
                self._fill_up()

    def _fill_up(self) -> None:
        while self._threads < _THREADS + min(self._stuck, _MOST_STUCK):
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
        """False if this thread has been replaced meanwhile."""
        with self._lock:
            if future.done() or not future.set_running_or_notify_cancel():
                self._deadlines.pop(future, None)
                return True
        try:
            settle = partial(future.set_result, parse())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        with self._lock:
            if self._deadlines.pop(future, None):
                settle()
                return True
            self._stuck -= 1
            is_spare = self._threads > _THREADS + self._stuck
            self._threads -= is_spare
            return not is_spare
