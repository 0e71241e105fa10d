"""A served model, from its registration to its removal."""

import asyncio
import contextlib
import dataclasses
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from frontend.batching.rolling_batch import RollingBatcher
from frontend.config.model import ModelConfig, ModelSource
from frontend.config.server import ServerConfig
from frontend.failures import Failure, Overloaded, ServiceUnavailable
from frontend.jobs.caller import CURRENT_REQUEST
from frontend.jobs.job import Job
from frontend.loading.launch import Launch, in_thread, prepare, resolve
from frontend.metrics.gateway import GatewayLoad
from frontend.metrics.prometheus import Metrics, ModelMetrics
from frontend.models.adapters import RegisteredAdapter, find_bundled
from frontend.models.handshake import (
    EncoderModel,
    TextModel,
    check_capabilities,
    read_encoder_model,
    read_speech_info,
    read_text_model,
)
from frontend.models.pool import WorkerPool
from frontend.workers.launcher import Launcher, LocalLauncher
from protocol.chat.template.probe import traits_of
from protocol.config.settings import AdapterOptions
from protocol.errors import LoadError
from protocol.system.resources import memory_budget
from protocol.wire.encoder_info import EncoderKind
from protocol.wire.messages import TAKES_ADAPTERS
from protocol.wire.model_info import ModelInfo
from protocol.wire.transcription import SpeechInfo

logger = logging.getLogger(__name__)

State = Literal["PENDING", "READY", "FAILED"]
Kind = Literal["generator", "transcriber"] | EncoderKind


class Services(NamedTuple):
    """What the server lends to each model."""

    config: ServerConfig
    metrics: Metrics
    on_progress: Callable[[str], None]
    on_failed: Callable[[], None]  # the model has crashed more often than `retry_threshold` allows


