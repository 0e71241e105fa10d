"""A model's workers: between `minWorkers` and `maxWorkers` of them, all taking from one queue."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from frontend.adapters import Adapters
from frontend.batching.batcher import Batcher, Intake
from frontend.batching.encoder_calls import EncoderCalls
from frontend.batching.plain_calls import ConcurrentCalls, PlainCalls
from frontend.batching.rolling_batch import RollingBatch
from frontend.chores import Chores
from frontend.failures import Failure, Unavailable
from frontend.handshake import read_encoder_info
from frontend.loading.launch import Launch
from frontend.metrics import ModelMetrics
from frontend.replica import Replica
from frontend.worker import Worker, run_worker
from frontend.workplace import Workplace
from protocol.errors import LoadError
from protocol.messages import CAN_RESUME, IS_CONCURRENT, MODEL_FOLDER, TAKES_ENCODINGS, Ready
from protocol.resources import cpu_budget

logger = logging.getLogger(__name__)

_SECONDS_AFTER_FAILED_GROWTH = 30
_RAW_CALLS_IN_A_BATCH = 32


class WorkerPool:
    def __init__(
        self,
        name: str,
        launch: Launch,
        workplace: Workplace,
        metrics: ModelMetrics,
        on_progress: Callable[[str], None],
        on_crash: Callable[[str], None],
    ) -> None:
        settings = launch.config.settings
        self.name = name
        self.settings = settings
        self.intake = Intake(launch.config.options, metrics, workplace.shares_cpus)
        self.folder = launch.config.folder
        self.copies = workplace.copies
        self.adapters = Adapters(self.folder, launch.config.options.model_loading_timeout)
        self.replicas: list[Replica] = []
        self.ready: Ready | None = None  # the first worker's handshake
        self.min_workers = settings.min_workers * self.copies
        self.max_workers = max(settings.max_workers or 1, settings.min_workers) * self.copies
        self._on_crash = on_crash
        self._launch = launch
        self._workplace = workplace
        self._on_progress = on_progress
        self._chores = Chores()
        self._grow_after = 0.0
        self._needed_at = 0.0  # when every worker was last busy

    @property
    def free_slots(self) -> int:
        return sum(each.batcher.free_slots for each in self.replicas if each.batcher and not each.is_retiring)

    @property
    def workers_up(self) -> int:
        return sum(replica.is_up for replica in self._staying)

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
        uses_our_cores = self._workplace.shares_cpus and not self._launch.config.devices.groups
        if is_plain and uses_our_cores and threads.isdecimal() and self.settings.max_workers is None:
            self.max_workers = max(self.max_workers, cpu_budget() // max(1, int(threads)))
        await self.scale(self.min_workers, self.max_workers)
        self._chores.start(self._shrink_when_idle())

    async def scale(self, min_workers: int, max_workers: int) -> None:
        self.min_workers, self.max_workers = min_workers, max_workers
        while len(self._staying) > max_workers:
            self._retire(min(reversed(self._most_crowded), key=lambda replica: replica.load))
        if self._launch.config.options.parallel_loading:
            await asyncio.gather(*(self._add() for _ in range(min_workers - len(self._staying))))
        while len(self._staying) < self.min_workers:
            await self._add()

    def grow_if_needed(self) -> None:
        """Start one more worker if jobs wait beyond the free slots. Call it when jobs arrive."""
        waiting, staying = len(self.intake.queue), self._staying
        if waiting + sum(replica.load > 0 for replica in staying) >= len(staying):
            self._needed_at = time.monotonic()
        is_settled = all(replica.batcher for replica in staying) and time.monotonic() > self._grow_after
        if waiting > self.free_slots and len(staying) < self.max_workers and is_settled:
            self.replicas.append(replica := Replica(self))
            self._chores.start(self._await_growth(replica))

    async def until_idle(self) -> None:
        intake = self.intake
        await intake.until(lambda: not (intake.reserved or intake.waiting or any(each.load for each in self.replicas)))

    async def stop(self, failure: Failure) -> None:
        self.min_workers = self.max_workers = 0
        self.intake.fail_all(failure)
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*(replica.stop(failure) for replica in self.replicas))
        self.replicas = []
        self.intake.notify()

    @contextlib.asynccontextmanager
    async def run_worker(self) -> AsyncIterator[Worker]:
        on_log_line = self.intake.metrics.server.observe_log_line
        async with (
            self._workplace.start(self._launch, self.max_workers) as started,
            run_worker(started, self._launch, self._on_progress, on_log_line) as worker,
            self.adapters.serving(worker),
        ):
            yield worker

    def make_batcher(self, ready: Ready) -> Batcher:
        self.ready = self.ready or ready
        if {CAN_RESUME, TAKES_ENCODINGS} & set(ready.capabilities) and (folder := ready.properties.get(MODEL_FOLDER)):
            properties = self._launch.properties | self._workplace.pin(Path(folder))
            self._launch = dataclasses.replace(self._launch, properties=properties)
        settings, options = self.settings, self._launch.config.options
        if IS_CONCURRENT in ready.capabilities:
            return ConcurrentCalls(self.intake)
        if ready.properties.get("rolling_batch", str(options.is_rolling)).lower() == "true":
            return RollingBatch(options.max_rolling_batch_size, self.intake)
        size, delay = settings.batch_size, settings.max_batch_delay / 1000 if settings.batch_size > 1 else 0
        if encoder := read_encoder_info(ready):
            size = _RAW_CALLS_IN_A_BATCH if size == 1 and encoder.batches_raw_calls else size
            return EncoderCalls(size, self.intake, delay, encoder.max_batch_tokens)
        return PlainCalls(size, self.intake, delay)

    def note_crash(self, cause: str) -> None:
        self._on_crash(cause)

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
        self.grow_if_needed()

    async def _shrink_when_idle(self) -> None:
        idle_time = self.settings.max_idle_time
        while True:
            await asyncio.sleep(idle_time / 2)
            idle = [replica for replica in self._most_crowded if replica.is_up and not replica.load]
            if self.intake.waiting or not idle:
                self._needed_at = time.monotonic()
            elif time.monotonic() - self._needed_at > idle_time and len(self._staying) > self.min_workers:
                self._retire(idle[-1])

    def _retire(self, replica: Replica) -> None:
        async def stop_when_drained() -> None:
            await self.intake.until(lambda: not replica.load)
            await replica.stop(Unavailable("The worker was stopped"))
            self._forget(replica)

        replica.retire()
        self._chores.start(stop_when_drained())

    def _forget(self, replica: Replica) -> None:
        self.replicas = [other for other in self.replicas if other is not replica]
