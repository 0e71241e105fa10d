"""One place for a worker of a model. When its worker is lost, it starts another."""

import asyncio
import datetime
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import zmq

from frontend.batching.batcher import Batcher, Dispatcher
from frontend.failures import Failure, WorkerLost
from frontend.workers.worker import Worker
from protocol.errors import LoadError
from protocol.wire.messages import FilesChanged, Ready

logger = logging.getLogger(__name__)

_RESTART_DELAYS = 0, 0.5, 1, 2, 4, 8, 16, 30
_STABLE_SECONDS = 10  # a worker that lived this long, or that finished a request, is replaced without delay
_HEAD_START_SECONDS = 1  # for other workers to catch up on a lost one's streams, before a load competes for the cores
_IDS = itertools.count(1)


class Owner(Protocol):
    name: str
    dispatcher: Dispatcher
    note_crash: Callable[[str], None]

    def run_worker(self) -> AbstractAsyncContextManager[Worker]: ...

    def make_batcher(self, ready: Ready) -> Batcher: ...

    async def note_changed_files(self, cause: str, replica: "Replica") -> None: ...


class Replica:
    def __init__(self, owner: Owner) -> None:
        self.id = next(_IDS)
        self.start_time = datetime.datetime.now(datetime.UTC)
        self.batcher: Batcher | None = None  # it outlives a worker, and tells the next one to reset
        self.gpus = ""  # those of its latest worker
        self.is_up = False
        self.is_retiring = False
        self._owner = owner
        self._loaded = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._supervise())

    @property
    def load(self) -> int:
        return self.batcher.load if self.batcher else 0

    async def loaded(self) -> None:
        """Return when the first worker can serve, or raise LoadError."""
        await asyncio.wait([self._loaded, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not self._loaded.done():
            raise (None if self._task.cancelled() else self._task.exception()) or LoadError("The load was cancelled")

    def retire(self) -> None:
        """Take no more jobs."""
        self.is_retiring = True
        self._stop_accepting()

    async def stop(self, failure: Failure) -> None:
        if self.batcher:
            self.batcher.fail(failure)
        if not self._task.cancelling():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _supervise(self) -> None:
        failures = 0
        while True:
            head_start, has_other_files = 0, False
            try:
                async with self._owner.run_worker() as worker:
                    self.batcher = self.batcher or self._owner.make_batcher(worker.ready)
                    began, finished = time.monotonic(), self.batcher.finished
                    cause = await self._serve(worker, self.batcher)
                    if self._owner.dispatcher.accepting and self._owner.dispatcher.queue:
                        head_start = _HEAD_START_SECONDS
                    if self.batcher.finished > finished or time.monotonic() - began > _STABLE_SECONDS:
                        failures = 0
            except (LoadError, OSError, zmq.ZMQError) as error:  # the last two when disk or descriptors run out
                if not self._loaded.done():
                    raise (
                        error if isinstance(error, LoadError) else LoadError(f"Cannot start a worker: {error}")
                    ) from None
                cause, has_other_files = str(error), isinstance(error, FilesChanged)
                logger.error("The new worker of %s failed: %s", self._owner.name, cause)
            if has_other_files:
                await self._owner.note_changed_files(cause, self)
                if self.is_retiring:
                    return
            else:
                self._owner.note_crash(cause)
            if delay := _RESTART_DELAYS[min(failures, len(_RESTART_DELAYS) - 1)]:
                logger.warning("The next worker of %s starts in %g s", self._owner.name, delay)
            await asyncio.sleep(max(delay, head_start))
            failures += 1

    async def _serve(self, worker: Worker, batcher: Batcher) -> str:
        """Return the cause when the worker is lost, with its requests failed or put back."""
        logger.info("Worker %s serves %s", worker.name, self._owner.name)
        dispatcher = self._owner.dispatcher
        dispatcher.accepting += [] if self.is_retiring else [batcher]
        dispatcher.batchers.append(batcher)
        running = asyncio.create_task(batcher.run(worker))
        self.is_up, self.gpus = True, worker.gpus
        if not self._loaded.done():
            self._loaded.set_result(None)
        try:
            ends: list[asyncio.Future[Any]] = [running, worker.lost]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            cause = running.exception() if running.done() else worker.lost.result()
            trace = None if isinstance(cause, WorkerLost) else cause
            logger.error("Worker %s of %s is lost: %s", worker.name, self._owner.name, cause, exc_info=trace)
            batcher.interrupt(cause if isinstance(cause, WorkerLost) else WorkerLost(str(cause)))
            return str(cause)
        finally:
            self.is_up = False
            running.cancel()
            dispatcher.batchers.remove(batcher)
            self._stop_accepting()

    def _stop_accepting(self) -> None:
        dispatcher = self._owner.dispatcher
        dispatcher.accepting = [batcher for batcher in dispatcher.accepting if batcher is not self.batcher]
        dispatcher.notify()