class ServedModel:
    def __init__(self, source: ModelSource, services: Services) -> None:
        self.source = source
        self.name = source.name
        self.other_names: set[str] = set()  # by which requests have found it in the library
        self.created = int(time.time())
        self.state: State = "PENDING"
        self.failure = ""
        self.crashes = 0
        self.last_crash = ""
        self.config: ModelConfig | None = None
        self.pool: WorkerPool | None = None
        # With none of these, the handler takes only raw bodies.
        self.text: TextModel | None = None
        self.encoder: EncoderModel | None = None
        self.speech: SpeechInfo | None = None
        self.takes_adapters = False
        self._services = services
        self._queue_budget = services.config.settings.max_total_request_size or memory_budget() // 8
        self._scratch: Path | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[None] | None = None

    @property
    def health(self) -> str:
        if self.state != "READY" or not self.pool:
            return self.state
        return "Unhealthy" if self.pool.workers_up < self.pool.min_workers or self.tokenizer_failure else "Healthy"

    @property
    def tokenizer_failure(self) -> str:
        return typed.tokenizers.failure if (typed := self.text or self.encoder) else ""

    @property
    def can_serve(self) -> bool:
        has_workers = bool(self.pool and (self.pool.workers_up or not self.pool.min_workers))
        return self.state == "READY" and has_workers and not self.tokenizer_failure

    @property
    def kind(self) -> Kind | None:
        if self.encoder and not self.text:
            return self.encoder.info.kind
        return "generator" if self.text else "transcriber" if self.speech else None

    @property
    def aliases(self) -> list[str]:
        """The names that clients may use, the one for OpenAI replies first."""
        options = self.config and self.config.options
        return [
            name for name in (options and options.served_model_name, options and options.model_id, self.name) if name
        ]

    @property
    def all_names(self) -> list[str | None]:
        """Any of them among a key's models lets it use this one."""
        return [*self.aliases, self.source.workflow]

    @property
    def adapters(self) -> list[RegisteredAdapter]:
        return list(self.pool.adapters) if self.pool else []

    def start(self, adapters: Sequence[RegisteredAdapter] = ()) -> asyncio.Task[None]:
        """The task raises LoadError if the model cannot serve. `adapters` are those that it had before a reload."""
        self._loading = asyncio.create_task(self._load_or_fail(adapters))
        return self._loading

    async def loaded(self) -> None:
        """Wait for `start`. A caller that is cancelled leaves the load running."""
        if self._loading:
            await asyncio.wait([self._loading])
            if self._loading.cancelled():
                raise ServiceUnavailable(f"Model {self.name} was removed while it loaded")
            self._loading.result()

    async def stop(self, failure: Failure, drains: bool = False) -> None:
        """With `drains`, running requests get up to `option.predict_timeout` to finish."""
        self.state = "FAILED" if self.failure else "PENDING"
        if self._loading and self._loading.cancel():
            await asyncio.wait([self._loading])
        if self.pool and drains:
            self.pool.dispatcher.queue.fail_all(failure, spares_started=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.pool.until_idle(), self.pool.dispatcher.options.predict_timeout)
        await self._release(failure)
        if self.pool:
            self.pool.dispatcher.metrics.close()

    def ready_pool(self) -> WorkerPool:
        if self.state != "READY" or not self.pool or not self.pool.max_workers:
            raise ServiceUnavailable(f"Model is not ready: {self.name}")
        return self.pool

    def check_room(self, count: int = 1) -> None:
        """For the request that is being served, within its key's rights and limits."""
        if record := CURRENT_REQUEST.get():
            record.model = self.source.workflow or self.aliases[0]
            record.check_model(*self.all_names)
            record.admit()
        pool = self.ready_pool()
        queue, size = pool.dispatcher.queue, pool.settings.job_queue_size
        # A job that a free slot awaits is in the queue only until the next step, so it does not count.
        is_full = queue.requests + pool.dispatcher.reserved + count > size + pool.free_slots
        if is_full and not (record and queue.is_below_share(record.lane, size)):
            raise Overloaded(f"Worker queue capacity exceeded for model: {self.name}")

    @contextlib.contextmanager
    def reserving(self) -> Iterator[None]:
        """Hold a place while a request is prepared, so that overload is refused before any work is spent on it.

        Meanwhile a reload keeps these workers, whose tokenizer the request uses.
        """
        self.check_room()
        dispatcher = self.ready_pool().dispatcher
        dispatcher.reserved += 1
        try:
            yield
        finally:
            dispatcher.reserved -= 1
            dispatcher.notify()

    def submit(self, *jobs: Job, has_reserved: bool = False) -> None:
        """Queue all the jobs of a request, or none. It takes one place, so only memory limits how many they are."""
        self.check_room(1 - has_reserved)
        pool = self.ready_pool()
        queued = pool.dispatcher.queue.size
        if len(jobs) > 1 and queued and queued + sum(job.size for job in jobs) > self._queue_budget:
            limit = f"{self._queue_budget} bytes (max_total_request_size)"
            raise Overloaded(f"The requests that wait for {self.name} would exceed {limit}")
        record = CURRENT_REQUEST.get()

        def observe(job: Job) -> None:
            pool.dispatcher.metrics.observe_job(job)
            if record:
                record.release()

        for job in jobs:
            job.observer, job.unread_limit = observe, pool.settings.max_unread_size
            if record:
                job.lane = record.lane
                record.jobs.append(job)
                record.hold()
            pool.dispatcher.put(job)
        pool.grow_if_needed()

    async def _load_or_fail(self, adapters: Sequence[RegisteredAdapter]) -> None:
        try:
            await self._load(adapters)
        except (LoadError, OSError) as error:
            self.state, self.failure = "FAILED", str(error)
            label = (self.config and self.config.settings.metric_dimension) or self.name
            self._services.metrics.counters["ModelLoadingError"].labels(label).inc()
            await self._release(ServiceUnavailable(self.failure))
            raise error if isinstance(error, LoadError) else LoadError(self.failure) from None

    async def _load(self, adapters: Sequence[RegisteredAdapter]) -> None:
        server, report, began = self._services.config, self._services.on_progress, time.monotonic()
        if downloads := server.settings.download_dir:
            server.path(downloads).mkdir(parents=True, exist_ok=True)
        scratch = self._scratch = Path(tempfile.mkdtemp(prefix="rollserve-", dir=downloads and server.path(downloads)))
        self.config = await in_thread(lambda tell: resolve(self.source, server, scratch, tell), report)
        for finding in self.config.findings:
            finding.log()
        launch = await prepare(self.config, server, scratch, report)
        launcher = await _choose_launcher(launch, server)

        metrics, prepared = ModelMetrics(self._services.metrics, self.name, self.config.settings), time.monotonic()
        self.pool = WorkerPool(self.name, launch, launcher, metrics, report, self._note_crash)
        await self.pool.start()
        if ready := self.pool.ready:
            check_capabilities(ready, {each.batcher.typed_capability for each in self.pool.replicas if each.batcher})
            self.text = read_text_model(ready, self.config.options, bool(server.cluster))
            if self.text and self.text.info.chat_template.source:
                await asyncio.to_thread(_probe_template, self.name, self.text.info)
            self.encoder = read_encoder_model(ready, self.config, bool(server.cluster))
            self.speech = read_speech_info(ready)
            self.takes_adapters = TAKES_ADAPTERS in ready.capabilities and _enables_lora(launch.properties)
        if self.takes_adapters:
            await _register_adapters(self.pool, adapters, metrics, report)
        elif launch.properties.get("enable_lora", "").strip().lower() == "true":
            logger.warning("%s gets no adapters, since its handler has no function register_adapter", self.name)
        self.state = "READY"
        metrics.set("DownloadModel", (prepared - began) * 1e6)
        metrics.set("LoadModel", (time.monotonic() - prepared) * 1e6)
        metrics.set("RegisterWorkflow", (time.monotonic() - began) * 1e6)
        _watch(self.pool, metrics)
        if self.text:
            metrics.show_to_gateways(self.aliases[0], partial(_describe_load, self.pool, launch.properties))

    async def _release(self, failure: Failure) -> None:
        if self.pool:
            await self.pool.stop(failure)
        if typed := self.text or self.encoder:
            typed.tokenizers.close()
        if self._scratch:
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)

    def _note_crash(self, cause: str) -> None:
        if not self.pool or self.failure:
            return
        self.crashes, self.last_crash = self.crashes + 1, cause
        self.pool.dispatcher.metrics.count("WorkerRestarts")
        threshold = self.pool.settings.retry_threshold
        if threshold is None or self.crashes <= threshold or self._services.config.settings.health_check_override:
            return
        self.state, self.failure = "FAILED", f"Crash {self.crashes} is past retry_threshold={threshold}: {cause}"
        logger.error("%s has failed. %s", self.name, self.failure)
        self._stopping = asyncio.create_task(self._release(ServiceUnavailable(f"Model is not ready: {self.name}")))
        self._services.on_failed()


