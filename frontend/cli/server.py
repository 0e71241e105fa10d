"""The life of the server: bind, load, serve, drain, stop."""

import asyncio
import dataclasses
import gc
import importlib
import importlib.util
import json
import logging
import shlex
import signal
import sys
import time
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote

import uvloop

from frontend.background_tasks import BackgroundTasks
from frontend.cli.console import Console
from frontend.config.model import ModelSource
from frontend.config.server import ServerConfig
from frontend.failures import Conflict
from frontend.http.api_keys import ApiKeys
from frontend.http.error_rates import ErrorRates
from frontend.http.traffic import Traffic
from frontend.loading.workflows import expand
from frontend.metrics.prometheus import Metrics
from frontend.metrics.requests import RequestObserver
from frontend.models.library import Library
from frontend.models.model import Services
from frontend.models.registry import Registry
from frontend.models.reloading import FileWatcher, reload_each
from frontend.models.restoring import restore
from protocol.errors import LoadError, missing_extra
from protocol.system.resources import raise_descriptor_limit, used_gpu_memory

if TYPE_CHECKING:
    from frontend.api.batches.runner import Batches
    from frontend.http.grpc_listener import GrpcListener
    from frontend.http.listener import Listener

logger = logging.getLogger(__name__)

_EXIT_ON_FAILED_MODEL = 137  # DJL's, under SERVING_FAIL_FAST


def run_server(config: ServerConfig, sources: list[ModelSource], console: Console, watches: bool = False) -> int:
    """Serve until SIGINT or SIGTERM, and return the exit status. Raises LoadError if the server cannot start."""
    raise_descriptor_limit()
    for finding in config.near_misses():
        finding.log()
    if config.settings.grpc_address and not importlib.util.find_spec("grpc"):
        raise LoadError(missing_extra("grpc_address", "grpcio", "grpc"))
    if address := config.settings.ray_address:
        if not importlib.util.find_spec("ray"):
            raise LoadError("--ray needs Ray, which comes with Rollserve's ray extra")
        from frontend.cluster.joining import join

        config = dataclasses.replace(config, cluster=join(address))
    # After each system call the event loop waits this long for a thread that works on a large body.
    sys.setswitchinterval(0.0005)
    return uvloop.run(_Server(config, console).run(sources, FileWatcher(sources) if watches else None))


def _calm_garbage_collector() -> None:
    """A step makes several short-lived objects for each stream, which would set off a collection every step."""
    gc.freeze()
    gc.set_threshold(4000, 4)


