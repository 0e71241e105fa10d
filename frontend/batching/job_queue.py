"""Requests that wait for a place in a batch."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from frontend.failures import Failure, WaitedTooLong
from frontend.job import Job


class JobQueue:
    """First in, first out. A job leaves at once when its client does, or when it has waited `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadlines: OrderedDict[Job, asyncio.TimerHandle] = OrderedDict()
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._deadlines)

    @property
    def longest_wait(self) -> float:
        return time.monotonic() - next(iter(self._deadlines)).created_at if self._deadlines else 0

    def put(self, job: Job) -> None:
        self._deadlines[job] = asyncio.get_running_loop().call_later(self._timeout, self._expire, job)
        job.on_end = partial(self._remove, job)
        self.notify()

    def take(self, limit: int) -> list[Job]:
        jobs: list[Job] = []
        while self._deadlines and len(jobs) < limit:
            jobs.append(job := next(iter(self._deadlines)))
            job.started_at = time.monotonic()
            self._remove(job)
        if jobs and self._deadlines:
            self.notify()  # another worker's share has changed
        return jobs

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the queue or on the workers' loads."""
        while not condition():
            await self._changed.wait()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def fail_all(self, failure: Failure) -> None:
        for job in list(self._deadlines):
            job.end(failure)

    def _expire(self, job: Job) -> None:
        job.end(WaitedTooLong(f"The request waited {self._timeout:g} s (option.predict_timeout) and got no place"))

    def _remove(self, job: Job) -> None:
        self._deadlines.pop(job).cancel()
        job.on_end = None
