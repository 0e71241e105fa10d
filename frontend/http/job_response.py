"""The HTTP side of a job: relay the reply as it is produced."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from frontend.failures import ClientLeft, Failure
from frontend.http.state import state_of
from frontend.jobs.caller import CURRENT_REQUEST
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerReader

# The scope's key for the server's own `send`. Middleware cares only for a response's head, so the chunks skip it.
SERVER_SEND = "rollserve.send"

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection"}
_SECONDS_IN_A_TURN = 0.005  # of rendering; then other tasks get the event loop
_MOST_BUFFERED_BYTES = 2**20

# Bytes, or their parts if they may take long to make. An empty part only marks a place to pause.
Rendered = bytes | Iterable[bytes]


class JobResponse(Response, ABC):
    """Streams what a dialect renders from its jobs, and cancels them if the client leaves.

    The status waits for the first byte, so a failure up to then gets a proper error response.
    A stream that has signs of life sends one whenever it has been silent for `keep_alive_interval`.
    Rendering takes short turns on the event loop, so a large reply holds up no other.
    """

    has_signs_of_life = False
    id: str | None = None  # by which the client knows the answer
    readers: Sequence[AnswerReader] = ()

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.background = None
        self._unsent: list[bytes] = []
        self._turn_ends = 0.0
        self._sent_at = time.monotonic()
        self._has_started = self._is_done = self._has_client_left = self._is_silent = False

    @abstractmethod
    def head(self) -> tuple[int, dict[str, str]]: ...

    @abstractmethod
    def render_chunk(self, job_index: int, chunk: bytes) -> Rendered: ...

    def render_end(self) -> Rendered:
        return b""

    def render_sign_of_life(self) -> Rendered:
        return b""

    def render_late_failure(self, failure: Failure) -> bytes:
        """Only a response that sends something before its end can have one."""
        raise failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send_head, self._send_body = send, scope.get(SERVER_SEND, send)
        if record := CURRENT_REQUEST.get():
            record.response_id, record.readers = self.id, self.readers
        watchers = [asyncio.create_task(self._watch_client(receive))]
        if self.has_signs_of_life:
            watchers.append(
                asyncio.create_task(self._watch_silence(state_of(Request(scope)).settings.keep_alive_interval))
            )
        try:
            await self._relay()
        except ClientLeft:
            if not self._has_started:
                raise
        finally:
            for watcher in watchers:
                watcher.cancel()
            self._end_jobs()

    async def _relay(self) -> None:
        changed = self.jobs[0].changed
        while not self._is_done:
            await changed.wait()
            self._turn_ends = time.monotonic() + _SECONDS_IN_A_TURN
            for rendered in self._render_news():
                if piece := rendered if isinstance(rendered, bytes) else await self._join(rendered):
                    self._unsent.append(piece)
                if time.monotonic() > self._turn_ends:
                    await self._let_others_run()
            if self._unsent or self._is_done:
                await self._flush(self._is_done)

    async def _join(self, parts: Iterable[bytes]) -> bytes:
        """Of a long piece, all but the end is sent meanwhile, at the pace of its reader."""
        piece = bytearray()
        for part in parts:
            if len(piece) > _MOST_BUFFERED_BYTES:
                self._unsent.append(bytes(piece))
                piece.clear()
                await self._flush(False)
            piece += part
            if time.monotonic() > self._turn_ends:
                await self._let_others_run()
        return bytes(piece)

    async def _let_others_run(self) -> None:
        await asyncio.sleep(0)
        if self._has_client_left:
            raise ClientLeft
        self._turn_ends = time.monotonic() + _SECONDS_IN_A_TURN

    async def _flush(self, is_last: bool) -> None:
        pieces, self._unsent = self._unsent, []
        self._sent_at, self._is_silent = time.monotonic(), False
        if not self._has_started:
            await self._send_head(self._start_message(sum(map(len, pieces)) if is_last and len(pieces) < 2 else None))
            self._has_started = True
        # Each piece is an HTTP chunk of its own, since some clients parse chunk by chunk.
        last = pieces.pop() if is_last and pieces else b""
        for piece in pieces:
            await self._send_body({"type": "http.response.body", "body": piece, "more_body": True})
        if is_last:
            await self._send_body({"type": "http.response.body", "body": last})

    def _render_news(self) -> Iterator[Rendered]:
        """Jobs may get further while this is read, so whether one has ended is noted before its chunks are taken."""
        failure, is_done = None, True
        for index, job in enumerate(self.jobs):
            failure, is_done = failure or job.failure, is_done and job.has_ended
            for chunk in job.take():
                yield self.render_chunk(index, chunk)
        self._is_done = is_done or bool(failure)
        if failure:
            self._end_jobs()
            if not (self._has_started or self._unsent):
                raise failure.with_traceback(None)  # one failure may serve a whole batch
            yield self.render_late_failure(failure)
        elif is_done:
            yield self.render_end()
        elif self._is_silent and not self._unsent:
            yield self.render_sign_of_life()

    def _start_message(self, length: int | None) -> dict[str, object]:
        status, headers = self.head()
        # A handler's header cannot break the response's framing, whatever it holds.
        safe = [
            (name.lower().encode(), _CONTROL_CHARACTER.sub(" ", value).strip().encode())
            for name, value in headers.items()
            if _HEADER_NAME.fullmatch(name) and name.lower() not in _FRAMING_HEADERS
        ]
        if length is not None and (length or status != 204):
            safe.append((b"content-length", str(length).encode()))
        return {"type": "http.response.start", "status": status, "headers": safe}

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_client_left = True
        self._end_jobs(ClientLeft())

    async def _watch_silence(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval if self._is_silent else self._sent_at + interval - time.monotonic())
            if time.monotonic() >= self._sent_at + interval:
                self._is_silent = True
                self.jobs[0].changed.wake()

    def _end_jobs(self, failure: Failure | None = None) -> None:
        for job in self.jobs:
            job.end(failure)
