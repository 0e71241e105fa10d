"""`/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

import asyncio
import contextlib
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from frontend.bodies import parse_body, work_on_body
from frontend.dialects import djl
from frontend.dialects.openai import wire
from frontend.dialects.openai.replies import ChatResponse, CompletionResponse
from frontend.dialects.openai.schema import Chat, Completion, Generation
from frontend.failures import BadRequest, ModelNotFound
from frontend.job import Job
from frontend.model import ServedModel, TextModel
from frontend.operation import Operation
from frontend.registry import Registry
from frontend.site import site_of
from frontend.wakeup import Wakeup
from protocol.errors import InvalidRequest
from protocol.generation import GenerationRequest
from protocol.messages import Content
from protocol.text.chat import Conversation, Message

_PLACEHOLDER_NAMES = "tgi", "dummy", "lmi"  # sent by clients that assume a server has one model


async def list_models(request: Request) -> Response:
    models = {
        model.aliases[0]: {
            "id": model.aliases[0],
            "object": "model",
            "created": model.created,
            "owned_by": "rollserve",
            "root": (model.config and model.config.options.model_id) or model.name,
            "parent": None,
            "max_model_len": model.text.info.max_model_len if model.text else None,
        }
        for model in site_of(request).registry
    }
    return Response(wire.dump({"object": "list", "data": list(models.values())}), media_type="application/json")


class _Prepared(NamedTuple):
    body: Generation
    requests: list[GenerationRequest]
    echoes: list[str]


async def _prepare_completion(request: Request, text: TextModel, fields: dict[str, Any]) -> _Prepared:
    body = await work_on_body(request, lambda: Completion.read(fields, text.info))
    requests, echoes = [], []
    for prompt in body.prompt:
        ids = prompt
        if isinstance(prompt, str):
            text.info.check_text("prompt", prompt)
            ids = await text.tokenizers.encode_async(prompt, body.add_special_tokens)
        typed = await work_on_body(request, partial(body.to_generation_request, "prompt", ids, text.info))
        requests.append(typed)
        if body.echo and (ids is prompt or typed.prompt_ids != ids):
            prompt = await text.tokenizers.decode_async(typed.prompt_ids)
        echoes.append(prompt if body.echo else "")
    return _Prepared(body, requests, echoes)


async def _prepare_chat(request: Request, text: TextModel, fields: dict[str, Any]) -> _Prepared:
    body = await work_on_body(request, lambda: Chat.read(fields, text.info))
    conversation = await work_on_body(request, lambda: Conversation.read(fields))
    prompt = await asyncio.to_thread(text.info.render_chat, conversation)
    text.info.check_text("messages", prompt)
    ids = await text.tokenizers.encode_async(prompt, body.add_special_tokens)
    return _Prepared(body, [body.to_generation_request("messages", ids, text.info)], [""])


async def _generate(request: Request, is_chat: bool) -> Response:
    content = await djl.read_content(request)
    try:
        model, fields = await _find_model(request, content)
        # A handler that takes no typed requests, or that formats chats itself, gets the body as it came.
        if not model.text or (is_chat and model.text.has_formatters):
            return await djl.invoke(request, model, content)
        if isinstance(fields, str):
            raise InvalidRequest(None, fields)
        with model.reserving():
            body, requests, echoes = await (_prepare_chat if is_chat else _prepare_completion)(
                request, model.text, fields
            )
    except InvalidRequest as error:
        raise BadRequest(str(error)) from error
    changed, properties = Wakeup(), djl.own_properties(request)
    jobs = [Job(properties, [("data", typed.encode())], True, changed) for typed in requests]
    model.submit(*jobs)
    return (ChatResponse if is_chat else CompletionResponse)(jobs, requests, body, model.aliases[0], echoes)


class ChatCompletion(Chat):
    messages: list[Message]


ROUTES = [
    Operation("POST", "/v1/completions", partial(_generate, is_chat=False), "Complete a prompt", Completion),
    Operation(
        "POST", "/v1/chat/completions", partial(_generate, is_chat=True), "Answer a conversation", ChatCompletion
    ),
    Operation("GET", "/v1/models", list_models, "List the models"),
]


async def _find_model(request: Request, content: Content) -> tuple[ServedModel, dict[str, Any] | str]:
    """The model, and the body's fields or why there are none. A raw handler may take what is not JSON."""
    try:
        fields = await parse_body(request, dict(content).get("data", b""))
    except InvalidRequest as error:
        return djl.find_named_model(request, content), error.problem
    if djl.read_model_fields(request, content)[0]:
        return djl.find_named_model(request, content), fields
    if not isinstance(name := fields.get("model"), str | None):
        raise InvalidRequest("model", "must be a string")
    return _find_by_name(site_of(request).registry, name), fields


def _find_by_name(registry: Registry, name: str | None) -> ServedModel:
    try:
        return registry.find(name)
    except ModelNotFound:
        # DJL never looks at `model`, so any name reaches a lone handler that gets raw bodies.
        with contextlib.suppress(BadRequest):
            only = registry.find(None)
            if name in _PLACEHOLDER_NAMES or not only.text or only.text.has_formatters:
                return only
        raise
