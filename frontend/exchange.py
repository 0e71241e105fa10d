"""The HTTP side of a job: relay the reply as it is produced."""

import asyncio
import re
from abc import ABC, abstractmethod

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from frontend.failures import ClientLeft, Failure
from frontend.job import Job

# The scope's key for the server's own `send`. Middleware cares only for a response's head, so the chunks skip it.
SERVER_SEND = "rollserve.send"

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection"}


class JobResponse(Response, ABC):
    """Streams what a dialect renders from its jobs, and cancels them if the client leaves.

    The status waits for the first byte, so a failure up to then gets a proper error response.
    """

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.background = None

    @abstractmethod
    def head(self) -> tuple[int, dict[str, str]]: ...

    @abstractmethod
    def render_chunk(self, job_index: int, chunk: bytes) -> bytes: ...

    @abstractmethod
    def render_end(self) -> bytes: ...

    @abstractmethod
    def render_late_failure(self, failure: Failure) -> bytes: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            await self._relay(send, scope.get(SERVER_SEND, send))
        finally:
            watcher.cancel()
            self._end_jobs()

    async def _relay(self, send_head: Send, send_body: Send) -> None:
        changed, has_started, is_done = self.jobs[0].changed, False, False
        while not is_done:
            await changed.wait()
            pieces, is_done = self._render_news(has_started)
            if not has_started and (pieces or is_done):
                await send_head(self._start_message(sum(map(len, pieces)) if is_done and len(pieces) < 2 else None))
                has_started = True
            # Each piece is an HTTP chunk of its own, since some clients parse chunk by chunk.
            last = pieces.pop() if is_done and pieces else b""
            for piece in pieces:
                await send_body({"type": "http.response.body", "body": piece, "more_body": True})
            if is_done:
                await send_body({"type": "http.response.body", "body": last})

    def _render_news(self, has_started: bool) -> tuple[list[bytes], bool]:
        """What there is to send, and whether it is the end."""
        pieces, failure, is_done = [], None, True
        for index, job in enumerate(self.jobs):
            for chunk in job.take():
                if piece := self.render_chunk(index, chunk):
                    pieces.append(piece)
            failure, is_done = failure or job.failure, is_done and job.has_ended
        if failure:
            self._end_jobs()
            if not (has_started or pieces):
                raise failure.with_traceback(None)  # one failure may serve a whole batch
            return [*pieces, self.render_late_failure(failure)], True
        if is_done and (end := self.render_end()):
            pieces.append(end)
        return pieces, is_done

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
        self._end_jobs(ClientLeft())

    def _end_jobs(self, failure: Failure | None = None) -> None:
        for job in self.jobs:
            job.end(failure)
