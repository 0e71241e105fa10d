"""The calls themselves, over `/v1/completions`. Each prompt is a request of its own, and the server batches them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from djl_python.client.connection import Connection, Json
from djl_python.client.errors import BadRequest, ServerError
from djl_python.client.parameters import KEYWORDS, Parameters

_PROMPTS_AT_ONCE = 128  # of one call: enough to fill a batch, and too few to fill the server's queue


@dataclass(frozen=True)
class Response:
    """In a stream the text is one token's, and `generated_length` counts all so far."""

    generated_text: str
    prompt_length: int
    generated_length: int
    finish_reason: Literal["stop", "length", "none"]

    def __str__(self) -> str:
        return self.generated_text


@dataclass(frozen=True)
class QueryResult:
    response: list[str]
    time_taken: float
    model_time_taken: float = -1  # MII's value for a time that was not measured


async def query(connection: Connection, prompts: list[str], parameters: Parameters) -> QueryResult:
    began = time.perf_counter()
    responses = await generate(connection, prompts, parameters)
    return QueryResult([each.generated_text for each in responses], time.perf_counter() - began)


async def generate(connection: Connection, prompts: list[str], parameters: Parameters) -> list[Response]:
    """The first prompt to fail cancels the others."""
    waiting, responses = enumerate(prompts), {}

    async def take_turns() -> None:
        for index, prompt in waiting:
            with _in_our_terms():
                body = await _make_body(connection, prompt, parameters)
                responses[index] = _read(await connection.post("/v1/completions", body))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(prompts), _PROMPTS_AT_ONCE)):
                group.create_task(take_turns())
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [responses[index] for index in range(len(prompts))]


async def stream(connection: Connection, prompt: str, parameters: Parameters, put: Callable[[Response], None]) -> None:
    def on_event(event: Json) -> None:
        if event["choices"]:
            put(_read(event))

    streaming = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    with _in_our_terms():
        await connection.stream(
            "/v1/completions", await _make_body(connection, prompt, parameters) | streaming, on_event
        )


async def _make_body(connection: Connection, prompt: str, parameters: Parameters) -> Json:
    if not parameters.needs_prompt_length:
        return parameters.to_fields() | {"prompt": prompt}
    counted = await connection.post("/tokenize", {"model": parameters.model, "prompt": prompt})
    return parameters.to_fields(counted["count"], counted["max_model_len"]) | {"prompt": prompt}


def _read(completion: Json) -> Response:
    (choice,), usage = completion["choices"], completion["usage"]
    return Response(
        choice["text"], usage["prompt_tokens"], usage["completion_tokens"], choice["finish_reason"] or "none"
    )


@contextlib.contextmanager
def _in_our_terms() -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        if error.field in KEYWORDS:
            error.args = (str(error).replace(error.field, KEYWORDS[error.field], 1),)
            error.field = KEYWORDS[error.field]
        raise
    except KeyError as missing:
        raise ServerError(f"The reply has no {missing}. Is the model a text generator?") from None
