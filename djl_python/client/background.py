"""The one event loop on which all clients do their I/O. It has a thread of its own, so no caller's loop is driven."""

import asyncio
import atexit
import functools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import aiohttp

Result = TypeVar("Result")

_lock = threading.Lock()
_inherited: list[object] = []


def start(call: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Cancelling the future cancels the call."""
    with _lock:
        return asyncio.run_coroutine_threadsafe(call, _loop())


@functools.cache
def session() -> aiohttp.ClientSession:
    """For calls on the loop. Its connections have no limit, since a call that waited here would miss the batch."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())


class RunningFuture(Future[Result]):
    """A call that has begun, and can still be cancelled. A plain future can only be one or the other."""

    def __init__(self, call: Future[Result]) -> None:
        super().__init__()
        self.add_done_callback(lambda _: call.cancel())
        # The user's callbacks run where the result is set. On the loop, one that called a client would hang it.
        call.add_done_callback(lambda _: threading.Thread(target=self._settle, args=[call], daemon=True).start())

    def running(self) -> bool:
        return not self.done()

    def _settle(self, call: Future[Result]) -> None:
        if call.cancelled():
            self.cancel()
        if self.set_running_or_notify_cancel():
            if error := call.exception():
                self.set_exception(error)
            else:
                self.set_result(call.result())


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()  # whatever the program's policy: uvloop's loops do not survive a fork
    threading.Thread(target=loop.run_forever, name="rollserve-client", daemon=True).start()
    return loop


@atexit.register
def _close_session() -> None:
    if session.cache_info().currsize:
        start(session().close()).result()


def _forget_parent() -> None:
    """A child has no loop thread. It keeps the old session alive, whose closing would unhook the parent's sockets."""
    global _lock
    _lock = threading.Lock()
    if session.cache_info().currsize:
        _inherited.append(session())
    session.cache_clear()
    _loop.cache_clear()


os.register_at_fork(after_in_child=_forget_parent)
