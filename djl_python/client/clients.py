"""What users call. Both clients check the arguments, start the call on the background loop, and wait in their way."""

import asyncio
import inspect
import math
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from ssl import SSLContext
from typing import Any, TypeVar, overload

from djl_python.client import background, completions
from djl_python.client.completions import QueryResult, Response
from djl_python.client.connection import Connection
from djl_python.client.errors import bad_argument
from djl_python.client.parameters import Parameters
from djl_python.client.streams import AsyncStream, Begin, Stream
from protocol.errors import InvalidRequest
from protocol.remote import read_target

Result = TypeVar("Result")
Prompts = str | Iterable[str]
StreamingFn = Callable[[list[Response]], object]


class _BaseClient:
    def __init__(
        self,
        url: str = "http://127.0.0.1:8080",
        model: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        retries: int = 3,
        ssl: SSLContext | bool = True,
    ) -> None:
        """`timeout` is the most seconds that the server may stay silent, before a reply or within one."""
        if timeout is not None and not 0 < timeout < math.inf:
            raise bad_argument("timeout", f"must be finite and above 0, or None, got {timeout}")
        try:
            self._connection = Connection(*read_target(url, api_key), timeout, retries, ssl)
        except InvalidRequest as invalid:
            raise bad_argument(invalid.field, invalid.problem) from None
        self._model = model
        self._calls: set[Future[Any]] = set()

    def query_async(self, request: Mapping[str, Prompts], **parameters: Any) -> Future[QueryResult]:
        """The future is already running. Cancelling it frees the server's slots."""
        return background.RunningFuture(self._query(request, parameters))

    def close(self) -> None:
        """Cancel the calls that are running. A client holds nothing else."""
        for call in list(self._calls):
            call.cancel()

    def _query(self, request: Mapping[str, Prompts], keywords: dict[str, Any]) -> Future[QueryResult]:
        if not isinstance(request, Mapping) or set(request) != {"query"}:
            raise bad_argument("request", 'must be {"query": text_or_list}')
        return self._start(completions.query(self._connection, _as_list(request["query"]), self._read(keywords)))

    def _generate(self, prompts: Prompts, keywords: dict[str, Any]) -> Future[list[Response]]:
        return self._start(completions.generate(self._connection, _as_list(prompts), self._read(keywords)))

    def _streaming(self, prompt: Prompts, keywords: dict[str, Any]) -> Begin:
        prompts, parameters = _as_list(prompt), self._read(keywords)
        if len(prompts) != 1:
            raise bad_argument("prompts", f"a stream takes one, got {len(prompts)}")
        return lambda put: self._start(completions.stream(self._connection, prompts[0], parameters, put))

    def _read(self, keywords: dict[str, Any]) -> Parameters:
        return Parameters.read({"model": self._model} | keywords)

    def _start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        self._calls.add(call := background.start(work))
        call.add_done_callback(self._calls.discard)
        return call


class Client(_BaseClient, AbstractContextManager["Client"]):
    """Safe from any thread, and inside any running event loop."""

    def query(self, request: Mapping[str, Prompts], **parameters: Any) -> QueryResult:
        return _wait_for(self._query(request, parameters))

    @overload
    def generate(self, prompts: Prompts, streaming_fn: None = None, **parameters: Any) -> list[Response]: ...

    @overload
    def generate(self, prompts: Prompts, streaming_fn: StreamingFn, **parameters: Any) -> None: ...

    def generate(
        self, prompts: Prompts, streaming_fn: StreamingFn | None = None, **parameters: Any
    ) -> list[Response] | None:
        if not streaming_fn:
            return _wait_for(self._generate(prompts, parameters))
        with Stream(self._streaming(prompts, parameters)) as tokens:
            for token in tokens:
                streaming_fn([token])
        return None

    __call__ = generate

    def stream(self, prompt: str, **parameters: Any) -> Stream:
        return Stream(self._streaming(prompt, parameters))

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient, AbstractAsyncContextManager["AsyncClient"]):
    """It belongs to no event loop, so any number of them can share it."""

    async def query(self, request: Mapping[str, Prompts], **parameters: Any) -> QueryResult:
        return await asyncio.wrap_future(self._query(request, parameters))

    @overload
    async def generate(self, prompts: Prompts, streaming_fn: None = None, **parameters: Any) -> list[Response]: ...

    @overload
    async def generate(self, prompts: Prompts, streaming_fn: StreamingFn, **parameters: Any) -> None: ...

    async def generate(
        self, prompts: Prompts, streaming_fn: StreamingFn | None = None, **parameters: Any
    ) -> list[Response] | None:
        if not streaming_fn:
            return await asyncio.wrap_future(self._generate(prompts, parameters))
        async with AsyncStream(self._streaming(prompts, parameters)) as tokens:
            async for token in tokens:
                if inspect.isawaitable(pending := streaming_fn([token])):
                    await pending
        return None

    __call__ = generate

    def stream(self, prompt: str, **parameters: Any) -> AsyncStream:
        return AsyncStream(self._streaming(prompt, parameters))

    async def __aexit__(self, *_: object) -> None:
        self.close()


def _as_list(prompts: Prompts) -> list[str]:
    listed = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else [prompts]
    if not all(isinstance(prompt, str) for prompt in listed):
        raise bad_argument("prompts", "must be a string or a list of strings")
    return listed


def _wait_for(call: Future[Result]) -> Result:
    try:
        return call.result()
    finally:
        call.cancel()  # on Ctrl-C
