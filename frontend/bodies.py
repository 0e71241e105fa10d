"""Read a request's body within its limits, and work on a large one without holding up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request

from frontend.failures import ClientLeft, TooLarge, TooSlow
from frontend.site import site_of
from protocol.schema import parse_json_object

Result = TypeVar("Result")

_INLINE_BYTES = 2**14
# One thread: they would share the GIL anyway, and large bodies then wait only for each other.
_LARGE_BODIES = ThreadPoolExecutor(1, "body")


async def read_body(request: Request, limit: int | None = None) -> bytes:
    site, state = site_of(request), request.scope["state"]
    limit, timeout = limit or site.settings.max_request_size, site.settings.client_timeout
    too_large = f"The body is larger than {limit} bytes (max_request_size)"
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge(too_large)
    chunks: list[bytes] = []
    has_more = True
    while has_more:
        try:
            async with asyncio.timeout(timeout):
                message = await request.receive()
        except TimeoutError:
            raise TooSlow(f"No more of the body arrived for {timeout:g} s (client_timeout)") from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        chunks.append(chunk := message.get("body", b""))
        if state["body_bytes"] + len(chunk) > limit:
            raise TooLarge(too_large)
        site.traffic.hold(len(chunk))
        state["body_bytes"] += len(chunk)
        has_more = message.get("more_body", False)
    return await work_on_body(request, lambda: b"".join(chunks))


async def work_on_body(request: Request, work: Callable[[], Result]) -> Result:
    """Do work whose time grows with the size of the request's body."""
    if request.scope["state"]["body_bytes"] <= _INLINE_BYTES:
        return work()
    return await asyncio.wrap_future(_LARGE_BODIES.submit(work))


async def parse_body(request: Request, body: bytes) -> dict[str, Any]:
    return await work_on_body(request, lambda: parse_json_object(body, site_of(request).settings))
