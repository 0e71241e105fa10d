"""Clients of a running server, with DeepSpeed-MII's calls. Importing this loads no model code."""

from djl_python.client.clients import AsyncClient, Client
from djl_python.client.completions import QueryResult, Response
from djl_python.client.errors import (
    BadRequest,
    ConnectionFailed,
    Error,
    NotFound,
    ServerError,
    Timeout,
    Unauthorized,
    Unavailable,
)
from djl_python.client.streams import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "BadRequest",
    "Client",
    "ConnectionFailed",
    "Error",
    "NotFound",
    "QueryResult",
    "Response",
    "ServerError",
    "Stream",
    "Timeout",
    "Unauthorized",
    "Unavailable",
]
