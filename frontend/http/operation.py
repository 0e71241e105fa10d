"""A route that can describe itself, and the dialect in which it fails."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from frontend.config.server import ServerSettings
from frontend.failures import Failure
from frontend.models.registry import Registry

Endpoint = Callable[[Request], Awaitable[Response]]


class Dialect(NamedTuple):
    name: str
    error_shape: Any
    render_error: Callable[[Failure, ServerSettings], tuple[int, Any]]  # the status and the body
    stream_type: str = "text/event-stream"


class Operation(Route):
    """Endpoints read their own requests, since a dialect has its own errors. The types are for the document."""

    def __init__(
        self,
        dialect: Dialect,
        methods: str,
        path: str,
        endpoint: Endpoint,
        summary: str,
        *,
        body: Any = None,
        body_type: str = "application/json",
        query: Any = None,
        reply: Any = None,
        event: Any = None,
        needs_key: bool = True,
        is_monitoring: bool = False,
    ) -> None:
        """`event` is what the data of a server-sent event holds. Monitoring is not counted, and outlasts a drain."""
        super().__init__(path, endpoint, methods=methods.split())
        self.dialect = dialect
        self.listed_methods = methods.split()
        self.summary = summary
        self.body, self.query, self.reply, self.event = body, query, reply, event
        self.body_type = body_type
        self.needs_key = needs_key
        self.is_monitoring = is_monitoring
        self._before_name = path.partition("{name}")[0] if "{name}" in path else None

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """`{name}` is a model's. It may hold slashes, as a Hub id or a path does, and they may be escaped or not."""
        prefix, path = self._before_name, scope["path"]
        if not (prefix and path.startswith(prefix) and "/" in (rest := path.removeprefix(prefix))):
            return super().matches(scope)
        registry = scope["app"].state.rollserve.registry
        escaped = scope.get("raw_path", b"").decode("latin-1").removeprefix(prefix)
        if escaped.startswith("/") and not _known_names(rest, registry) and _known_names(rest[1:], registry):
            rest, escaped = rest[1:], escaped[1:]  # a doubled slash, not the start of an absolute path
        name = _leading_name(rest, unquote(escaped.partition("/")[0]), registry)
        match, found = super().matches({**scope, "path": f"{prefix}name{rest.removeprefix(name)}"})
        if found:
            found["path_params"]["name"] = name
        return match, found


def _leading_name(path: str, first_segment: str, registry: Registry) -> str:
    """Where plain slashes leave a doubt, a model's name and version come first, and then the longest known name."""
    if "/" in first_segment and path.startswith(first_segment):
        return first_segment
    head = path.split("/", 2)[:2]
    if any([model.name, model.source.version] == head for model in registry):
        return head[0]
    return max(_known_names(path, registry), key=len, default=head[0] or path)


def _known_names(path: str, registry: Registry) -> list[str]:
    return [name for model in registry for name in model.aliases if f"{path}/".startswith(f"{name}/")]
