"""Ollama's routes that run a model."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.responses import Response

from frontend.api.answering import AnswerResponse
from frontend.api.encoding import Encoding, EncodingResponse, Rows, render_vectors
from frontend.api.ollama import models
from frontend.api.ollama.errors import OLLAMA
from frontend.api.ollama.replies import LineWriter, OllamaLine, name_asked, nanoseconds, render_line
from frontend.api.ollama.schema import OllamaChat, OllamaPrompt
from frontend.api.typed_request import GENERATORS, ApiCall, typed_route
from frontend.http.framing import JSON_HEADERS, ReplySchema, dump, json_response
from frontend.http.state import record_of, state_of
from protocol.chat.infill import Infill
from protocol.chat.pipeline import Chat
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema, as_list
from protocol.wire.encoding import MAX_INPUTS


async def chat(call: ApiCall) -> Response:
    body = await call.parse(OllamaChat)
    return await _answer(call, body) if body.messages else _report_loaded(call, body)


async def generate(call: ApiCall) -> Response:
    body = await call.parse(OllamaPrompt)
    if not (body.prompt or body.suffix or body.images):
        return _report_loaded(call, body)
    info = call.generator.info
    if info.chat_template.source and not (body.raw or body.suffix):
        return await _answer(call, body)
    if body.images:
        raise InvalidRequest("images", "need the chat template, so they cannot go with raw or suffix")
    options = await call.work(lambda: body.to_options(info, is_raw=True))
    field, prompt = ("suffix", Infill(body.prompt, body.suffix)) if body.suffix else ("prompt", body.prompt)
    job = await call.submit_text(field, prompt, options)
    return AnswerResponse(LineWriter(call, job, None, False, options.alternatives is not None), body.stream)


async def _answer(call: ApiCall, body: OllamaChat | OllamaPrompt) -> Response:
    info = call.generator.info
    chat = await call.work(lambda: Chat(body.to_conversation(), body.to_options(info), info))
    job, plan = await call.submit_chat(chat)
    writer = LineWriter(call, job, plan, isinstance(body, OllamaChat), chat.options.alternatives is not None)
    return AnswerResponse(writer, body.stream)


def _report_loaded(call: ApiCall, body: OllamaChat | OllamaPrompt) -> Response:
    """With nothing to answer, Ollama loads or unloads the model. Only one of the library's leaves."""
    if body.asks_to_unload:
        state_of(call.request).library.expire(call.model)
    line = render_line(name_asked(call), isinstance(body, OllamaChat), "", {})
    ending = {"done": True, "done_reason": "unload" if body.asks_to_unload else "load"}
    return Response(dump(line | ending) + b"\n", headers=JSON_HEADERS)


class OllamaEmbed(Schema):
    model: str | None = None
    input: Annotated[
        list[str], Field(max_length=MAX_INPUTS, fail_fast=True), BeforeValidator(as_list, str | list[str])
    ] = Field([])
    truncate: bool = True
    dimensions: int | None = None


class OllamaVectors(ReplySchema):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


async def embed(call: ApiCall) -> Response:
    encoder, body = call.encoder("embedding"), await call.parse(OllamaEmbed)
    encoding = Encoding(call.request, call.model, encoder, body.dimensions, normalize=True)

    def render(rows: Rows) -> Iterator[bytes]:
        took = {"total_duration": nanoseconds(time.monotonic() - record_of(call.request).began_at), "load_duration": 0}
        yield dump({"model": name_asked(call), **took, "prompt_eval_count": sum(encoding.lengths)})[:-1]
        yield b',"embeddings":'
        yield from render_vectors(rows)
        yield b"}"

    if body.input in ([], [""]):
        return Response(b"".join(render(iter(()))), headers=JSON_HEADERS)
    await encoding.submit("input", body.input, "right" if body.truncate else None)
    return EncodingResponse(encoding, render)


class OllamaEmbedOne(Schema):
    model: str | None = None
    prompt: str = ""


async def embed_one(call: ApiCall) -> Response:
    encoder, body = call.encoder("embedding"), await call.parse(OllamaEmbedOne)
    if not body.prompt:
        return json_response({"embedding": []})
    await (encoding := Encoding(call.request, call.model, encoder)).submit("prompt", [body.prompt], "right")
    return EncodingResponse(encoding, lambda rows: [b'{"embedding":%s}' % to_json(next(rows).tolist())])


_route = partial(typed_route, OLLAMA)
ROUTES = [
    _route("/api/chat", chat, GENERATORS, "Answer a chat", OllamaChat, OllamaLine, OllamaLine),
    _route("/api/generate", generate, GENERATORS, "Answer a prompt", OllamaPrompt, OllamaLine, OllamaLine),
    _route("/api/embed", embed, ["embedding"], "Embed texts", OllamaEmbed, OllamaVectors),
    _route("/api/embeddings", embed_one, ["embedding"], "Embed one text", OllamaEmbedOne, dict[str, list[float]]),
    *models.ROUTES,
]
