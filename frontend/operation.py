"""A route that can describe itself."""

from collections.abc import Awaitable, Callable

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


class Operation(Route):
    """Endpoints read their own requests, since a dialect has its own errors. The schemas are for the document."""

    def __init__(
        self,
        methods: str,
        path: str,
        endpoint: Callable[[Request], Awaitable[Response]],
        summary: str,
        body: type[BaseModel] | None = None,
        query: type[BaseModel] | None = None,
        needs_key: bool = True,
    ) -> None:
        super().__init__(path, endpoint, methods=methods.split())
        self.listed_methods = methods.split()
        self.summary = summary
        self.body = body
        self.query = query
        self.needs_key = needs_key
