"""The ASGI application: every dialect's routes, and errors in the shape of the route that was asked."""

import json
import uuid

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from frontend.dialects import djl
from frontend.dialects.openai import routes as openai_routes
from frontend.dialects.openai import wire as openai_wire
from frontend.failures import BadRequest, Failure, MethodNotAllowed, RouteNotFound
from frontend.registry import Registry
from protocol import RELEASE
from protocol.errors import shorten


def create_app(registry: Registry) -> ASGIApp:
    app = FastAPI(title="Rollserve", version=RELEASE, openapi_url=None)
    app.state.registry = registry
    app.include_router(djl.router)
    app.include_router(openai_routes.router)
    for kind in (Failure, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond_with_error)
    return _with_request_ids(app)


async def _respond_with_error(request: Request, error: Exception) -> Response:
    match error:
        case Failure():
            failure = error
        case HTTPException(status_code=405):
            failure = MethodNotAllowed(f"{shorten(request.url.path)} does not take {request.method}")
        case HTTPException():
            failure = RouteNotFound(f"There is no route {shorten(request.url.path)}")
        case ClientDisconnect():
            failure = BadRequest("The client disconnected")
        case _:
            failure = Failure("The server failed; its log has the cause")
    error_body = openai_wire.error_body if request.url.path.startswith("/v1/") else djl.error_body
    return Response(json.dumps(error_body(failure)), failure.status, failure.headers, "application/json")


def _with_request_ids(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        request_id = request_id or str(uuid.uuid4()).encode()
        scope["state"] = {"request_id": request_id.decode("latin-1")}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id),
                    (b"cache-control", b"no-store"),
                ]
            await send(message)

        await app(scope, receive, send_with_id)

    return serve
