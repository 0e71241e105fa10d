"""HTTP to one server: timeouts, retries, and every failure as one of our errors."""

import asyncio
import contextlib
import email.utils
import itertools
import json
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any

import aiohttp

from djl_python.client import background
from djl_python.client.errors import ConnectionFailed, Error, ServerError, Timeout, Unavailable, error_for
from protocol.errors import shorten
from protocol.remote import split_events

Json = dict[str, Any]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8


@dataclass(frozen=True)
class Connection:
    url: str
    api_key: str | None = field(repr=False)
    timeout: float | None
    retries: int
    ssl: SSLContext | bool

    async def post(self, path: str, body: Json) -> Json:
        async with self._open(path, body) as reply:
            return self._parse(await reply.read())

    async def stream(self, path: str, body: Json, on_event: Callable[[Json], None]) -> None:
        async with self._open(path, body) as reply:
            rest = b""
            async for piece in reply.content.iter_any():
                events, rest = split_events(rest + piece)
                for data in events:
                    if data == b"[DONE]":
                        return
                    on_event(self._parse(data))
        raise ConnectionFailed(f"The stream from {self.url} ended early")

    @contextlib.asynccontextmanager
    async def _open(self, path: str, body: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving before the reply's end closes its connection, which frees the server's slot."""
        for tries in itertools.count():
            try:
                reply = await self._send(path, body)
                break
            except (Unavailable, ConnectionFailed) as error:
                asked = error.retry_after or 0
                if tries >= self.retries or (self.timeout and asked > self.timeout):
                    raise
            # Clients that were refused together must not come back together.
            await asyncio.sleep(asked + min(_FIRST_PAUSE * 2**tries, _LONGEST_PAUSE) * random.uniform(0.5, 1))
        with self._translating_errors():
            async with reply:
                yield reply

    async def _send(self, path: str, body: Json) -> aiohttp.ClientResponse:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        limits = aiohttp.ClientTimeout(total=None, sock_read=self.timeout)
        with self._translating_errors():
            async with asyncio.timeout(self.timeout):
                reply = await background.session().post(
                    self.url + path, json=body, headers=headers, timeout=limits, ssl=self.ssl
                )
            if reply.ok:
                return reply
            async with reply:
                error = _read_error(reply.status, await reply.read())
        error.retry_after = _seconds_in(reply.headers.get("Retry-After", ""))
        raise error

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Timeout(f"{self.url} was silent for {self.timeout} s") from None
        except aiohttp.ClientError as error:
            raise ConnectionFailed(f"The connection to {self.url} failed: {error}") from error

    def _parse(self, data: bytes) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(fields := json.loads(data), dict):
                if "error" not in fields:
                    return fields
                raise _read_error(None, data)
        raise ServerError(f"{self.url} sent what is no JSON object: {shorten(repr(data))}")


def _read_error(status: int | None, body: bytes) -> Error:
    try:
        detail = json.loads(body)["error"]
        if isinstance(detail, str):  # TGI's shape, which /tokenize has until it has found the model
            return error_for(status, detail)
        return error_for(status, detail["message"], detail["param"])
    except (ValueError, KeyError, TypeError):  # a proxy's page, say
        return error_for(
            status, f"The server answered {status or 'with'}: {shorten(body.decode(errors='replace'), 300)}"
        )


def _seconds_in(retry_after: str) -> float | None:
    if retry_after.isdecimal():
        return int(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return max(0, email.utils.mktime_tz(date) - time.time()) if date else None
