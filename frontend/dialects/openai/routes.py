"""`/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from frontend.dialects import djl
from frontend.dialects.openai import wire
from frontend.dialects.openai.replies import ChatResponse, CompletionResponse
from frontend.dialects.openai.schema import Chat, Completion
from frontend.failures import BadRequest, ModelNotFound
from frontend.job import Job
from frontend.model import ServedModel, TextModel
from frontend.registry import Registry
from frontend.site import site_of
from frontend.wakeup import Wakeup
from protocol.errors import InvalidRequest
from protocol.generation import GenerationRequest
from protocol.messages import Content
from protocol.schema import parse_json_object
from protocol.text.chat import Conversation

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


async def complete(request: Request, model: ServedModel, text: TextModel, fields: dict[str, Any]) -> Response:
    body = Completion.read(fields, text.info)
    model.check_room(len(body.prompt))  # before any work is spent on it
    requests, echoes = [], []
    for prompt in body.prompt:
        ids = prompt
        if isinstance(prompt, str):
            text.info.check_text("prompt", prompt)
            ids = await text.tokenizers.encode_async(prompt, body.add_special_tokens)
        requests.append(typed := body.to_generation_request("prompt", ids, text.info))
        if body.echo and (ids is prompt or typed.prompt_ids != ids):
            prompt = await text.tokenizers.decode_async(typed.prompt_ids)
        echoes.append(prompt if body.echo else "")
    return CompletionResponse(_submit(request, model, requests), requests, body, model.aliases[0], echoes)


async def chat(request: Request, model: ServedModel, text: TextModel, fields: dict[str, Any]) -> Response:
    body = Chat.read(fields, text.info)
    model.check_room()
    prompt = await asyncio.to_thread(lambda: text.info.chat_template.render(Conversation.read(fields)))
    text.info.check_text("messages", prompt)
    ids = await text.tokenizers.encode_async(prompt, body.add_special_tokens)
    requests = [body.to_generation_request("messages", ids, text.info)]
    return ChatResponse(_submit(request, model, requests), requests, body, model.aliases[0], [""])


def _route(path: str, serve: Callable[[Request, ServedModel, TextModel, dict[str, Any]], Awaitable[Response]]) -> Route:
    async def endpoint(request: Request) -> Response:
        content = await djl.read_content(request)
        try:
            model, fields = _find_model(request, content)
            # A handler that takes no typed requests, or that formats chats itself, gets the body as it came.
            if not model.text or (serve is chat and model.text.has_formatters):
                return djl.invoke(request, model, content)
            if isinstance(fields, InvalidRequest):
                raise fields
            return await serve(request, model, model.text, fields)
        except InvalidRequest as error:
            raise BadRequest(str(error)) from error

    return Route(path, endpoint, methods=["POST"])


ROUTES = [_route("/v1/completions", complete), _route("/v1/chat/completions", chat), Route("/v1/models", list_models)]


def _submit(request: Request, model: ServedModel, requests: list[GenerationRequest]) -> list[Job]:
    changed, properties = Wakeup(), {"requestId": request.state.request_id}
    jobs = [Job(properties, [("data", typed.encode())], True, changed) for typed in requests]
    model.submit(*jobs)
    return jobs


def _find_model(request: Request, content: Content) -> tuple[ServedModel, dict[str, Any] | InvalidRequest]:
    """The model, and the body's fields or why there are none. A raw handler may take what is not JSON."""
    fields: dict[str, Any] | InvalidRequest
    try:
        fields = parse_json_object(dict(content).get("data", b""))
    except InvalidRequest as error:
        return djl.find_named_model(request, content), error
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
