"""Requests that the server makes of itself, whose replies it keeps instead of sending them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Scope

from frontend.failures import ClientLeft, ItemFailed
from frontend.http.job_response import SERVER_SEND, JobResponse
from frontend.http.state import state_of
from protocol.wire.messages import Content

Result = TypeVar("Result")

_OF_ONE_BODY = "content-length", "transfer-encoding"


@dataclass
class KeptReply:
    status: int = 0  # until the head has come
    headers: dict[str, str] = field(default_factory=dict)
    chunks: list[bytes] = field(default_factory=list)
    entries: Content = field(default_factory=list)  # the handler's, of which the body is one

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks)

    def as_response(self) -> Response:
        response = Response(self.body, self.status)
        response.raw_headers += [
            (name.encode(), value.encode("latin-1")) for name, value in self.headers.items() if value
        ]
        return response

    async def fill(self, request: Request, response: Response, on_chunk: Callable[[int], None]) -> None:
        """Raises the failure of a response that has sent nothing yet. `on_chunk` gets each one's size."""

        async def keep(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = ((name.decode(), value.decode("latin-1")) for name, value in message["headers"])
                self.status = message["status"]
                self.headers = {name: value for name, value in headers if name not in _OF_ONE_BODY}
            elif chunk := message.get("body"):
                self.chunks.append(bytes(chunk))
                on_chunk(len(chunk))

        await response(request.scope, request.receive, keep)


def inner_request(request: Request, headers: Mapping[str, str] | None = None) -> Request:
    """With these headers over the request's own; an empty one is left out. Its client never leaves."""
    merged = {name: value for name, value in request.headers.items() if name not in _OF_ONE_BODY} | dict(headers or {})
    scope = {key: value for key, value in request.scope.items() if key != SERVER_SEND}
    scope["headers"] = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in merged.items() if value]
    return Request(scope, asyncio.get_running_loop().create_future)


async def keep_whole(request: Request, response: Response) -> KeptReply:
    """A reply is to become a body, so it has the limit of one. Raises any failure, also a late one."""
    reply, size, limit = KeptReply(), 0, state_of(request).settings.max_request_size

    def count(more: int) -> None:
        nonlocal size
        if (size := size + more) > limit:
            raise ItemFailed(f"A model's reply is larger than {limit} bytes (max_request_size)")

    await reply.fill(request, response, count)
    if isinstance(response, JobResponse):
        if failure := next((job.failure for job in response.jobs if job.failure), None):
            raise failure.with_traceback(None)
        reply.entries = response.jobs[0].entries if len(response.jobs) == 1 else []
    return reply


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """The work is cancelled if the client leaves."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, watcher = asyncio.ensure_future(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientLeft
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


async def call_application(
    app: ASGIApp, target: str, headers: Iterable[tuple[str, bytes]], body: bytes, more: Scope | None = None
) -> AsyncIterator[Message]:
    """A whole POST, from the API key on. Its messages come at the pace of their reader, who cancels it by leaving."""
    path, _, query = target.partition("?")
    scope = {"type": "http", "method": "POST", "path": path, "raw_path": path.encode(), "query_string": query.encode()}
    sent = [(name.lower().encode(), value) for name, value in headers if name.lower() not in _OF_ONE_BODY]
    incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message](1)
    incoming.put_nowait({"type": "http.request", "body": body})
    serving = asyncio.ensure_future(app({**scope, "headers": sent, **(more or {})}, incoming.get, outgoing.put))
    try:
        while True:
            yield (message := await outgoing.get())
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await asyncio.wait([serving])
                return
    finally:
        serving.cancel()