async def _choose_launcher(launch: Launch, server: ServerConfig) -> Launcher:
    if not server.cluster:
        return LocalLauncher(launch.config.devices)
    from frontend.cluster.launcher import RayLauncher

    return await asyncio.to_thread(RayLauncher, launch, server.cluster)


def _probe_template(name: str, info: ModelInfo) -> None:
    traits = traits_of(info)
    logger.info("%s: tool format %s; reasoning format %s", name, traits.tool_format, traits.thought_format or "none")


def _enables_lora(properties: dict[str, str]) -> bool:
    return AdapterOptions.parse({"enable_lora": properties.get("enable_lora", "")}, "option.").enable_lora


async def _register_adapters(
    pool: WorkerPool, earlier: Sequence[RegisteredAdapter], metrics: ModelMetrics, report: Callable[[str], None]
) -> None:
    """Those in the model's folder as it is now, with the settings that they had, and those that came by a route."""
    adapters = {adapter.name: adapter for adapter in find_bundled(pool.folder)}
    for old in earlier:
        if not old.is_bundled:
            adapters[old.name] = old
        elif old.name in adapters:
            adapters[old.name] = dataclasses.replace(old, src=adapters[old.name].src)
    began = time.monotonic()
    for adapter in adapters.values():
        report(f"Registering the adapter {adapter.name!r}")
        try:
            await pool.adapters.register(adapter)
        except Failure as failure:
            raise LoadError(f"{adapter.src}: {failure.message}") from None
    metrics.set("LoadAdapter", (time.monotonic() - began) * 1e6)


def _watch(pool: WorkerPool, metrics: ModelMetrics) -> None:
    def batches() -> list[RollingBatcher]:
        return [each.batcher for each in pool.replicas if isinstance(each.batcher, RollingBatcher)]

    readers: dict[str, Callable[[], float]] = {
        "QueueDepth": lambda: pool.dispatcher.waiting,
        "RunningRequests": lambda: sum(replica.load for replica in pool.replicas),
        "PausedRequests": lambda: sum(each.paused for each in batches()),
        "KVCacheUsage": lambda: sum(each.kv_usage for each in batches()) / max(1, len(batches())),
    }
    metrics.watch(readers)


def _describe_load(pool: WorkerPool, properties: dict[str, str]) -> GatewayLoad:
    batches = [each.batcher for each in pool.replicas if isinstance(each.batcher, RollingBatcher)]
    running = [held.job for batch in batches for held in batch.positions if not held.is_paused]
    has_adapters = any(pool.adapters)
    return GatewayLoad(
        waiting=pool.dispatcher.waiting + sum(each.paused for each in batches),
        running=len(running),
        kv_usage=sum(each.kv_usage for each in batches) / max(1, len(batches)),
        kv_tokens=sum(each.kv_capacity for each in batches),
        max_loras=AdapterOptions.parse(properties).max_loras if has_adapters else 0,
        running_adapters={job.adapter for job in running if job.adapter},
        waiting_adapters={job.adapter for job in pool.dispatcher.queue if job.adapter} if has_adapters else set(),
    )
