"""DJL's management routes: list, register, describe, scale and unregister models."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from frontend.api.djl.errors import DJL
from frontend.api.management.access import check_access, check_model_url
from frontend.api.management.schema import Address, Page, Registration, Scaling
from frontend.config.model import ModelSource
from frontend.config.server import ServerConfig
from frontend.config.startup import default_name
from frontend.config.workflow import Workflow
from frontend.failures import Conflict, as_failure
from frontend.http.bodies import parse_body, read_body
from frontend.http.operation import Operation
from frontend.http.state import state_of
from frontend.loading.workflows import fetch_workflow, is_workflow
from frontend.models.model import ServedModel
from frontend.models.registry import Registry
from protocol.config.properties import Entries, Entry
from protocol.errors import InvalidRequest, LoadError
from protocol.json.schema import Schema
from protocol.system.resources import visible_gpus

logger = logging.getLogger(__name__)

_MANAGEMENT = DJL._replace(name="Management")
_MAX_BODY = 2**16
_KEYS = {"min_worker": "minWorkers", "max_worker": "maxWorkers", "device": "load_on_devices"}
_CPU = "-1", "cpu"

Served = Callable[[Request, dict[str, Any]], Awaitable[Response]]


async def list_models(request: Request, fields: dict[str, Any]) -> Response:
    listed = [
        _present(modelName=model.name, version=model.source.version, modelUrl=model.source.url, status=model.state)
        for model in state_of(request).registry
    ]
    return JSONResponse(Page.parse(fields).cut("models", listed))


async def register(request: Request, fields: dict[str, Any]) -> Response:
    body, registry = Registration.parse(fields), state_of(request).registry
    check_model_url(request, body.url)
    body.check(name for name, value in fields.items() if value is not None)
    await _check_devices(registry.services.config, body.device)
    keys = body.model_dump(exclude={"url", "model_name", "model_version", "synchronous"}, exclude_none=True)
    overrides = _as_entries(keys, "the registration")
    name = body.model_name or default_name(body.url)
    source = ModelSource(body.url, name, body.model_version, overrides, origin="registration")
    if workflow := await _read_workflow(request, source) if is_workflow(body.url) else None:
        source, models = dataclasses.replace(workflow.source, overrides=overrides), registry.add_workflow(workflow)
    else:
        models = [registry.add(source)]
    title = f'{"Workflow" if workflow else "Model"} "{source.name}"'
    for model in models:
        registry.start(model).add_done_callback(partial(_log_failure, "A registered model failed to load"))
    try:
        for model in models if body.synchronous else ():
            await model.loaded()
    except Exception:
        await (registry.remove_workflow(workflow) if workflow else registry.remove(models[0]))
        raise
    await registry.registrations.keep_model(source)
    return status(f"{title} registered.") if body.synchronous else status(f"{title} registration scheduled.", 202)


async def _read_workflow(request: Request, source: ModelSource) -> Workflow:
    workflow = await asyncio.to_thread(fetch_workflow, source)
    adapters = [step.adapter.src for step in workflow.steps.values() if step.adapter]
    for url in (*(member.url for member in workflow.models.values()), *adapters):
        check_model_url(request, url)
    return workflow


async def describe(request: Request, fields: dict[str, Any]) -> Response:
    registry = state_of(request).registry
    groups = [(each.source, registry.models_of(each)) for each in registry.workflows_named(*_address(request, fields))]
    described = [
        _present(workflowName=source.name, version=source.version, models=list(map(_describe, models)))
        for source, models in groups or [(model.source, [model]) for model in _addressed(request, fields)]
    ]
    return JSONResponse(described)


async def scale(request: Request, fields: dict[str, Any]) -> Response:
    body, registry = Scaling.parse(fields), state_of(request).registry
    async with registry.reloading:  # a reload that is under way has read the settings, and would lose the change
        models = _addressed(request, fields)
        for model in models:
            body.check(_new_to(model, fields))
            _check_group(model, body.device)
    scaling = asyncio.gather(*(_scale(registry, model, body) for model in models))
    if not body.synchronous:
        scaling.add_done_callback(partial(_log_failure, "A model failed to scale"))
        return status(f'Model "{models[0].name}" scaling scheduled.', 202)
    minimum, maximum = (await scaling)[-1]
    return status(
        f'Model "{models[0].name}" worker scaled. New Worker configuration min workers:{minimum} max workers:{maximum}'
    )


async def reload(request: Request, fields: dict[str, Any]) -> Response:
    models = _addressed(request, fields)
    for model in models:
        await state_of(request).registry.reload(model.name, model.source.version)
    return status(f'Model "{models[0].name}" reloaded.')


async def unregister(request: Request, fields: dict[str, Any]) -> Response:
    registry, (name, version) = state_of(request).registry, _address(request, fields)
    workflows = registry.workflows_named(name, version)
    stored = [each.to_source() for each in registry.registrations.stored.models if each.name == name]
    stored = [each for each in stored if version in (None, each.version)]  # perhaps not restored
    models = _addressed(request, fields) if workflows or registry.matching(name, version) or not stored else []
    if not workflows and (owners := [model.source.workflow for model in models if model.source.workflow]):
        raise Conflict(f"{name} is a part of the workflow {owners[0]}; unregister that")
    try:
        for source in (*stored, *(model.source for model in models)):
            await registry.registrations.drop_model(source)
    finally:
        await asyncio.gather(*map(registry.remove_workflow, workflows), *map(registry.remove, models))
    return status(f'Model or workflow "{name if workflows or not models else models[0].name}" unregistered')


def route(methods: str, path: str, handle: Served, summary: str, schema: type[Schema] | None = None) -> Operation:
    async def endpoint(request: Request) -> Response:
        check_access(request)
        body = await read_body(request, _MAX_BODY)
        try:
            in_body = await parse_body(request, body) if body.strip() else {}
            return await handle(request, dict(request.query_params) | in_body)
        except LoadError as error:
            raise as_failure(error) from None

    in_body = None if methods == "GET" else schema
    reply = list[dict[str, Any]] if handle is describe else dict[str, Any]
    return Operation(_MANAGEMENT, methods, path, endpoint, summary, body=in_body, query=schema, reply=reply)


ROUTES = [
    route("GET", "/models", list_models, "List the models", Page),
    route("POST", "/models", register, "Register a model", Registration),
    *(
        operation
        for path in ("/models/{name}", "/models/{name}/{version}")
        for operation in (
            route("GET", path, describe, "Describe a model and its workers"),
            route("PUT", path, scale, "Scale a model", Scaling),
            route("DELETE", path, unregister, "Unregister a model"),
            route("POST", f"{path}/reload", reload, "Load a model's files anew, with no downtime"),
        )
    ),
]


def _address(request: Request, fields: dict[str, Any]) -> tuple[str, str | None]:
    in_path, in_fields = request.path_params.get("version"), Address.parse(fields).model_version
    if in_path and in_fields and in_path != in_fields:
        raise InvalidRequest("model_version", "is not the version in the path")
    return request.path_params["name"], in_path or in_fields or None


def _addressed(request: Request, fields: dict[str, Any]) -> list[ServedModel]:
    return state_of(request).registry.members(*_address(request, fields))


async def _scale(registry: Registry, model: ServedModel, body: Scaling) -> tuple[int, int]:
    """Returns the new bounds. They and the rest go into the model's source, which a reload reads."""
    pool, before = model.ready_pool(), model.source
    old_bounds, old_settings = (pool.min_workers, pool.max_workers), pool.settings
    maximum = body.max_worker or max(pool.max_workers // pool.copies, body.min_worker or 0)
    minimum = min(pool.min_workers // pool.copies, maximum) if body.min_worker is None else body.min_worker
    changes = body.model_dump(include={"max_idle_time", "job_queue_size"}, exclude_none=True)
    pool.change_settings(old_settings.model_copy(update=changes))
    if {"min_worker", "max_worker"} & body.model_fields_set:
        changes |= {"min_worker": minimum, "max_worker": maximum}
    model.source = dataclasses.replace(before, overrides=before.overrides | _as_entries(changes, "a scaling request"))
    try:
        await pool.scale_or_reload(minimum * pool.copies, maximum * pool.copies)
    except LoadError:
        if model.state == "READY":  # else it was stopped meanwhile
            model.source = before
            pool.change_settings(old_settings)
            pool.min_workers, pool.max_workers = old_bounds
        raise
    if model in registry:
        await registry.registrations.keep_model(model.source)
    return minimum, maximum


def _new_to(model: ServedModel, fields: dict[str, Any]) -> list[str]:
    """The fields, less those that only repeat how the model was registered."""
    settings = model.ready_pool().settings
    present = {
        "url": model.source.url,
        "model_name": model.name,
        "engine": settings.engine,
        "batch_size": settings.batch_size,
        "max_batch_delay": round(settings.max_batch_delay),
    }
    return [name for name, value in fields.items() if value is not None and str(value) != str(present.get(name))]


def _check_group(model: ServedModel, device: str | None) -> None:
    """A model has one group of workers, which its description gives."""
    names = ("0", "gpu0") if _has_gpus(model) else _CPU
    if device and device not in names:
        raise InvalidRequest("device", f"must be {names[0]} or absent, since all of a model's workers scale together")


async def _check_devices(server: ServerConfig, devices: str | None) -> None:
    """Where there are GPUs, the load checks their numbers."""
    if not devices or devices in (*_CPU, "*") or server.cluster:
        return
    gpus = await asyncio.to_thread(visible_gpus, server.environment)
    if not gpus:
        raise InvalidRequest("device", "must be -1 or absent, since this server has no GPU")


def _has_gpus(model: ServedModel) -> bool:
    return bool(model.config and model.config.devices.groups)


def _describe(model: ServedModel) -> dict[str, Any]:
    description = {"modelName": model.name, "modelUrl": model.source.url, "status": model.health}
    if not (pool := model.pool):
        return _present(**description, loadedAtStartup=model.source.is_startup, error=model.failure or None)
    workers = [
        {
            "id": replica.id,
            "startTime": replica.start_time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "status": "UNLOADING" if replica.is_retiring else "READY" if replica.is_up else "LOADING",
        }
        for replica in pool.replicas
    ]
    group = {
        "minWorkers": pool.min_workers // pool.copies,
        "maxWorkers": pool.max_workers // pool.copies,
        "workers": workers,
    }
    device = {"deviceType": "gpu", "deviceId": 0} if _has_gpus(model) else {"deviceType": "cpu", "deviceId": -1}
    return _present(
        **description,
        batchSize=pool.settings.batch_size,
        maxBatchDelayMillis=round(pool.settings.max_batch_delay),
        maxIdleSeconds=round(pool.settings.max_idle_time),
        queueSize=pool.settings.job_queue_size,
        requestInQueue=pool.dispatcher.waiting,
        loadedAtStartup=model.source.is_startup,
        workerGroups=[{"device": device, **group}],
        error=model.failure or (pool.changed_files and f"{pool.changed_files}; reload it") or None,
    )


def _as_entries(fields: dict[str, Any], source: str) -> Entries:
    return {_KEYS.get(key, key): Entry(str(value), source) for key, value in fields.items()}


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def status(text: str, code: int = 200) -> Response:
    return JSONResponse({"status": text}, code)


def _log_failure(what: str, work: asyncio.Future[Any]) -> None:
    if not work.cancelled() and work.exception():
        logger.error("%s: %s", what, work.exception())