class _Server:
    def __init__(self, config: ServerConfig, console: Console) -> None:
        self._config = config
        self._console = console
        self._registry = Registry(Services(config, Metrics(), console.show_progress, self._on_model_failed))
        self._keys = ApiKeys(config)
        self._batches: Batches | None = None
        self._listeners: dict[str, Listener] = {}
        self._grpc: list[GrpcListener] = []
        self._traffic = Traffic(config.settings)
        self._reloads = BackgroundTasks()
        self._stop = asyncio.Event()
        self._draining: asyncio.Task[None] | None = None
        self._exit_status = 0

    async def run(self, sources: list[ModelSource], watcher: FileWatcher | None) -> int:
        loop = asyncio.get_running_loop()
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(stop_signal, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGHUP, self._on_reload_signal)
        starting = asyncio.create_task(self._start(sources, watcher))
        starting.add_done_callback(self._stop_unless_started)
        await self._stop.wait()

        has_ended = not starting.cancel()
        for reload in self._reloads:
            reload.cancel()
        if self._batches:
            await self._batches.stop()
        grace_left = await self._drain()
        # Stopping the models ends every open response with an error, which the listeners then flush.
        await self._registry.stop()
        listeners: list[Listener | GrpcListener] = [*self._listeners.values(), *self._grpc]
        await asyncio.gather(*(listener.close(grace_left) for listener in listeners))
        if has_ended:
            starting.result()
        logger.info("Stopped")
        return self._exit_status

    async def _drain(self) -> float:
        """Let open requests finish, and return how much of the grace period is left."""
        grace, began = self._config.settings.shutdown_grace, time.monotonic()
        if self._traffic.requests:
            logger.info("Waiting up to %g s for %d requests; signal again to stop now", grace, self._traffic.requests)
        self._draining = asyncio.create_task(self._traffic.drain())
        await asyncio.wait([self._draining], timeout=grace)
        return 0 if self._draining.cancelled() else grace - (time.monotonic() - began)

    async def _start(self, sources: list[ModelSource], watcher: FileWatcher | None) -> None:
        settings = self._config.settings
        inference, management = settings.inference_address, settings.management_address or settings.inference_address
        try:
            plain, workflows = await asyncio.to_thread(expand, sources)
            models = [self._registry.add(source) for source in plain]
            models += (model for workflow in workflows for model in self._registry.add_workflow(workflow))
        except Conflict as conflict:
            raise LoadError(f"{conflict.message}; two models need two names") from None

        # The HTTP side is imported while the first worker starts.
        first_load = self._registry.start(models[0]) if models else None
        await asyncio.to_thread(importlib.import_module, "frontend.api.app")
        from frontend.http.listener import Listener

        for address in dict.fromkeys([inference, management]):
            self._listeners[address] = Listener(address, self._config)
        gc.collect()
        if not settings.wait_model_loading:
            await self._open(inference, management)
        if first_load:
            await first_load
        for model in models[1:]:
            await self._registry.start(model)
        await restore(self._registry)
        gpu_bytes = await asyncio.to_thread(used_gpu_memory, self._config.environment)
        if settings.wait_model_loading:
            await self._open(inference, management)
        _calm_garbage_collector()
        self._registry.services.metrics.observe_startup(gpu_bytes)
        if management != inference:
            logger.info("Manage models with: %s", shlex.join(self._listeners[management].curl("/models")))
        self._console.show_ready(self._example_command(self._listeners[inference]))
        if watcher:
            self._reloads.start(watcher.run(self._registry))

    async def _open(self, inference: str, management: str) -> None:
        from frontend.api.app import create_app
        from frontend.http.state import AppState

        config, registry = self._config, self._registry
        observer = RequestObserver(config, registry.services.metrics)
        shared = registry, ErrorRates(config.settings), self._traffic, self._keys, observer, Library(registry)
        for address, listener in self._listeners.items():
            app_state = AppState(*shared, address == inference, address == management, listener.is_local)
            if address == inference and config.settings.batch_dir:
                from frontend.api.batches.runner import Batches

                self._batches = Batches(config.path(config.settings.batch_dir), config.settings)
            app = create_app(app_state, self._batches)
            if address == inference and self._batches:
                await self._batches.resume(app)
            await listener.open(app, partial(self._registry.services.metrics.count, "StalledClients"))
            if address == inference and (grpc_address := self._config.settings.grpc_address):
                from frontend.http.grpc_listener import GrpcListener

                self._grpc.append(grpc := GrpcListener(grpc_address, self._config.settings, app))
                await grpc.open()
                logger.info("gRPC is on port %d", grpc.port)

    def _on_stop_signal(self) -> None:
        self._stop.set()
        if self._draining:
            self._draining.cancel()

    def _on_reload_signal(self) -> None:
        self._keys.reload()
        if not self._stop.is_set():
            self._reloads.start(reload_each(self._registry, [model.source for model in self._registry]))

    def _stop_unless_started(self, starting: asyncio.Task[None]) -> None:
        if not starting.cancelled() and starting.exception():
            self._stop.set()

    def _on_model_failed(self) -> None:
        # A model that a reload has replaced is no longer listed, and may fail.
        if self._config.settings.fail_fast and any(model.state == "FAILED" for model in self._registry):
            self._exit_status = _EXIT_ON_FAILED_MODEL
            self._stop.set()

    def _example_command(self, listener: "Listener") -> str:
        models = list(self._registry)
        first = next((model for model in models if model.text and not model.text.has_formatters), None)
        first = first or next((model for model in models if model.kind == "embedding"), None)
        if not first:
            return shlex.join(listener.curl("/ping"))  # only the handler knows what body it takes
        path = f"/predictions/{quote(first.name)}" if len(models) > 1 else "/invocations"
        body = json.dumps(
            {"inputs": "The capital of France is"} | ({"parameters": {"max_new_tokens": 20}} if first.text else {})
        )
        command = shlex.join([*listener.curl(path), "-H", "Content-Type: application/json", "-d", body])
        return command + (' -H "Authorization: Bearer $KEY"' if self._keys else "")
