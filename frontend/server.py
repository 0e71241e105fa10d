"""The life of the server: bind, load, serve, stop."""

import asyncio
import contextlib
import json
import logging
import os
import shlex
import signal
import socket
from collections.abc import Iterator
from urllib.parse import quote

import uvicorn
import uvloop

from frontend.app import create_app
from frontend.config import ModelConfig
from frontend.console import Console
from frontend.model import ServedModel
from frontend.registry import Registry
from protocol.errors import LoadError

logger = logging.getLogger(__name__)

_BACKLOG = 2048
_SECONDS_TO_FLUSH = 2  # for last words to reach clients at shutdown


def run_server(configs: list[ModelConfig], host: str, port: int, console: Console) -> None:
    """Serve until SIGINT or SIGTERM. Raises LoadError if the server cannot start."""
    # The library's own threads would ignore the CPU budget. Workers inherit this.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with _explaining_address_errors(host, port):
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))  # now, so that a busy port is reported before a long load
    with listener, contextlib.suppress(asyncio.CancelledError):
        uvloop.run(_serve(configs, listener, console))


async def _serve(configs: list[ModelConfig], listener: socket.socket, console: Console) -> None:
    registry = Registry()
    for config in configs:
        registry.add(ServedModel(config))
    http = _HttpServer(registry)
    running = asyncio.create_task(_load_and_listen(registry, http, listener, console))
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, running.cancel)
    try:
        await running
    finally:
        # Stopping the models ends every open response with an error, which the HTTP server then flushes.
        await asyncio.gather(*(model.stop() for model in registry))
        if http.started:
            await http.shutdown()
            logger.info("Stopped")


async def _load_and_listen(registry: Registry, http: "_HttpServer", listener: socket.socket, console: Console) -> None:
    for model in registry:
        await model.start(console.show_progress)
    with _explaining_address_errors(*listener.getsockname()[:2]):
        listener.listen(_BACKLOG)
    await http.startup([listener])
    console.show_ready(_example_command(registry, listener))
    await http.main_loop()


class _HttpServer(uvicorn.Server):
    """uvicorn without its own signal handling and logging."""

    def __init__(self, registry: Registry) -> None:
        config = uvicorn.Config(
            create_app(registry),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=_SECONDS_TO_FLUSH,
        )
        config.load()
        super().__init__(config)
        self.lifespan = config.lifespan_class(config)


@contextlib.contextmanager
def _explaining_address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port.") from None


def _example_command(registry: Registry, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    first, *others = registry
    if not first.text:
        return shlex.join(["curl", f"{origin}/ping"])  # only the handler knows what body it takes
    url = f"{origin}/invocations" + (f"?model_name={quote(first.config.name)}" if others else "")
    body = json.dumps({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}})
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", body])
