"""A route that can describe itself, and the dialect in which it fails."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from frontend.config.server import ServerSettings
from frontend.failures import Failure

Endpoint = Callable[[Request], Awaitable[Response]]


class Dialect(NamedTuple):
    name: str
    error_shape: Any
    render_error: Callable[[Failure, ServerSettings], tuple[int, Any]]  # the status and the body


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
        self.needs_key = needs_key
        self.is_monitoring = is_monitoring
