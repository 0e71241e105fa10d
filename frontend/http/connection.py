"""One client's connection: uvicorn's, with bounds on what a client can make it hold, and for how long."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

MAX_HEAD_BYTES = 2**20
MAX_HEADERS = 1000

# One read can hold 40,000 chunks or 14,000 requests, so the parser gets it in slices, for a short turn at a time.
_SLICE_BYTES = 2**14
_TURN_SECONDS = 0.001
_MOST_PIPELINED = 16


class HttpConnection(HttpToolsProtocol):
    """`read_body` times a body that a route waits for, and uvicorn an idle connection. The other waits are here."""

    def __init__(self, config: Config, state: ServerState, timeout: float, on_stall: Callable[[], None]) -> None:
        super().__init__(config, state, {})
        self._timeout, self._on_stall = timeout, on_stall
        self._sender_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None
        self._backlog = b""  # received, and not yet given to the parser
        self._is_paused_for_backlog = False
        self._head_bytes = 0  # since a head or a piece of body last came out of the parser
        self._is_in_request = False  # between its first byte and its last
        self._is_skipping = False  # the parser's callbacks are for a request that will not be served as it stands
        self._closes_after_request = False
        self._earlier_cycles: deque[RequestResponseCycle] = deque()  # unanswered, ahead of `self.cycle`

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reading = _SharedPause(transport)
        self.flow = FlowControl(self._reading)  # type: ignore[arg-type]
        self._await_sender()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._stop_awaiting_sender()
        self._stop_awaiting_reader()
        for cycle in self._earlier_cycles:
            cycle.disconnected = True
            cycle.message_event.set()

    # Parsing

    def data_received(self, data: bytes) -> None:
        self._backlog += data
        self._parse_backlog()

    def _parse_backlog(self) -> None:
        data, done, turn_end = self._backlog, 0, time.monotonic() + _TURN_SECONDS
        while done < len(data) and len(self.pipeline) < _MOST_PIPELINED and not self.transport.is_closing():
            if done and time.monotonic() > turn_end:
                self.loop.call_soon(self._parse_backlog)
                break
            done += self._feed(data[done : done + _SLICE_BYTES])
        self._backlog = data[done:]
        if bool(self._backlog) != self._is_paused_for_backlog:
            self._is_paused_for_backlog = bool(self._backlog)
            self._reading.pause_reading() if self._backlog else self._reading.resume_reading()
        if self._is_in_request and (self.cycle is None or self.cycle.response_complete):
            self._await_sender()

    def _feed(self, data: bytes) -> int:
        """Returns how many bytes the parser took."""
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade()
            return int(upgrade.args[0])
        except httptools.HttpParserError as error:
            self._refuse(400, f"The request is not valid HTTP/1.1: {error}")
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(431, f"The URL and headers exceed {MAX_HEAD_BYTES} bytes")
        self._check_header_count()
        return len(data)

    def _check_header_count(self) -> None:
        if self.headers and len(self.headers) > MAX_HEADERS:
            self._refuse(431, f"The request has more than {MAX_HEADERS} headers")

    def _decline_upgrade(self) -> None:
        """The parser takes what follows such a head for another protocol. A new one gets it without the offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(400, "This server is not a proxy")
            return
        fields = [b"%s: %s\r\n" % field for field in self.headers if field[0] not in (b"upgrade", b"http2-settings")]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._feed(b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(fields)))

    def on_message_begin(self) -> None:
        self._is_in_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._check_header_count()
        self._is_skipping = self.parser.should_upgrade() or self.transport.is_closing()
        if self._is_skipping:
            return
        self._unset_keepalive_if_required()
        self._stop_awaiting_sender()
        if self.cycle and not self.cycle.response_complete:
            self._earlier_cycles.append(self.cycle)
        if not self.url.startswith(b"/") and not httptools.parse_url(self.url).path:  # as in `GET http://host`
            self.url = b"/?" + self.url.partition(b"?")[2]
        super().on_headers_complete()
        cycle = self.cycle
        if self.expect_100_continue or not cycle.keep_alive:
            cycle.send = partial(self._send_before_closing, cycle, cycle.send)  # type: ignore[method-assign]
        if self.scope["http_version"] == "1.0":
            cycle.chunked_encoding = False
            cycle.send = partial(_send_unchunked, cycle, cycle.send)  # type: ignore[method-assign]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._is_skipping:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_skipping:
            return
        self._is_in_request = False
        self._stop_awaiting_sender()
        if self._closes_after_request:
            self._close()
        super().on_message_complete()

    # Replying

    async def _send_before_closing(
        self, cycle: RequestResponseCycle, send: Callable[[Any], Awaitable[None]], message: Any
    ) -> None:
        """A refusal may come before the body's end. To close on unread bytes would reset the connection and lose it."""
        if message["type"] == "http.response.start":
            if cycle.waiting_for_100_continue and cycle.more_body:
                cycle.keep_alive = False  # nothing tells whether this body or another request comes next
        elif cycle.more_body and not cycle.keep_alive and not message.get("more_body"):
            cycle.keep_alive = self._closes_after_request = True
            await send(message)
            if self.transport.can_write_eof() and not self.transport.is_closing():
                self.transport.write_eof()
            return
        await send(message)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._earlier_cycles:
            self._earlier_cycles.popleft()
        if self.transport.is_closing():
            self._await_reader()
        elif self._is_in_request or self._backlog:
            self._parse_backlog()

    def _refuse(self, status: int, message: str) -> None:
        """For what no route can be asked about."""
        if self.transport.is_closing():
            return
        is_own_reply = self.cycle and self.cycle.scope is self.scope and self.cycle.response_started
        is_amid_reply = any(
            cycle and cycle.response_started and not cycle.response_complete
            for cycle in (*self._earlier_cycles, self.cycle)
        )
        if not (is_amid_reply or (is_own_reply and self._is_in_request)):
            body = json.dumps({"code": status, "type": "BadRequestException", "message": message})
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode())
        self._close()

    def _close(self) -> None:
        self.transport.close()
        self._await_reader()  # closing waits until all is sent

    # A client that owes a head, or the rest of a refused body. Further bytes do not extend its time.

    def _await_sender(self) -> None:
        if not self._sender_timer:
            self._sender_timer = self.loop.call_later(self._timeout, self._drop_sender)

    def _drop_sender(self) -> None:
        if self._is_in_request:
            self._refuse(408, f"The URL and headers did not arrive within {self._timeout:g} s (client_timeout)")
        else:
            self._close()

    def _stop_awaiting_sender(self) -> None:
        if self._sender_timer:
            self._sender_timer.cancel()
            self._sender_timer = None

    def timeout_keep_alive_handler(self) -> None:
        if not self._is_in_request:
            self._close()

    # A client that does not read

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self.transport.is_closing():
            self._stop_awaiting_reader()

    def _await_reader(self) -> None:
        self._stop_awaiting_reader()
        if unsent := self.transport.get_write_buffer_size():
            self._reader_timer = self.loop.call_later(self._timeout, self._drop_if_stalled, unsent)

    def _drop_if_stalled(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._await_reader()
        else:
            self._on_stall()
            self.transport.abort()

    def _stop_awaiting_reader(self) -> None:
        if self._reader_timer:
            self._reader_timer.cancel()


class _SharedPause:
    """uvicorn and the backlog each pause reading. It goes on when both have resumed it."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._pauses = transport, 0

    def pause_reading(self) -> None:
        self._pauses += 1
        if self._pauses == 1 and not self._transport.is_closing():
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._pauses -= 1
        if not self._pauses and not self._transport.is_closing():
            self._transport.resume_reading()


async def _send_unchunked(cycle: RequestResponseCycle, send: Callable[[Any], Awaitable[None]], message: Any) -> None:
    """HTTP/1.0 has no chunks: a stream ends with the connection. uvicorn allows that only for bytes that it expects."""
    cycle.expected_content_length = len(message.get("body", b""))
    await send(message)
