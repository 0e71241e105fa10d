"""One address that the server listens on."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from frontend.config.server import ServerConfig
from frontend.http.connection import HttpConnection
from protocol.errors import LoadError

_BACKLOG = 2048
_UNSENT_BYTES = 2**17
# Longer than load balancers keep an idle connection, or they would send requests into ones that we just closed.
_KEEP_ALIVE_SECONDS = 620
_SECONDS_TO_FLUSH = 2  # for last words to reach clients at shutdown


class Listener:
    def __init__(self, address: str, config: ServerConfig) -> None:
        """Binds at once, so that a busy port is reported before a long load. Connections are refused until `open`."""
        self._address = address
        self._client_timeout = config.settings.client_timeout
        self._server: uvicorn.Server | None = None
        self._path = Path(address.removeprefix("unix:")) if address.startswith("unix:") else None
        self._tls = None
        if address.startswith("https:"):
            from frontend.http.tls import create_tls_context  # its imports would slow every other start

            self._tls = create_tls_context(config)
        with self._explaining_errors():
            self._socket = self._bind_path(self._path) if self._path else self._bind_port()
        self.is_local = bool(self._path) or is_loopback(self._socket.getsockname()[0])

    def curl(self, path: str) -> list[str]:
        """The start of a command that reaches `path` here."""
        if self._path:
            return ["curl", "--unix-socket", str(self._path), f"http://localhost{path}"]
        host, port = self._socket.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return ["curl", "--insecure", f"https://{place}{path}"] if self._tls else ["curl", f"http://{place}{path}"]

    async def open(self, app: ASGIApp, on_stall: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            date_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        # uvicorn's own `serve` would take over the signals, and wake ten times a second.
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        with self._explaining_errors():
            self._socket.listen(_BACKLOG)
        await server.startup([])  # it has no setting for the time of a TLS handshake, so we accept for it
        accepting = await asyncio.get_running_loop().create_server(
            partial(HttpConnection, config, server.server_state, self._client_timeout, on_stall),
            sock=self._socket,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=self._client_timeout if self._tls else None,
        )
        server.servers.append(accepting)
        self._server = server

    async def close(self, grace: float) -> None:
        if self._server:
            self._server.config.timeout_graceful_shutdown = max(int(grace), _SECONDS_TO_FLUSH)
            await self._server.shutdown()
        self._socket.close()
        if self._path:
            self._path.unlink(missing_ok=True)

    def _bind_port(self) -> socket.socket:
        parts = urlsplit(self._address)
        bound = socket.socket(socket.AF_INET6 if ":" in (parts.hostname or "") else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Else the kernel would take megabytes for a reader that has stalled, and hide a slow reader's progress.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        bound.bind((parts.hostname, (443 if self._tls else 80) if parts.port is None else parts.port))
        return bound

    @staticmethod
    def _bind_path(path: Path) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)):
                path.unlink()  # left by a server that was killed
        bound = socket.socket(socket.AF_UNIX)
        bound.bind(str(path))
        return bound

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot listen on {self._address}: {getattr(error, 'strerror', None) or error}") from None


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
