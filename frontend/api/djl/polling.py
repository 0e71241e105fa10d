"""`x-synchronous: false`: the reply waits in memory, and the client fetches it in pieces with a token."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response

from frontend.api.djl.calls import CUSTOM_ATTRIBUTES
from frontend.failures import INTERNAL_ERROR, ClientError, Failure
from frontend.http.inner_requests import KeptReply, inner_request
from frontend.http.state import own_store, record_of, state_of

logger = logging.getLogger(__name__)

STARTING_TOKEN, _NEXT_TOKEN, _MAX_ITEMS = "x-starting-token", "x-next-token", "x-max-items"
_REPLY_BYTES, _CHUNK_BYTES = 2**12, 64  # about what each takes beside its text


@dataclass(eq=False)
class _Polled:
    task: asyncio.Task[None] = field(init=False)
    reply: KeptReply = field(default_factory=KeptReply)
    failure: Failure | None = None
    size: int = 0
    used_at: float = field(default_factory=time.monotonic)


class PolledReplies:
    """Those of one API key, bounded in bytes and in age. The one that was asked for longest ago goes first."""

    def __init__(self, most_bytes: int, most_seconds: float) -> None:
        self._most_bytes, self._most_seconds = most_bytes, most_seconds
        self._replies: OrderedDict[str, _Polled] = OrderedDict()
        self._size = 0

    def add(self, token: str, polled: _Polled) -> None:
        self._replies[token] = polled
        self.grow(token, _REPLY_BYTES)

    def find(self, token: str) -> _Polled | None:
        self._trim()
        if polled := self._replies.get(token):
            polled.used_at = time.monotonic()
            self._replies.move_to_end(token)
        return polled

    def grow(self, token: str, size: int) -> None:
        if polled := self._replies.get(token):
            polled.size += size
            self._size += size
            self._trim()

    def remove(self, token: str) -> None:
        if polled := self._replies.pop(token, None):
            self._size -= polled.size
            polled.task.cancel()

    def _trim(self) -> None:
        while oldest := next(iter(self._replies.items()), None):
            if self._size <= self._most_bytes and time.monotonic() - oldest[1].used_at <= self._most_seconds:
                return
            self.remove(oldest[0])


def is_wanted(properties: dict[str, str]) -> bool:
    return properties.get("x-synchronous", "").strip().lower() == "false"


async def start(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    """A request that the queue refuses fails at once. What goes wrong later is the answer to a poll."""
    store, traffic, state = _store_of(request), state_of(request).traffic, request.scope["state"]
    inner, token, polled = inner_request(request), secrets.token_urlsafe(24), _Polled()
    response = await answer(inner)

    async def keep() -> None:
        try:
            await polled.reply.fill(inner, response, lambda size: store.grow(token, size + _CHUNK_BYTES))
        except Failure as failure:
            polled.failure = failure.with_traceback(None)
        except Exception:
            logger.exception("A polled request failed")
            polled.failure = Failure(INTERNAL_ERROR)

    # It stays inside the server, with its body, after its client has gone.
    traffic.requests += 1
    held, state["body_bytes"] = state["body_bytes"], 0
    polled.task = asyncio.create_task(keep())
    record_of(request).hold()
    polled.task.add_done_callback(lambda _: traffic.leave(held))
    polled.task.add_done_callback(lambda _: record_of(request).release())
    await asyncio.sleep(0)  # only a task that has begun ends its jobs when it is cancelled
    store.add(token, polled)
    return Response(headers=_offering(token))


def poll(request: Request, properties: dict[str, str]) -> Response:
    store, token = _store_of(request), properties[STARTING_TOKEN]
    try:
        most = int(properties.get(_MAX_ITEMS, "-1"))
    except ValueError:
        raise ClientError(f"{_MAX_ITEMS} must be a whole number") from None
    if not (polled := store.find(token)):
        raise ClientError(f"Invalid {STARTING_TOKEN}: it is unknown, used up or expired")
    if polled.failure:
        store.remove(token)
        raise polled.failure
    if not (reply := polled.reply).status:
        return Response(status_code=202, headers=_offering(token))
    taken = reply.chunks[: most if most >= 0 else None]
    del reply.chunks[: len(taken)]
    store.grow(token, -sum(len(chunk) + _CHUNK_BYTES for chunk in taken))
    if not (has_more := bool(reply.chunks) or not polled.task.done()):
        store.remove(token)
    return KeptReply(reply.status, reply.headers | (_offering(token) if has_more else {}), taken).as_response()


def _offering(token: str) -> dict[str, str]:
    """SageMaker passes on only its own header."""
    return {_NEXT_TOKEN: token, CUSTOM_ATTRIBUTES: f"{_NEXT_TOKEN}={token}"}


def _store_of(request: Request) -> PolledReplies:
    stores: dict[str, PolledReplies] = request.app.state.polled_replies
    return own_store(request, stores, PolledReplies)
