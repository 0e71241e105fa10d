"""The life of the server: bind, load, serve, stop."""

import asyncio
import gc
import json
import logging
import shlex
import signal
from urllib.parse import quote

import uvloop

from frontend.app import create_app
from frontend.config.model import ModelSource
from frontend.config.server import ServerConfig
from frontend.console import Console
from frontend.error_rates import ErrorRates
from frontend.failures import Conflict
from frontend.listener import Listener
from frontend.metrics import Metrics
from frontend.model import Services
from frontend.registry import Registry
from frontend.site import Site
from protocol.errors import LoadError

logger = logging.getLogger(__name__)

_EXIT_ON_FAILED_MODEL = 137  # DJL's, under SERVING_FAIL_FAST


def run_server(config: ServerConfig, sources: list[ModelSource], console: Console) -> int:
    """Serve until SIGINT or SIGTERM, and return the exit status. Raises LoadError if the server cannot start."""
    return uvloop.run(_Server(config, console).run(sources))


def _calm_garbage_collector() -> None:
    """A step makes several short-lived objects for each stream, which would set off a collection every step."""
    gc.freeze()
    gc.set_threshold(20_000)


class _Server:
    def __init__(self, config: ServerConfig, console: Console) -> None:
        self._config = config
        self._console = console
        self._registry = Registry(Services(config, Metrics(), console.show_progress, self._on_model_failed))
        self._listeners: dict[str, Listener] = {}
        self._stop = asyncio.Event()
        self._exit_status = 0

    async def run(self, sources: list[ModelSource]) -> int:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, self._stop.set)
        starting = asyncio.create_task(self._start(sources))
        starting.add_done_callback(self._stop_unless_started)
        await self._stop.wait()

        has_ended = not starting.cancel()
        # Stopping the models ends every open response with an error, which the listeners then flush.
        await self._registry.stop()
        await asyncio.gather(*(listener.close() for listener in self._listeners.values()))
        if has_ended:
            starting.result()
        logger.info("Stopped")
        return self._exit_status

    async def _start(self, sources: list[ModelSource]) -> None:
        settings = self._config.settings
        inference, management = settings.inference_address, settings.management_address or settings.inference_address
        for address in dict.fromkeys([inference, management]):
            self._listeners[address] = Listener(address, self._config)
        try:
            models = [self._registry.add(source) for source in sources]
        except Conflict as conflict:
            raise LoadError(f"{conflict.message}; two models need two names") from None

        if not settings.wait_model_loading:
            await self._open(inference, management)
        for model in models:
            await model.start()
        if settings.wait_model_loading:
            await self._open(inference, management)
        _calm_garbage_collector()
        self._registry.services.metrics.observe_startup()
        if management != inference:
            logger.info("Manage models with: %s", shlex.join(self._listeners[management].curl("/models")))
        self._console.show_ready(shlex.join(self._example_command(self._listeners[inference])))

    async def _open(self, inference: str, management: str) -> None:
        error_rates = ErrorRates(self._config.settings)
        for address, listener in self._listeners.items():
            site = Site(self._registry, error_rates, address == inference, address == management, listener.is_local)
            await listener.open(create_app(site))

    def _stop_unless_started(self, starting: asyncio.Task[None]) -> None:
        if not starting.cancelled() and starting.exception():
            self._stop.set()

    def _on_model_failed(self) -> None:
        if self._config.settings.fail_fast:
            self._exit_status = _EXIT_ON_FAILED_MODEL
            self._stop.set()

    def _example_command(self, listener: Listener) -> list[str]:
        models = list(self._registry)
        first = next((model for model in models if model.text and not model.text.has_formatters), None)
        if not first:
            return listener.curl("/ping")  # only the handler knows what body it takes
        path = f"/predictions/{quote(first.name)}" if len(models) > 1 else "/invocations"
        body = json.dumps({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}})
        return [*listener.curl(path), "-H", "Content-Type: application/json", "-d", body]
