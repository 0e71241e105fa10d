"""DJL's routes for LoRA adapters: list, register, describe, update and unregister."""

import dataclasses
import json
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from frontend.api.management.access import check_model_url
from frontend.api.management.models import Served, route, status
from frontend.api.management.schema import Address, Label, Page
from frontend.config.urls import local_path
from frontend.failures import ClientError, Conflict
from frontend.http.state import state_of
from frontend.models.adapters import RegisteredAdapter
from frontend.models.model import ServedModel
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema

Source = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]+$")]


class ModelAddress(Address):
    model_name: str | None = None


class AdapterChange(Schema):
    name: str | None = None
    src: Source | None = None
    preload: bool | None = None
    pin: bool | None = None


class AdapterRegistration(Schema):
    name: Label
    src: Source
    preload: bool = True
    pin: bool = False


async def list_adapters(request: Request, fields: dict[str, Any]) -> Response:
    adapters = _model(request, fields).ready_pool().adapters
    return JSONResponse(Page.parse(fields).cut("adapters", list(map(_describe, adapters))))


async def describe(request: Request, fields: dict[str, Any]) -> Response:
    return JSONResponse(_describe(_model(request, fields).ready_pool().adapters.find(request.path_params["adapter"])))


async def register(request: Request, fields: dict[str, Any]) -> Response:
    model, body = _model(request, fields), AdapterRegistration.parse(fields)
    if body.name in model.aliases:
        raise Conflict(f"{body.name} is the name of the model itself")
    adapter = RegisteredAdapter(
        body.name, _locate(request, model, body.src), body.preload, body.pin, *_passed_on(request, fields)
    )
    await model.ready_pool().adapters.register(adapter)
    await state_of(request).registry.registrations.keep_adapter(model, adapter)
    return status(f"Adapter {adapter.alias or adapter.name} registered")


async def update(request: Request, fields: dict[str, Any]) -> Response:
    model, body = _model(request, fields), AdapterChange.parse(fields)
    adapters, (alias, parameters) = model.ready_pool().adapters, _passed_on(request, fields)
    old = adapters.find(request.path_params["adapter"])
    if body.name not in (None, old.name):
        raise InvalidRequest("name", "cannot change; unregister the adapter, and register it anew")
    if body.src and body.src != old.src and _locate(request, model, body.src) != old.src:
        raise InvalidRequest("src", "cannot change; unregister the adapter, and register it anew")
    if old.pin and body.pin is False:
        raise InvalidRequest("pin", "cannot be undone; unregister the adapter, and register it anew")
    changes = body.model_dump(exclude={"name", "src"}, exclude_none=True)
    new = dataclasses.replace(old, **changes, alias=alias or old.alias, parameters=old.parameters | parameters)
    await adapters.update(new)
    await state_of(request).registry.registrations.keep_adapter(model, new)
    return status(f"Adapter {alias or old.alias or old.name} updated")


async def unregister(request: Request, fields: dict[str, Any]) -> Response:
    model, name = _model(request, fields), request.path_params["adapter"]
    adapters, registrations = model.ready_pool().adapters, state_of(request).registry.registrations
    if name not in adapters and await registrations.drop_adapter(model, name):  # it was not restored
        return status(f"Adapter {name} unregistered")
    await adapters.unregister(adapter := adapters.find(name))
    await registrations.drop_adapter(model, name)
    return status(f"Adapter {adapter.alias or adapter.name} unregistered")


def _between_reloads(change: Served) -> Served:
    """A reload copies the list when it begins, and would lose a change made meanwhile."""

    async def serve(request: Request, fields: dict[str, Any]) -> Response:
        async with state_of(request).registry.reloading:
            return await change(request, fields)

    return serve


ROUTES = [
    operation
    for path in ("/adapters", "/models/{name}/adapters")
    for operation in (
        route("GET", path, list_adapters, "List a model's adapters", Page),
        route("POST", path, _between_reloads(register), "Register an adapter", AdapterRegistration),
        route("GET", path + "/{adapter}", describe, "Describe an adapter"),
        route("DELETE", path + "/{adapter}", _between_reloads(unregister), "Unregister an adapter"),
        route("POST", path + "/{adapter}/update", _between_reloads(update), "Update an adapter", AdapterChange),
    )
]


def _model(request: Request, fields: dict[str, Any]) -> ServedModel:
    registry, address = state_of(request).registry, ModelAddress.parse(fields)
    version = address.model_version
    model = registry.find(request.path_params.get("name", address.model_name), version, ["generator"])
    if len(registry.versions(model.name, version)) > 1:
        raise ClientError(f"{model.name} has several versions; name one with model_version")
    model.ready_pool()
    if not model.takes_adapters:
        raise ClientError(f"{model.name} takes no LoRA adapters: that needs option.enable_lora, and a handler for them")
    return model


def _locate(request: Request, model: ServedModel, src: str) -> str:
    """A relative path begins in the model's folder."""
    if "://" in src and not src.startswith("file:"):
        raise InvalidRequest("src", "must be a folder on the server")
    folder = model.ready_pool().folder
    path = local_path(src if src.startswith(("file:", "~")) else str(folder / src))
    if not (path and path.is_relative_to(folder.resolve())):
        check_model_url(request, str(path))
    return str(path)


def _passed_on(request: Request, fields: dict[str, Any]) -> tuple[str | None, dict[str, str]]:
    parameters = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    return request.headers.get("x-amzn-sagemaker-adapter-alias"), parameters


def _describe(adapter: RegisteredAdapter) -> dict[str, Any]:
    return {"name": adapter.name, "src": adapter.src, "preload": adapter.preload, "pin": adapter.pin}
