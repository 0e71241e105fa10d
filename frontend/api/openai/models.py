"""`/v1/models`: the models and adapters that a request may name."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from frontend.api.openai import shapes
from frontend.api.openai.errors import OPENAI
from frontend.http.framing import json_response
from frontend.http.operation import Operation
from frontend.http.state import may_use, record_of, state_of, usable_models


async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": list((await _cards(request)).values())})


async def retrieve_model(request: Request) -> Response:
    registry, name = state_of(request).registry, request.path_params["model"]
    if name not in (cards := await _cards(request)):
        record_of(request).check_model(*(model := registry.versions(name)[0]).all_names)
        name = model.aliases[0]
    return json_response(cards[name])


async def _cards(request: Request) -> dict[str, dict[str, Any]]:
    """By id. Generators come first, since load generators take the first entry."""
    registry = usable_models(request)
    models = {
        model.aliases[0]: {
            "id": model.aliases[0],
            "object": "model",
            "created": model.created,
            "owned_by": "rollserve",
            "root": (model.config and model.config.options.model_id) or model.name,
            "parent": None,
            "max_model_len": typed.info.max_model_len if (typed := model.text or model.encoder) else None,
        }
        for model in sorted(registry, key=lambda model: bool(model.encoder))
    }
    adapters = {
        adapter.name: models[model.aliases[0]] | {"id": adapter.name, "root": adapter.name, "parent": model.aliases[0]}
        for model in registry
        for adapter in model.adapters
        if adapter.name not in models
    }
    local = {
        each.name: {"id": each.name, "object": "model", "created": int(each.modified), "owned_by": "rollserve"}
        | {"root": each.name, "parent": None, "max_model_len": None}
        for each in await state_of(request).library.list_unloaded()
        if may_use(request, each.name)
    }
    return models | adapters | local


ROUTES = [
    Operation(OPENAI, "GET", "/v1/models", list_models, "List the models", reply=shapes.ModelList),
    Operation(OPENAI, "GET", "/v1/models/{model:path}", retrieve_model, "Describe a model", reply=shapes.ModelCard),
]
