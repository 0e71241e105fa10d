"""DJL's management routes: list, register, describe, scale and unregister models."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from frontend.bodies import parse_body, read_body
from frontend.config.model import ModelSource, WorkerCount
from frontend.config.startup import default_name
from frontend.dialects.djl import DJL
from frontend.dialects.management_access import check_access, check_model_url
from frontend.failures import Failure, ModelNotFound
from frontend.model import ServedModel
from frontend.operation import Operation
from frontend.site import site_of
from protocol.batch import MAX_POSITIONS
from protocol.errors import InvalidRequest, LoadError
from protocol.properties import Entries, Entry
from protocol.schema import Schema

logger = logging.getLogger(__name__)

_MANAGEMENT = DJL._replace(name="Management")
_PAGE_SIZE = 100
_MAX_BODY = 2**16
_KEYS = {"min_worker": "minWorkers", "max_worker": "maxWorkers"}

Served = Callable[[Request, dict[str, Any]], Awaitable[Response]]
Label = Annotated[str, Field(max_length=256, pattern=r"^[\w.-]+$")]


class Page(Schema):
    limit: PositiveInt = _PAGE_SIZE
    next_page_token: NonNegativeInt = 0

    def cut(self, name: str, entries: list[dict[str, Any]]) -> dict[str, Any]:
        end = self.next_page_token + min(self.limit, _PAGE_SIZE)
        return _present(nextPageToken=str(end) if end < len(entries) else None) | {
            name: entries[self.next_page_token : end]
        }


class Scaling(Schema):
    min_worker: WorkerCount | None = None
    max_worker: WorkerCount | None = None


class Registration(Scaling):
    url: Annotated[str, Field(max_length=4096, pattern=r"^[^\x00-\x1f]+$")]
    model_name: Label | None = None
    model_version: Label | None = None
    synchronous: bool = True
    engine: str | None = None
    batch_size: Annotated[int, Field(ge=1, le=MAX_POSITIONS)] | None = None
    max_batch_delay: NonNegativeInt | None = None
    max_idle_time: PositiveInt | None = None
    job_queue_size: NonNegativeInt | None = None


async def list_models(request: Request, fields: dict[str, Any]) -> Response:
    listed = [
        _present(modelName=model.name, version=model.source.version, modelUrl=model.source.url, status=model.state)
        for model in site_of(request).registry
    ]
    return JSONResponse(Page.parse(fields).cut("models", listed))


async def register(request: Request, fields: dict[str, Any]) -> Response:
    body, registry = Registration.parse(fields), site_of(request).registry
    check_model_url(request, body.url)
    keys = body.model_dump(exclude={"url", "model_name", "model_version", "synchronous"}, exclude_none=True)
    overrides = _as_entries(keys, "the registration")
    name = body.model_name or default_name(body.url)
    model = registry.add(ModelSource(body.url, name, body.model_version, overrides, is_startup=False))
    model.start().add_done_callback(_log_failure)
    if not body.synchronous:
        return status(f'Model "{name}" registration scheduled.', 202)
    try:
        await model.loaded()
    except Exception:
        await registry.remove(model)
        raise
    return status(f'Model "{name}" registered.')


async def describe(request: Request, fields: dict[str, Any]) -> Response:
    workflows = [
        _present(workflowName=model.name, version=model.source.version, models=[_describe(model)])
        for model in _addressed(request)
    ]
    return JSONResponse(workflows)


async def scale(request: Request, fields: dict[str, Any]) -> Response:
    body, models = Scaling.parse(fields), _addressed(request)
    if body.max_worker is not None and (body.max_worker or 0) < max(1, body.min_worker or 0):
        raise InvalidRequest("max_worker", "must be at least 1, and at least min_worker")
    for model, pool in [(model, model.ready_pool()) for model in models]:
        maximum = body.max_worker or max(pool.max_workers // pool.copies, body.min_worker or 0)
        minimum = min(pool.min_workers // pool.copies, maximum) if body.min_worker is None else body.min_worker
        await pool.scale(minimum * pool.copies, maximum * pool.copies)
        kept = _as_entries({"min_worker": minimum, "max_worker": maximum}, "a scaling request")  # through reloads
        model.source = dataclasses.replace(model.source, overrides=model.source.overrides | kept)
    return status(
        f'Model "{models[0].name}" worker scaled. New Worker configuration min workers:{minimum} max workers:{maximum}'
    )


async def reload(request: Request, fields: dict[str, Any]) -> Response:
    models = _addressed(request)
    for model in models:
        await site_of(request).registry.reload(model.name, model.source.version)
    return status(f'Model "{models[0].name}" reloaded.')


async def unregister(request: Request, fields: dict[str, Any]) -> Response:
    models = _addressed(request)
    await asyncio.gather(*map(site_of(request).registry.remove, models))
    return status(f'Model or workflow "{models[0].name}" unregistered')


def route(
    methods: str,
    path: str,
    handle: Served,
    summary: str,
    schema: type[Schema] | None = None,
) -> Operation:
    async def endpoint(request: Request) -> Response:
        check_access(request)
        body = await read_body(request, _MAX_BODY)
        try:
            in_body = await parse_body(request, body) if body.strip() else {}
            return await handle(request, dict(request.query_params) | in_body)
        except LoadError as error:
            raise (ModelNotFound if error.status == 404 else Failure)(str(error), error.status) from None

    return Operation(
        _MANAGEMENT,
        methods,
        path,
        endpoint,
        summary,
        body=None if methods == "GET" else schema,
        query=schema,
        reply=list[dict[str, Any]] if handle is describe else dict[str, Any],
    )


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


def _addressed(request: Request) -> list[ServedModel]:
    return site_of(request).registry.versions(request.path_params["name"], request.path_params.get("version"))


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
    has_gpus = model.config and model.config.devices.groups
    device = {"deviceType": "gpu", "deviceId": 0} if has_gpus else {"deviceType": "cpu", "deviceId": -1}
    return _present(
        **description,
        batchSize=pool.settings.batch_size,
        maxBatchDelayMillis=round(pool.settings.max_batch_delay),
        maxIdleSeconds=round(pool.settings.max_idle_time),
        queueSize=pool.settings.job_queue_size,
        requestInQueue=pool.intake.waiting,
        loadedAtStartup=model.source.is_startup,
        workerGroups=[{"device": device, **group}],
        error=model.failure or None,
    )


def _as_entries(fields: dict[str, Any], source: str) -> Entries:
    return {_KEYS.get(key, key): Entry(str(value), source) for key, value in fields.items()}


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def status(text: str, code: int = 200) -> Response:
    return JSONResponse({"status": text}, code)


def _log_failure(loading: asyncio.Task[None]) -> None:
    if not loading.cancelled() and loading.exception():
        logger.error("A registered model failed to load: %s", loading.exception())
