"""A call's tokens, passed from the background loop to a reader. Closing or dropping a stream cancels its call."""

import asyncio
import contextlib
import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Self

from djl_python.client.completions import Response

Begin = Callable[[Callable[[Response], None]], Future[None]]  # starts a call, given where its tokens go


class _Feed:
    def __init__(self, begin: Begin, put: Callable[[Response | None], None]) -> None:
        """`put` gets None at the end. It must not refer to the stream, or nobody could drop that."""
        self._is_closed = False
        self._call = begin(put)
        self._call.add_done_callback(lambda _: put(None))
        weakref.finalize(self, self._call.cancel)

    def close(self) -> None:
        self._is_closed = True
        self._call.cancel()

    def _finish(self) -> None:
        """Raises the call's error, if it had one."""
        self._is_closed = True
        if not self._call.cancelled():
            self._call.result()


class Stream(_Feed, AbstractContextManager["Stream"]):
    def __init__(self, begin: Begin) -> None:
        self._unread: queue.SimpleQueue[Response | None] = queue.SimpleQueue()
        super().__init__(begin, self._unread.put)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Response:
        if not self._is_closed:
            if response := self._unread.get():
                return response
            self._finish()
        raise StopIteration

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Feed, AbstractAsyncContextManager["AsyncStream"]):
    def __init__(self, begin: Begin) -> None:
        self._unread: asyncio.Queue[Response | None] = asyncio.Queue()
        unread, loop = self._unread, asyncio.get_running_loop()

        def put(response: Response | None) -> None:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(unread.put_nowait, response)

        super().__init__(begin, put)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        if not self._is_closed:
            if response := await self._next_or_close():
                return response
            self._finish()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _next_or_close(self) -> Response | None:
        try:
            return await self._unread.get()
        except asyncio.CancelledError:
            self.close()
            raise
