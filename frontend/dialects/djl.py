"""DJL Serving's inference routes. The body goes to the handler untouched, and its reply comes back the same way."""

import json
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from frontend.exchange import JobResponse, read_body
from frontend.failures import BatchFailed, Failure, ItemFailed
from frontend.job import Job
from frontend.model import ServedModel
from frontend.registry import Registry
from protocol import batch

router = APIRouter()

# Headers become the call's properties, so a client must not be able to send these.
_RESERVED_PROPERTIES = {batch.BATCH_SIZE, batch.RESET, batch.TYPED, batch.CANCELLED, "handler"}


@router.get("/ping")
async def ping(request: Request) -> Response:
    """200 when every model can serve."""
    registry: Registry = request.app.state.registry
    statuses = {model.config.name: {"status": "Healthy" if model.is_healthy else "Unhealthy"} for model in registry}
    return JSONResponse(statuses, 200 if all(model.is_healthy for model in registry) else 503)


@router.post("/invocations")
async def invocations(request: Request) -> Response:
    registry: Registry = request.app.state.registry
    model = registry.find(request.query_params.get("model_name") or request.headers.get("model_name"))
    model.check_room()
    return invoke(request, model, await read_body(request, model.config.settings.max_request_size))


def invoke(request: Request, model: ServedModel, body: bytes) -> Response:
    properties = {name: value for name, value in request.headers.items() if name not in _RESERVED_PROPERTIES}
    properties["requestId"] = request.state.request_id
    content = [(name, value.encode()) for name, value in request.query_params.multi_items() if name != "data"]
    model.submit(job := Job(properties, [*content, ("data", body)]))
    return _HandlerResponse([job])


def error_body(failure: Failure) -> dict[str, Any]:
    if isinstance(failure, ItemFailed):
        return {"code": failure.status, "error": failure.message}
    if isinstance(failure, BatchFailed):
        empty = {"properties": {}, "content": {"keys": [], "values": []}, "cancelled": False}
        return {"code": failure.status, "message": "Batch inference failed", "error": failure.message} | empty
    return {"code": failure.status, "type": failure.djl_type, "message": failure.message}


class _HandlerResponse(JobResponse):
    def head(self) -> tuple[int, dict[str, str]]:
        return self.jobs[0].status, self.jobs[0].headers

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        return chunk

    def render_end(self) -> bytes:
        return b""

    def render_late_failure(self, failure: Failure) -> bytes:
        # Stream readers look for `error`, and an SSE reader would skip a bare line.
        body = json.dumps(error_body(failure) | {"error": failure.message}).encode()
        is_sse = any(value.startswith("text/event-stream") for value in self.jobs[0].headers.values())
        return b"data: %s\n\n" % body if is_sse else body
