"""Requests that wait for a place in a batch."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from frontend.failures import Failure, WaitedTooLong
from frontend.job import Job


class Patience(NamedTuple):
    seconds: float
    option: str  # the one that sets it
    is_renewed: Callable[[], object] = lambda: False


class _Wait(NamedTuple):
    since: float
    deadline: asyncio.TimerHandle


class JobQueue:
    """First in, first out. A job leaves at once when its client does, or when its patience ends."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._waits: OrderedDict[Job, _Wait] = OrderedDict()
        self._on_change = on_change

    def __len__(self) -> int:
        return len(self._waits)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._waits)

    @property
    def longest_wait(self) -> float:
        return time.monotonic() - next(iter(self._waits.values())).since if self._waits else 0

    @property
    def first(self) -> Job | None:
        return next(iter(self._waits), None)

    def put(self, job: Job, patience: Patience, in_front: bool = False) -> None:
        self._waits[job] = _Wait(time.monotonic(), self._set_deadline(job, patience))
        self._waits.move_to_end(job, last=not in_front)
        job.on_end, job.on_catch_up = partial(self._remove, job), None
        self._on_change()

    def take(self, limit: int, is_wanted: Callable[[Job], bool] = lambda job: True) -> list[Job]:
        """From the front, up to the first that is not wanted."""
        jobs: list[Job] = []
        while len(jobs) < limit and (job := self.first) and is_wanted(job):
            jobs.append(job)
            self.take_these([job])
        return jobs

    def take_these(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.started_at = job.started_at or time.monotonic()
            self._remove(job)

    def fail_all(self, failure: Failure, spares_started: bool = False) -> None:
        for job in list(self._waits):
            if not (spares_started and job.started_at):
                job.end(failure)

    def _remove(self, job: Job) -> None:
        self._waits.pop(job).deadline.cancel()
        job.on_end = None
        self._on_change()

    def _set_deadline(self, job: Job, patience: Patience) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(patience.seconds, self._expire, job, patience)

    def _expire(self, job: Job, patience: Patience) -> None:
        if patience.is_renewed():
            self._waits[job] = self._waits[job]._replace(deadline=self._set_deadline(job, patience))
        else:
            job.end(WaitedTooLong(f"The request waited {patience.seconds:g} s ({patience.option}) and got no place"))
