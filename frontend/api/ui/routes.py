"""The page's files, which are the same for everyone and need no key, and the state that it polls, which does."""

import time
from importlib import resources
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from frontend.api.openai.errors import OPENAI
from frontend.batching.rolling_batch import RollingBatcher
from frontend.http.framing import json_response
from frontend.http.operation import Operation
from frontend.http.state import state_of, usable_models
from frontend.models.model import ServedModel
from frontend.models.replica import Replica

_PAGE = OPENAI._replace(name="Live page")
_STARTED_AT = time.time()
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSETS = (
    "style.css",
    "icon.svg",
    "main.js",
    "server.js",
    "playground.js",
    "requests.js",
    "transcript.js",
    "dashboard.js",
)
# Should a model's text ever get into the markup, it still could not run or load anything.
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}


def _file_route(path: str, name: str) -> Operation:
    async def serve(request: Request) -> Response:
        content = resources.files(__package__).joinpath("static", name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    return Operation(_PAGE, "GET", path, serve, f"The live page's {name}", needs_key=False, is_monitoring=True)


async def _state(request: Request) -> Response:
    """Counts only: callers with different keys must not see each other's text."""
    server = {"time": time.monotonic(), "started_at": _STARTED_AT, "is_draining": state_of(request).traffic.is_draining}
    return json_response(server | {"models": list(map(_describe_model, usable_models(request)))})


def _describe_model(model: ServedModel) -> dict[str, Any]:
    pool = model.pool
    return {
        "name": model.name,
        "version": model.source.version,
        "status": model.health,
        "generates": bool(model.text),
        "chats": bool(model.text and model.text.info.chat_template.source),
        "queued": pool.dispatcher.waiting if pool else 0,
        "tokens": pool.dispatcher.tokens if pool else 0,
        "crashes": model.crashes,
        "workers": list(map(_describe_worker, pool.replicas)) if pool else [],
    }


def _describe_worker(replica: Replica) -> dict[str, Any]:
    batch = replica.batcher if isinstance(replica.batcher, RollingBatcher) else None
    return {
        "id": replica.id,
        "status": "starting" if not replica.is_up else "retiring" if replica.is_retiring else "up",
        "running": replica.load,
        "capacity": replica.batcher.capacity if replica.batcher else 0,
        "kv_usage": batch and batch.kv_usage,
        "slots": [
            {"id": held.job.number, "tokens": held.job.tokens, "is_paused": held.is_paused}
            for held in (batch.positions if batch else ())
        ],
    }


ROUTES = [
    _file_route("/ui", "index.html"),
    *(_file_route(f"/ui/{name}", name) for name in _ASSETS),
    Operation(_PAGE, "GET", "/ui/state", _state, "What the page draws", reply=dict[str, Any], is_monitoring=True),
]
