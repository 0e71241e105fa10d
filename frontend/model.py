"""A served model: its queue, and the supervised worker that empties it."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from frontend.config import ModelConfig
from frontend.failures import Overloaded, Unavailable, WorkerLost
from frontend.job import Job
from frontend.job_queue import JobQueue
from frontend.plain_calls import PlainCalls
from frontend.rolling_batch import RollingBatch
from frontend.tokenizer_pool import TokenizerPool
from frontend.worker import Worker, run_worker
from protocol.errors import LoadError
from protocol.generation import ModelInfo
from protocol.messages import TAKES_TYPED_REQUESTS, Ready
from protocol.resources import cpu_budget
from protocol.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_RESTART_DELAYS = 0, 0.5, 1, 2, 4, 8, 16, 30
_STABLE_SECONDS = 60  # a worker that lived this long restarts without delay


class TextModel(NamedTuple):
    """What a dialect needs to make typed requests."""

    info: ModelInfo
    tokenizers: TokenizerPool


class ServedModel:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.created = int(time.time())
        self.text: TextModel | None = None  # None if the handler takes only raw bodies
        self.is_healthy = False
        self._queue = JobQueue(config.options.predict_timeout)
        self._batch: RollingBatch | PlainCalls = PlainCalls()
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self, on_progress: Callable[[str], None]) -> None:
        """Return once the model can serve, or raise LoadError."""
        started = asyncio.get_running_loop().create_future()
        self._supervisor = asyncio.create_task(self._supervise(started, on_progress))
        await next(asyncio.as_completed([started, self._supervisor]))

    async def stop(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        shutdown = Unavailable("The server is shutting down")
        self._queue.fail_all(shutdown)
        self._batch.fail(shutdown)
        if supervisor:
            supervisor.cancel()
            await asyncio.gather(supervisor, return_exceptions=True)

    def check_room(self, count: int = 1) -> None:
        if not self._supervisor:
            raise Unavailable(f"Model is not ready: {self.config.name}")
        # A job that a free slot awaits is in the queue only until the next step, so it does not count.
        if len(self._queue) + count > self.config.settings.job_queue_size + self._batch.free_slots:
            raise Overloaded(f"Worker queue capacity exceeded for model: {self.config.name}")

    def submit(self, *jobs: Job) -> None:
        """Queue all the jobs, or none."""
        self.check_room(len(jobs))
        for job in jobs:
            self._queue.put(job)

    async def _supervise(self, started: asyncio.Future[None], on_progress: Callable[[str], None]) -> None:
        failures = 0
        while True:
            try:
                async with run_worker(self.config, on_progress) as worker:
                    if not started.done():
                        self._learn(worker.ready)
                        started.set_result(None)
                    began = time.monotonic()
                    await self._serve(worker)
                    failures = 0 if time.monotonic() - began > _STABLE_SECONDS else failures
            except LoadError as error:
                if not started.done():
                    raise
                logger.error("The new worker of %s failed: %s", self.config.name, error)
            await asyncio.sleep(_RESTART_DELAYS[min(failures, len(_RESTART_DELAYS) - 1)])
            failures += 1

    async def _serve(self, worker: Worker) -> None:
        """Return when the worker is lost, with its requests failed."""
        logger.info("Worker %d serves %s", worker.pid, self.config.name)
        stepping = asyncio.create_task(self._batch.run(self._queue, worker, self.config.options.predict_timeout))
        self.is_healthy = True
        try:
            ends: list[asyncio.Future[Any]] = [stepping, worker.lost]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            cause = stepping.exception() if stepping.done() else worker.lost.result()
            is_known = isinstance(cause, WorkerLost)
            logger.error(
                "Restarting the worker of %s: %s", self.config.name, cause, exc_info=None if is_known else cause
            )
            self._batch.fail(WorkerLost(str(cause)))
        finally:
            self.is_healthy = False
            stepping.cancel()

    def _learn(self, ready: Ready) -> None:
        options = self.config.options
        if not (options.is_rolling or ready.properties.get("rolling_batch") == "true"):
            return
        self._batch = RollingBatch(options.max_rolling_batch_size)
        if TAKES_TYPED_REQUESTS in ready.capabilities:
            content = dict(ready.content)
            try:
                info, tokenizer = ModelInfo.model_validate_json(content["model_info"]), Tokenizer(content["tokenizer"])
            except (KeyError, ValueError) as error:
                raise LoadError(f"A handler of typed requests must return model_info and tokenizer: {error}") from None
            self.text = TextModel(info, TokenizerPool(tokenizer, cpu_budget()))
