"""Readiness, liveness and the metrics. None of them calls a worker."""

from functools import partial
from typing import Any, Literal

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from frontend.api.djl.errors import DJL
from frontend.failures import SHUTTING_DOWN
from frontend.http.framing import ReplySchema
from frontend.http.middleware import METRICS_PATHS
from frontend.http.operation import Operation
from frontend.http.state import AppState, state_of
from frontend.models.model import ServedModel


async def ping(request: Request) -> Response:
    app_state = state_of(request)
    startup = [model for model in app_state.registry if model.source.is_startup]
    if trouble := _server_trouble(app_state):
        status = 503
    elif any(model.state == "FAILED" for model in startup):
        status = 500
    elif all(model.can_serve for model in startup):
        status = 200
    else:
        is_loading = all(model.can_serve or model.state == "PENDING" for model in startup)
        status = 207 if is_loading and app_state.settings.allow_multi_status else 503
    # Of a model's versions, the one that is worst off speaks.
    models = sorted(app_state.registry, key=lambda model: model.health != "Healthy")
    return JSONResponse({model.name: _report(model, trouble) for model in models}, status)


async def health(request: Request, text: str = "") -> Response:
    is_ready = (await ping(request)).status_code == 200
    return (
        Response(text, media_type="text/plain" if text else None)
        if is_ready
        else JSONResponse({"error": "unhealthy", "error_type": "healthcheck"}, 503)
    )


async def live(request: Request) -> Response:
    """Loading, replacing a worker, overload and draining all pass by themselves. What fails here does not."""
    app_state = state_of(request)
    failed = [model for model in app_state.registry if model.source.is_startup and model.state == "FAILED"]
    if error := app_state.error_rates.exceeded or (failed and _headline(failed[0].failure)):
        return JSONResponse({"status": "FAILED", "error": error}, 500)
    return JSONResponse({"status": "Alive"})


async def metrics(request: Request) -> Response:
    text = state_of(request).registry.services.metrics.render(request.query_params.getlist("name[]"))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


class ModelHealth(ReplySchema):
    status: Literal["Healthy", "Unhealthy", "PENDING", "FAILED"]
    error: str | None = None


class Liveness(ReplySchema):
    status: Literal["Alive", "FAILED"]
    error: str | None = None


_PROBES = DJL._replace(name="Health", error_shape=dict[str, Any])
_probe = partial(Operation, _PROBES, needs_key=False, is_monitoring=True)
ROUTES = [
    _probe("GET POST", "/ping", ping, "Readiness: 200 once the start-up models serve", reply=dict[str, ModelHealth]),
    _probe("GET", "/live", live, "Liveness: 200 unless the server needs a restart", reply=Liveness),
    _probe("GET", "/health", health, "Readiness, as TGI and TEI give it"),
    _probe(
        "GET", "/", partial(health, text="Ollama is running"), "Readiness, with the words that Ollama's clients expect"
    ),
    *(
        Operation(_PROBES, "GET", path, metrics, "Metrics, as Prometheus text", is_monitoring=True)
        for path in METRICS_PATHS
    ),
]


def _server_trouble(app_state: AppState) -> str | None:
    return SHUTTING_DOWN if app_state.traffic.is_draining else app_state.error_rates.exceeded


def _report(model: ServedModel, trouble: str | None) -> dict[str, str]:
    cause = model.failure or model.tokenizer_failure or (model.last_crash if model.health == "Unhealthy" else trouble)
    if not cause and model.pool and model.pool.changed_files:
        cause = f"{model.pool.changed_files}; reload it"
    return {"status": model.health} | ({"error": _headline(cause)} if cause else {})


def _headline(cause: str) -> str:
    """These routes need no key, so a traceback stays in the log."""
    return cause.partition("\n")[0]
