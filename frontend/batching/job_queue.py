"""Requests that wait for a place in a batch."""

import asyncio
from collections import OrderedDict
from functools import partial

from frontend.failures import Failure, Overloaded
from frontend.job import Job


class JobQueue:
    """First in, first out. A job leaves at once when its client does, or when it has waited `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadlines: OrderedDict[Job, asyncio.TimerHandle] = OrderedDict()
        self._arrived = asyncio.Event()

    def __len__(self) -> int:
        return len(self._deadlines)

    def put(self, job: Job) -> None:
        self._deadlines[job] = asyncio.get_running_loop().call_later(self._timeout, self._expire, job)
        job.on_end = partial(self._remove, job)
        self._arrived.set()

    def take(self, limit: int) -> list[Job]:
        jobs: list[Job] = []
        while self._deadlines and len(jobs) < limit:
            jobs.append(job := next(iter(self._deadlines)))
            self._remove(job)
        return jobs

    async def wait(self) -> None:
        while not self._deadlines:
            self._arrived.clear()
            await self._arrived.wait()

    def fail_all(self, failure: Failure) -> None:
        for job in self.take(len(self)):
            job.end(failure)

    def _expire(self, job: Job) -> None:
        job.end(Overloaded(f"The request waited {self._timeout:g} s (option.predict_timeout) and got no place"))

    def _remove(self, job: Job) -> None:
        self._deadlines.pop(job).cancel()
        job.on_end = None
