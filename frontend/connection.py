"""One client's connection: uvicorn's, with bounds on what a client can make it hold."""

import asyncio
import json
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**20

_HEAD_TOO_LARGE = json.dumps(
    {"code": 431, "type": "BadRequestException", "message": f"The URL and headers exceed {MAX_HEAD_BYTES} bytes"}
).encode()


def connection_class(timeout: float, on_stall: Callable[[], None]) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        _stall: asyncio.TimerHandle | None = None
        _unparsed = 0  # bytes since a head or a piece of body last came out of the parser

        def data_received(self, data: bytes) -> None:
            self._unparsed += len(data)
            super().data_received(data)
            if self._unparsed > MAX_HEAD_BYTES and not self.transport.is_closing():
                head = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
                self.transport.write(head + b"connection: close\r\n\r\n" + _HEAD_TOO_LARGE)
                self.transport.close()

        def on_headers_complete(self) -> None:
            self._unparsed = 0
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._unparsed = 0
            super().on_body(body)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._await_reader()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._stop_waiting()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._stop_waiting()

        def _await_reader(self) -> None:
            self._stop_waiting()
            self._stall = self.loop.call_later(timeout, self._drop_if_stalled, self.transport.get_write_buffer_size())

        def _drop_if_stalled(self, unsent_before: int) -> None:
            if self.transport.get_write_buffer_size() < unsent_before:
                self._await_reader()
            else:
                on_stall()
                self.transport.abort()

        def _stop_waiting(self) -> None:
            if self._stall:
                self._stall.cancel()

    return Connection
