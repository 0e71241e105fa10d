"""Ollama's routes that describe models. Every model that is served counts as pulled and as loaded."""

import hashlib
from functools import partial

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from frontend.api.answering import Json
from frontend.api.ollama.errors import OLLAMA
from frontend.api.ollama.replies import LINE_HEADERS, render_time
from frontend.api.typed_request import ANY_KIND, ApiCall, find_model
from frontend.http.bodies import parse_body, read_body
from frontend.http.framing import JSON_HEADERS, dump, json_response
from frontend.http.operation import Operation
from frontend.http.state import state_of
from frontend.models.model import ServedModel
from protocol.chat.infill import find_infill_tokens
from protocol.chat.template.probe import traits_of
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
    for model in list(state_of(request).registry):
        if typed := model.state == "READY" and (model.text or model.encoder):
            loaded = {"expires_at": _FOR_EVER, "size_vram": 0, "context_length": typed.info.max_model_len}
            entry = _describe_files(model) | {"capabilities": await _capabilities(model)}
            entry |= loaded if are_loaded else {"modified_at": render_time(model.created)}
            for name in (model.aliases[0], *(adapter.name for adapter in model.adapters)):
                entries.setdefault(name, {"name": name, "model": name} | entry)
    return json_response({"models": list(entries.values())})


async def show(request: Request) -> Response:
    call, _ = await _find(request)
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
    """Nothing is downloaded, so any other model is not found."""
    _, body = await _find(request)
    return Response(dump({"status": "success"}) + b"\n", headers=LINE_HEADERS if body.stream else JSON_HEADERS)


async def _find(request: Request) -> tuple[ApiCall, ModelName]:
    body = ModelName.parse(await parse_body(request, await read_body(request)))
    call = ApiCall(request, find_model(request, [], {"model": body.model}, ANY_KIND), {})
    call.model.ready_pool()
    return call, body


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
    _route("POST", "/api/pull", pull, "Succeed for a model that is served", body=ModelName, event=Json),
]
