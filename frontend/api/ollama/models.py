"""Ollama's routes that describe, pull and delete models. Every model that is served counts as pulled."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Mapping
from functools import partial

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from frontend.api.answering import Json
from frontend.api.management.access import check_access
from frontend.api.ollama.errors import OLLAMA
from frontend.api.ollama.replies import LINE_HEADERS, render_time
from frontend.api.typed_request import ANY_KIND, ApiCall, find_model
from frontend.config.urls import DEFAULT_TAG
from frontend.failures import Conflict, Forbidden, ModelNotFound
from frontend.http.bodies import parse_body, read_body
from frontend.http.framing import JSON_HEADERS, dump, json_response
from frontend.http.inner_requests import while_connected
from frontend.http.operation import Operation
from frontend.http.state import may_use, state_of, usable_models
from frontend.loading import hub_cache
from frontend.loading.hub_cache import LocalModel, find_local
from frontend.models.model import ServedModel
from protocol.chat.infill import find_infill_tokens
from protocol.chat.template.probe import traits_of
from protocol.errors import LoadError, shorten
from protocol.json.schema import Schema
from protocol.wire.messages import MODEL_FOLDER

VERSION = "0.33.0"  # of the API that we follow. Clients compare it with the least that they need.

_FOR_EVER = "2300-01-01T00:00:00Z"


class ModelName(Schema):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))
    stream: bool = True


async def version(request: Request) -> Response:
    return json_response({"version": VERSION})


async def list_models(request: Request, are_loaded: bool = False) -> Response:
    entries: dict[str, Json] = {}
    library = state_of(request).library
    for model in usable_models(request):
        # Front ends offer every tag for chat, but `ps` is asked what takes the memory.
        if model.state == "READY" and ((typed := model.text or model.encoder) or are_loaded):
            left = library.seconds_left(model)
            expiry = _FOR_EVER if left is None else render_time(time.time() + left)
            loaded = {"expires_at": expiry, "size_vram": 0, "context_length": typed.info.max_model_len if typed else 0}
            entry = _describe_files(model) | {"capabilities": await _capabilities(model)}
            entry |= loaded if are_loaded else {"modified_at": render_time(model.created)}
            for name in (model.aliases[0], *(adapter.name for adapter in model.adapters)):
                entries.setdefault(name, {"name": name, "model": name} | entry)
    for local in [] if are_loaded else await library.list_unloaded():
        if may_use(request, local.name):
            entries[local.name] = _describe_local(local)
    return json_response({"models": list(entries.values())})


async def show(request: Request) -> Response:
    call = await _find(request, (await _read_name(request)).model)
    model, capabilities = call.model, await _capabilities(call.model)
    details, context = _describe_files(model)["details"], (model.text or call.encoder()).info.max_model_len
    family = details["family"]
    described = {
        "general.architecture": family,
        "general.basename": call.model_name,
        f"{family}.context_length": context,
    }
    # Clients take this for a Go template, and look in it for what the model can do.
    fields = {"tools": "Tools", "thinking": "Think", "insert": "Suffix"}
    template = "".join(f"{{{{ .{fields[each]} }}}}" for each in capabilities if each in fields) + "{{ .Prompt }}"
    return json_response(
        {
            "template": template,
            "parameters": f"num_ctx {context}",
            "details": details,
            "model_info": described,
            "capabilities": capabilities,
            "modified_at": render_time(model.created),
        }
    )


async def pull(request: Request) -> Response:
    """A model that is there needs no right to manage. Only a server with a library downloads."""
    app_state, body = state_of(request), await _read_name(request)
    headers = LINE_HEADERS if body.stream else JSON_HEADERS
    is_served = bool(app_state.registry.matching(body.model.removesuffix(DEFAULT_TAG)))
    if not app_state.library.is_on:
        await _find(request, body.model)
    elif not is_served and not await asyncio.to_thread(find_local, body.model):
        check_access(request)
        lines = _download(body.model, app_state.registry.services.config.environment)
        if body.stream:
            return StreamingResponse((dump(line) + b"\n" async for line in lines), headers=headers)
        if "error" in (last := (await while_connected(request, _collect(lines)))[-1]):
            raise ModelNotFound(last["error"])
    return Response(dump({"status": "success"}) + b"\n", headers=headers)


async def _download(name: str, environment: Mapping[str, str]) -> AsyncIterator[Json]:
    try:
        async with contextlib.aclosing(hub_cache.pull(name, environment)) as lines:
            async for line in lines:
                yield line
    except LoadError as error:
        yield {"error": str(error)}


async def _collect(lines: AsyncIterator[Json]) -> list[Json]:
    return [line async for line in lines]


async def delete(request: Request) -> Response:
    check_access(request)
    app_state, body = state_of(request), await _read_name(request)
    if not app_state.library.is_on:
        raise Forbidden("Only a server with a library deletes models; start it with --library")
    if not (local := await asyncio.to_thread(find_local, body.model)):
        raise ModelNotFound(f"There is no local model {shorten(body.model)}")
    await app_state.library.unload(local.name)
    if app_state.registry.matching(local.name):
        raise Conflict(f"{local.name} is being served; unregister it first")
    await asyncio.to_thread(hub_cache.remove_local, local.name)
    return json_response({})


def _describe_local(local: LocalModel) -> Json:
    details = {"parent_model": "", "format": local.format, "family": "", "families": [], "parameter_size": ""}
    return dict.fromkeys(("name", "model"), local.name) | {
        "size": local.size,
        "digest": hashlib.sha256(bytes(local.path)).hexdigest(),
        "details": details | {"quantization_level": local.name.partition(":")[2]},
        "modified_at": render_time(local.modified),
    }


async def _read_name(request: Request) -> ModelName:
    return ModelName.parse(await parse_body(request, await read_body(request)))


async def _find(request: Request, name: str) -> ApiCall:
    call = ApiCall(request, await find_model(request, [], {"model": name}, ANY_KIND), {})
    call.model.ready_pool()
    return call


def _describe_files(model: ServedModel) -> Json:
    ready = model.ready_pool().ready
    files, source = (ready.files, ready.properties.get(MODEL_FOLDER, "")) if ready else ({}, "")
    family = (model.text and model.text.info.model_type) or "unknown"
    details = {
        "parent_model": "",
        "format": "gguf" if any(name.endswith(".gguf") for name in (source, *files)) else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": (model.config and model.config.options.quantize) or "",
    }
    digest = hashlib.sha256(repr((model.name, sorted((name, each.stamp) for name, each in files.items()))).encode())
    return {"size": sum(each.size for each in files.values()), "digest": digest.hexdigest(), "details": details}


async def _capabilities(model: ServedModel) -> list[str]:
    if not (text := model.text):
        return ["embedding"] if model.kind == "embedding" else []
    able = {
        "completion": True,
        "tools": text.info.chat_template.source,
        "thinking": traits_of(text.info).thought_format,
        "vision": text.info.image_placeholder,
        "insert": await text.tokenizers.run(0, find_infill_tokens),
    }
    return [name for name, is_able in able.items() if is_able]


_route = partial(Operation, OLLAMA, reply=Json)
ROUTES = [
    _route("GET", "/api/version", version, "The version of Ollama's API that this server follows"),
    _route("GET", "/api/tags", list_models, "List the models"),
    _route("GET", "/api/ps", partial(list_models, are_loaded=True), "List the loaded models"),
    _route("POST", "/api/show", show, "Describe a model", body=ModelName),
    _route("POST", "/api/pull", pull, "Download a model", body=ModelName, event=Json),
    _route("DELETE", "/api/delete", delete, "Delete a local model", body=ModelName),
]
