"""The ASGI application of one listener: its routes, and errors in the shape of the route that was asked."""

import json

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from frontend.api import cohere, health, infill, kserve, openapi, shared_paths
from frontend.api.anthropic import routes as anthropic
from frontend.api.anthropic.errors import ANTHROPIC
from frontend.api.batches import routes as batch_routes
from frontend.api.batches.runner import Batches
from frontend.api.djl import routes as djl
from frontend.api.djl.errors import DJL
from frontend.api.management import adapters as adapter_management
from frontend.api.management import models as management
from frontend.api.management import workflows as workflow_management
from frontend.api.ollama import routes as ollama
from frontend.api.ollama.errors import OLLAMA
from frontend.api.openai import audio, embeddings, tokens
from frontend.api.openai import routes as openai
from frontend.api.openai.errors import OPENAI
from frontend.api.responses import routes as responses
from frontend.api.tei import routes as tei
from frontend.api.tgi import routes as tgi
from frontend.api.ui import routes as ui
from frontend.failures import (
    INTERNAL_ERROR,
    Failure,
    MethodNotAllowed,
    RouteNotFound,
    ServiceUnavailable,
    Unprocessable,
)
from frontend.http.middleware import Middleware
from frontend.http.operation import Dialect, Operation
from frontend.http.state import AppState, state_of
from protocol.errors import InvalidRequest, shorten

_INFERENCE = (
    *(djl, openai, embeddings, tokens, audio, responses, batch_routes, anthropic, ollama),
    *(cohere, infill, kserve, tgi, tei, shared_paths, ui),
)
# For paths that are no route's.
_BY_PREFIX = {"/v1/messages": ANTHROPIC, "/v1/": OPENAI, "/v2/": kserve.KSERVE, "/api/": OLLAMA, "": DJL}


def route_table(serves_inference: bool = True, serves_management: bool = True) -> list[Operation]:
    managing = [adapter_management, management, workflow_management] if serves_management else []
    modules = [*(_INFERENCE if serves_inference else ()), health, *managing, openapi]
    return [operation for module in modules for operation in module.ROUTES]


def create_app(app_state: AppState, batches: Batches | None = None) -> ASGIApp:
    routes = route_table(app_state.serves_inference, app_state.serves_management)
    app = Starlette(routes=routes)
    app.state.rollserve, app.state.batches = app_state, batches
    app.state.response_stores, app.state.polled_replies = {}, {}  # by tenant
    app.state.dialects = {route.path: route.dialect for route in reversed(routes)}  # a path's first route speaks for it
    for kind in (Failure, InvalidRequest, HTTPException, Exception):
        app.add_exception_handler(kind, _respond_with_error)
    return Middleware(app, routes, app_state, _respond_with_error)


async def _respond_with_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case Failure():
            failure = error
        case InvalidRequest():
            failure = Unprocessable(error)
        case HTTPException(status_code=405):
            failure = MethodNotAllowed(f"{shorten(path)} does not take {request.method}")
        case HTTPException():
            failure = RouteNotFound(f"There is no route {shorten(path)}")
        case _:
            failure = Failure(INTERNAL_ERROR)
    request.state.is_unavailable = isinstance(failure, ServiceUnavailable)
    dialect, app_state = _dialect_of(request), state_of(request)
    status, body = dialect.render_error(failure, app_state.settings)
    if dialect.name == "TGI":
        app_state.registry.services.metrics.tgi.count_refusal(body["error_type"])
    return Response(json.dumps(body), status, failure.headers, "application/json")


def _dialect_of(request: Request) -> Dialect:
    """On a path that several dialects share, the endpoint says which one it found."""
    path = request.scope["path"]
    by_prefix = next(dialect for prefix, dialect in _BY_PREFIX.items() if path.startswith(prefix))
    by_path = request.app.state.dialects.get(path, by_prefix)
    dialect: Dialect = request.scope["state"].get("dialect", by_path)
    return dialect
