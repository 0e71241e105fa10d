"""A model's workers: between `minWorkers` and `maxWorkers` of them, all taking from one queue."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from frontend.background_tasks import BackgroundTasks
from frontend.batching.batcher import Batcher, Dispatcher
from frontend.batching.encoder_calls import EncoderCalls
from frontend.batching.plain_calls import ConcurrentCalls, PlainCalls
from frontend.batching.rolling_batch import RollingBatcher
from frontend.config.model import ModelSettings
from frontend.failures import Failure, ServiceUnavailable
from frontend.loading.launch import Launch
from frontend.metrics.prometheus import ModelMetrics
from frontend.models.adapters import AdapterRegistry
from frontend.models.handshake import read_encoder_info
from frontend.models.replica import Replica
from frontend.workers.launcher import Launcher
from frontend.workers.worker import Worker, run_worker
from protocol.errors import LoadError
from protocol.system.resources import cpu_budget
from protocol.wire.messages import CAN_RESUME, IS_CONCURRENT, MODEL_FOLDER, TAKES_ENCODINGS, FilesChanged, Ready

logger = logging.getLogger(__name__)

_SECONDS_AFTER_FAILED_GROWTH = 30
_RAW_CALLS_IN_A_BATCH = 32


class WorkerPool:
    def __init__(
        self,
        name: str,
        launch: Launch,
        launcher: Launcher,
        metrics: ModelMetrics,
        on_progress: Callable[[str], None],
        on_crash: Callable[[str], None],
    ) -> None:
        settings = launch.config.settings
        self.name = name
        self.settings = settings
        self.dispatcher = Dispatcher(launch.config.options, metrics, launcher.shares_cpus)
        self.folder = launch.config.folder
        self.copies = launcher.copies
        self.adapters = AdapterRegistry(self.folder, launch.config.options.model_loading_timeout)
        self.replicas: list[Replica] = []
        self.ready: Ready | None = None  # the first worker's handshake
        self.min_workers = settings.min_workers * self.copies
        self.max_workers = max(settings.max_workers or 1, settings.min_workers) * self.copies
        self.changed_files = ""  # why no worker like the first can start, while that is so
        self.reload: Callable[[], Awaitable[None]] | None = None  # it puts a new load in this one's place
        self.note_crash = on_crash
        self._launch = launch
        self._launcher = launcher
        self._on_progress = on_progress
        self._tasks = BackgroundTasks()
        self._grow_after = 0.0
        self._needed_at = 0.0  # when every worker was last busy
        self._idle_time_changed = asyncio.Event()

    @property
    def free_slots(self) -> int:
        return sum(each.batcher.free_slots for each in self.replicas if each.batcher and not each.is_retiring)

    @property
    def workers_up(self) -> int:
        return sum(replica.is_up for replica in self._staying)

    @property
    def is_stranded(self) -> bool:
        """No worker takes jobs, and no other can start."""
        return bool(self.changed_files) and not self.dispatcher.accepting

    @property
    def _staying(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.is_retiring]

    @property
    def _most_crowded(self) -> list[Replica]:
        """Those that may go without leaving their GPUs idle."""
        on_each = Counter(replica.gpus for replica in self._staying)
        most = max(on_each.values(), default=0)
        return [replica for replica in self._staying if on_each[replica.gpus] == most]

    async def start(self) -> None:
        await self._add()  # alone at first, so that a model is downloaded and compiled once
        threads = self._launch.environment.get("OMP_NUM_THREADS", "")
        encoder = read_encoder_info(self.ready) if self.ready else None
        # An embedder uses every core by itself.
        is_plain = isinstance(self.replicas[0].batcher, PlainCalls) and not (encoder and encoder.batches_raw_calls)
        uses_our_cores = self._launcher.shares_cpus and not self._launch.config.devices.groups
        if is_plain and uses_our_cores and threads.isdecimal() and self.settings.max_workers is None:
            self.max_workers = max(self.max_workers, cpu_budget() // max(1, int(threads)))
        await self.scale(self.min_workers, self.max_workers)
        self._tasks.start(self._shrink_when_idle())

    async def scale(self, min_workers: int, max_workers: int) -> None:
        self.min_workers, self.max_workers = min_workers, max_workers
        while len(self._staying) > max_workers:
            self._retire(min(reversed(self._most_crowded), key=lambda replica: replica.load))
        if self._launch.config.options.parallel_loading:
            await asyncio.gather(*(self._add() for _ in range(min_workers - len(self._staying))))
        while len(self._staying) < self.min_workers:
            await self._add()

    async def scale_or_reload(self, min_workers: int, max_workers: int) -> None:
        """If the files have changed, the workers that are asked for can only be those of a new load."""
        try:
            await self.scale(min_workers, max_workers)
        except FilesChanged as error:
            if not self.reload:
                raise
            logger.warning("%s cannot scale as it is. %s", self.name, error)
            self.changed_files = str(error)
            await self.reload()

    def change_settings(self, settings: ModelSettings) -> None:
        """The queue's size and the idle time take effect at once."""
        self.settings = settings
        self._idle_time_changed.set()

    def grow_if_needed(self) -> None:
        """Start one more worker if jobs wait beyond the free slots. Call it when jobs arrive."""
        waiting, staying = len(self.dispatcher.queue), self._staying
        if waiting + sum(replica.load > 0 for replica in staying) >= len(staying):
            self._needed_at = time.monotonic()
        is_settled = all(replica.batcher for replica in staying) and time.monotonic() > self._grow_after
        if waiting > self.free_slots and len(staying) < self.max_workers and is_settled:
            self.replicas.append(replica := Replica(self))
            self._tasks.start(self._await_growth(replica))

    @property
    def is_idle(self) -> bool:
        return not (self.dispatcher.reserved or self.dispatcher.waiting or any(each.load for each in self.replicas))

    async def until_idle(self) -> None:
        await self.dispatcher.until(lambda: self.is_idle)

    def hand_over(self, successor: "WorkerPool | None") -> None:
        """Give the waiting jobs to the load that took this one's place, if they mean the same to it."""
        self._fail_begun()
        reads_alike = successor and successor._describe_inputs() == self._describe_inputs()
        for line in (self.dispatcher.suspects, self.dispatcher.queue):
            for job in list(line):
                if successor and (reads_alike or not job.is_typed):
                    line.take_these([job])
                    successor.dispatcher.put(job)
                else:
                    job.end(self._outdated())
        if successor:
            successor.grow_if_needed()

    async def stop(self, failure: Failure) -> None:
        self.min_workers = self.max_workers = 0
        self.dispatcher.fail_all(failure)
        for work in self._tasks:
            work.cancel()
        await asyncio.gather(*(replica.stop(failure) for replica in self.replicas))
        self.replicas = []
        self.dispatcher.notify()

    @contextlib.asynccontextmanager
    async def run_worker(self) -> AsyncIterator[Worker]:
        on_log_line = self.dispatcher.metrics.server.observe_log_line
        files = self.ready.files if self.ready else {}
        async with (
            self._launcher.start(self._launch, self.max_workers) as started,
            run_worker(started, self._launch, files, self._on_progress, on_log_line) as worker,
            self.adapters.serving(worker),
        ):
            self.changed_files = ""
            yield worker

    def make_batcher(self, ready: Ready) -> Batcher:
        self.ready = self.ready or ready
        if {CAN_RESUME, TAKES_ENCODINGS} & set(ready.capabilities) and (folder := ready.properties.get(MODEL_FOLDER)):
            properties = self._launch.properties | self._launcher.pin(Path(folder))
            self._launch = dataclasses.replace(self._launch, properties=properties)
        settings, options = self.settings, self._launch.config.options
        if IS_CONCURRENT in ready.capabilities:
            return ConcurrentCalls(self.dispatcher)
        if ready.properties.get("rolling_batch", str(options.is_rolling)).lower() == "true":
            return RollingBatcher(options.max_rolling_batch_size, self.dispatcher)
        size, delay = settings.batch_size, settings.max_batch_delay / 1000 if settings.batch_size > 1 else 0
        if encoder := read_encoder_info(ready):
            size = _RAW_CALLS_IN_A_BATCH if size == 1 and encoder.batches_raw_calls else size
            return EncoderCalls(size, self.dispatcher, delay, encoder.max_batch_tokens)
        return PlainCalls(size, self.dispatcher, delay)

    async def note_changed_files(self, cause: str, replica: Replica | None = None) -> None:
        """A worker could not start. Only a model that is short of workers is reloaded unasked."""
        self.changed_files = cause
        if self.is_stranded:
            self._fail_begun()
        self.dispatcher.notify()
        if self.workers_up >= max(1, self.min_workers):
            logger.warning("%s gets no more workers until it is reloaded. %s", self.name, cause)
        elif not await self._try_reload():
            return  # the replica tries again, so it notices when the files are mended or put back
        if replica:
            self._retire(replica)

    async def _try_reload(self) -> bool:
        if not self.reload:
            return False
        try:
            await self.reload()
        except (LoadError, Failure) as error:
            self.note_crash(f"{self.changed_files}, and the new ones do not load: {error}")
            return False
        return True

    def _fail_begun(self) -> None:
        for job in [*self.dispatcher.suspects, *self.dispatcher.queue]:
            if job.journal.events or job.changed.was_set:  # the second also if only another job of its request has
                job.end(self._outdated())

    def _outdated(self) -> Failure:
        return ServiceUnavailable(f"{self.changed_files}, and no worker has the old ones. Send the request again")

    def _describe_inputs(self) -> object:
        """All that a typed request was made with: tokenizers, chat templates, defaults and limits."""
        adapters = {each.name: (each.chat_template, each.tokenizer and each.digest) for each in self.adapters}
        return self.ready and self.ready.content, adapters

    async def _add(self) -> None:
        self.replicas.append(replica := Replica(self))
        await self._await_load(replica)

    async def _await_load(self, replica: Replica) -> None:
        try:
            await replica.loaded()
        except LoadError:
            self._forget(replica)
            raise

    async def _await_growth(self, replica: Replica) -> None:
        try:
            await self._await_load(replica)
        except LoadError as error:
            logger.error("Another worker for %s failed to start: %s", self.name, error)
            self._grow_after = time.monotonic() + _SECONDS_AFTER_FAILED_GROWTH
            if isinstance(error, FilesChanged):
                await self.note_changed_files(str(error))
        self.grow_if_needed()

    async def _shrink_when_idle(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle_time_changed.wait(), self.settings.max_idle_time / 2)
            self._idle_time_changed.clear()
            idle_time = self.settings.max_idle_time
            idle = [replica for replica in self._most_crowded if replica.is_up and not replica.load]
            if self.dispatcher.waiting or not idle:
                self._needed_at = time.monotonic()
            elif time.monotonic() - self._needed_at > idle_time and len(self._staying) > self.min_workers:
                self._retire(idle[-1])

    def _retire(self, replica: Replica) -> None:
        async def stop_when_drained() -> None:
            await self.dispatcher.until(lambda: not replica.load)
            await replica.stop(ServiceUnavailable("The worker was stopped"))
            self._forget(replica)

        replica.retire()
        self._tasks.start(stop_when_drained())

    def _forget(self, replica: Replica) -> None:
        self.replicas = [other for other in self.replicas if other is not replica]
