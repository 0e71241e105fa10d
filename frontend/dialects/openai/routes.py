"""`/v1/completions` and `/v1/models`."""

import asyncio
import contextlib

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from frontend.dialects import djl
from frontend.dialects.openai import wire
from frontend.dialects.openai.completions import CompletionResponse
from frontend.dialects.openai.schema import Completion
from frontend.exchange import read_body
from frontend.failures import BadRequest
from frontend.job import Job
from frontend.model import ServedModel, TextModel
from frontend.registry import Registry
from protocol.errors import InvalidRequest
from protocol.schema import parse_json_object

router = APIRouter(prefix="/v1")

_PLACEHOLDER_NAMES = "tgi", "dummy", "lmi"  # sent by clients that assume a server has one model


@router.get("/models")
async def list_models(request: Request) -> Response:
    registry: Registry = request.app.state.registry
    models = [
        {
            "id": _public_name(model),
            "object": "model",
            "created": model.created,
            "owned_by": "rollserve",
            "root": model.config.options.model_id or model.config.name,
            "parent": None,
            "max_model_len": model.text.info.max_model_len if model.text else None,
        }
        for model in registry
    ]
    return Response(wire.dump({"object": "list", "data": models}), media_type="application/json")


@router.post("/completions")
async def create_completion(request: Request) -> Response:
    registry: Registry = request.app.state.registry
    raw = await read_body(request, max(model.config.settings.max_request_size for model in registry))
    try:
        fields = parse_json_object(raw)
        model = _find_model(registry, fields.get("model"))
        if not model.text:
            return djl.invoke(request, model, raw)
        return await _complete(request, model, model.text, Completion.read(fields, model.text.info))
    except InvalidRequest as error:
        raise BadRequest(str(error)) from error


async def _complete(request: Request, model: ServedModel, text: TextModel, body: Completion) -> Response:
    model.check_room(len(body.prompt))  # before any work is spent on it
    changed = asyncio.Event()
    jobs, echoes, prompt_tokens = [], [], 0
    for prompt in body.prompt:
        ids = prompt
        if isinstance(prompt, str):
            text.info.check_text("prompt", prompt)
            ids = await text.tokenizers.encode_async(prompt, body.add_special_tokens)
        typed = body.to_generation_request(ids, text.info)
        jobs.append(Job({"requestId": request.state.request_id}, [("data", typed.encode())], True, changed))
        prompt_tokens += len(typed.prompt_ids)
        if body.echo and (ids is prompt or typed.prompt_ids != ids):
            prompt = await text.tokenizers.decode_async(typed.prompt_ids)
        echoes.append(prompt if body.echo else "")
    model.submit(*jobs)
    return CompletionResponse(jobs, body, _public_name(model), echoes, prompt_tokens)


def _find_model(registry: Registry, name: object) -> ServedModel:
    if not isinstance(name, str | None):
        raise InvalidRequest("model", "must be a string")
    if name in _PLACEHOLDER_NAMES:
        with contextlib.suppress(BadRequest):
            return registry.find(None)
    return registry.find(name)


def _public_name(model: ServedModel) -> str:
    return model.config.options.served_model_name or model.config.options.model_id or model.config.name
