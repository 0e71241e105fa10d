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


class Parsers:
    """Work that passes the timeout fails its request, and its thread is replaced."""

    def __init__(self, timeout: float, option: str) -> None:
        self._timeout = timeout
        self._option = option  # that sets it
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._deadlines: dict[Future[Any], float] = {}  # of the running ones
        for _ in range(_THREADS):
            self._start_thread()

    def submit(self, parse: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((future, parse))
        return future

    def fail_overdue(self) -> None:
        for future, deadline in self._deadlines.copy().items():
            if time.monotonic() > deadline and self._claim(future):
                future.set_exception(TimeoutError(f"It took more than {self._timeout:g} s ({self._option})"))
                self._start_thread()

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name="parse", daemon=True).start()

    def _work(self) -> None:
        while self._run(*self._tasks.get()):
            pass

    def _run(self, future: Future[Any], parse: Callable[[], Any]) -> bool:
        """False if this thread was given up meanwhile."""
        if not future.set_running_or_notify_cancel():
            return True
        self._deadlines[future] = time.monotonic() + self._timeout
        try:
            settle = partial(future.set_result, parse())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        if is_ours := self._claim(future):
            settle()
        return is_ours

    def _claim(self, future: Future[Any]) -> bool:
        """True for one caller only, who must settle it."""
        return self._deadlines.pop(future, None) is not None
