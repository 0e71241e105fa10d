"""Read a request's body within its limits, and work on a large one without holding up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request

from frontend.failures import ClientLeft, TooLarge, TooSlow
from frontend.http.content_encoding import GzipDecoder, is_gzip
from frontend.http.state import AppState, record_of, state_of
from protocol.json.schema import parse_json_object

Result = TypeVar("Result")

_INLINE_BYTES = 2**14
_HUGE_BYTES = 2**20
_LOGGED_BYTES = 2**16
# One thread for each size: more would share the GIL anyway, and a body then waits only for those of its like.
_LARGE_BODIES, _HUGE_BODIES = ThreadPoolExecutor(1, "body"), ThreadPoolExecutor(1, "huge body")


async def read_body(request: Request, limit: int | None = None) -> bytes:
    """Unpacked, if it is compressed. The limit holds for what is sent, and for what that unpacks to."""
    app_state, headers = state_of(request), request.scope["headers"]
    limit, timeout = limit or app_state.settings.max_request_size, app_state.settings.client_timeout
    encodings = []
    for name, value in headers:
        if name == b"content-length" and int(value) > limit:
            raise _too_large("is larger than", limit)
        if name == b"content-encoding":
            encodings.append(value.decode("latin-1"))
    decoder = GzipDecoder() if encodings and is_gzip(",".join(encodings)) else None

    chunks: list[bytes] = []
    received, has_more = 0, True
    while has_more:
        try:
            async with asyncio.timeout(timeout):
                message = await request.receive()
        except TimeoutError:
            raise TooSlow(f"No more of the body arrived for {timeout:g} s (client_timeout)") from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        if (received := received + len(chunk)) > limit:
            raise _too_large("is larger than", limit)
        if decoder:
            async for piece in decoder.unpack(chunk):
                if request.scope["state"]["body_bytes"] + len(piece) > limit:
                    raise _too_large("unpacks to more than", limit)
                _keep(request, app_state, chunks, piece)
        else:
            _keep(request, app_state, chunks, chunk)

    if decoder:
        decoder.finish()
    body = await work_on_body(request, lambda: b"".join(chunks))
    if app_state.settings.request_log_bodies:
        record_of(request).body = body[:_LOGGED_BYTES]
    if encodings:  # handlers see the headers, which must describe the body that they get
        headers[:] = [
            (name, b"%d" % len(body) if name == b"content-length" else value)
            for name, value in headers
            if name != b"content-encoding"
        ]
    return body


def _keep(request: Request, app_state: AppState, chunks: list[bytes], chunk: bytes) -> None:
    app_state.traffic.hold(len(chunk))
    request.scope["state"]["body_bytes"] += len(chunk)
    if chunks and len(chunks[-1]) < _INLINE_BYTES:
        chunks[-1] += chunk  # an object for each dripped byte would take forty times the memory that is counted
    else:
        chunks.append(chunk)


def _too_large(relation: str, limit: int) -> TooLarge:
    return TooLarge(f"The body {relation} {limit} bytes (max_request_size)")


async def work_on_body(request: Request, work: Callable[[], Result], more_bytes: int = 0) -> Result:
    """Do work whose time grows with the size of the request's body."""
    if (size := request.scope["state"]["body_bytes"] + more_bytes) <= _INLINE_BYTES:
        return work()
    return await asyncio.wrap_future((_HUGE_BODIES if size > _HUGE_BYTES else _LARGE_BODIES).submit(work))


async def parse_body(request: Request, body: bytes) -> dict[str, Any]:
    return await work_on_body(request, lambda: parse_json_object(body, state_of(request).settings))
