"""Requests that wait for a place in a batch."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from frontend.failures import Failure, WaitedTooLong
from frontend.jobs.job import BACKGROUND, Job

_IN_FRONT = "in front"  # the lane of interrupted jobs


class QueueTimeout(NamedTuple):
    seconds: float
    option: str  # the one that sets it
    is_renewed: Callable[[], object] = lambda: False


@dataclass
class _Request:
    since: float  # its arrival, or its last turn
    deadline: asyncio.TimerHandle
    lane: str
    jobs: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    size: int = 0  # of all the jobs that it came with, since their replies are held until the last one ends
    has_started: bool = False


class JobQueue:
    """Lanes take turns, one job each, and so do the requests in a lane.

    A job leaves at once when its client does, or when it times out.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.size = 0  # bytes
        self._requests: OrderedDict[Hashable, _Request] = OrderedDict()
        self._lanes: OrderedDict[str, OrderedDict[Hashable, _Request]] = OrderedDict()
        self._jobs = 0
        self._on_change = on_change

    def __len__(self) -> int:
        return self._jobs

    def __iter__(self) -> Iterator[Job]:
        """In the order of their turns. The cost is that of the jobs read, however many wait."""
        yield from self._jobs_in(_IN_FRONT)
        yield from _in_turns(self._jobs_in(lane) for lane in self._lanes if lane not in (_IN_FRONT, BACKGROUND))
        yield from self._jobs_in(BACKGROUND)

    def is_below_share(self, lane: str, size: int) -> bool:
        """Whether others fill the queue, and this lane has less than an equal part of it."""
        others = len(self._lanes) - (lane in self._lanes)
        return bool(others) and lane != BACKGROUND and len(self._lanes.get(lane, ())) < size / (others + 1)

    @property
    def lanes(self) -> int:
        return len(self._lanes)

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def longest_wait(self) -> float:
        return time.monotonic() - next(iter(self._requests.values())).since if self._requests else 0

    def put(self, job: Job, timeout: QueueTimeout, in_front: bool = False) -> None:
        """A job that goes in front does not wait for its request's turn."""
        key = job if in_front else job.request
        if not (request := self._requests.get(key)):
            deadline = self._set_deadline(key, timeout, timeout.seconds)
            request = self._requests[key] = _Request(time.monotonic(), deadline, _IN_FRONT if in_front else job.lane)
            self._lanes.setdefault(request.lane, OrderedDict())[key] = request
            for line in (self._requests, self._lanes[request.lane]):
                line.move_to_end(key, last=not in_front)
        request.jobs[job] = None
        request.size += job.size
        self.size += job.size
        self._jobs += 1
        job.on_end, job.on_catch_up = partial(self._remove, job), None
        self._on_change()

    def take(self, limit: int, is_wanted: Callable[[Job], bool] = lambda job: True) -> list[Job]:
        """From the front, up to the first that is not wanted."""
        jobs: list[Job] = []
        for job in self:
            if len(jobs) >= limit or not is_wanted(job):
                break
            jobs.append(job)
        self.take_these(jobs)
        return jobs

    def take_these(self, jobs: list[Job]) -> None:
        for job in jobs:
            request = self._requests[key := self._key_of(job)]
            request.since, request.has_started = time.monotonic(), True
            job.started_at = job.started_at or request.since
            self._requests.move_to_end(key)
            self._lanes[request.lane].move_to_end(key)
            self._lanes.move_to_end(request.lane)
            self._remove(job)

    def fail_all(self, failure: Failure, spares_started: bool = False) -> None:
        for job in list(self):
            if not (spares_started and (job.started_at or self._requests[self._key_of(job)].has_started)):
                job.end(failure)

    def _jobs_in(self, lane: str) -> Iterator[Job]:
        return (
            _in_turns(iter(request.jobs) for request in self._lanes[lane].values()) if lane in self._lanes else iter(())
        )

    def _key_of(self, job: Job) -> Hashable:
        return job if job in self._requests else job.request

    def _remove(self, job: Job) -> None:
        request = self._requests[key := self._key_of(job)]
        del request.jobs[job]
        self._jobs -= 1
        if not request.jobs:
            del self._requests[key], self._lanes[request.lane][key]
            if not self._lanes[request.lane]:
                del self._lanes[request.lane]
            request.deadline.cancel()
            self.size -= request.size
        job.on_end = None
        self._on_change()

    def _set_deadline(self, key: Hashable, timeout: QueueTimeout, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._expire, key, timeout)

    def _expire(self, key: Hashable, timeout: QueueTimeout) -> None:
        request = self._requests[key]
        left = timeout.seconds if timeout.is_renewed() else request.since + timeout.seconds - time.monotonic()
        if left > 0:
            request.deadline = self._set_deadline(key, timeout, left)
            return
        failure = WaitedTooLong(f"The request waited {timeout.seconds:g} s ({timeout.option}) and got no place")
        for job in list(request.jobs):
            job.end(failure)


def _in_turns(lines: Iterable[Iterator[Job]]) -> Iterator[Job]:
    """None of `lines` is empty."""
    rounds: deque[Iterator[Job]] = deque()
    for jobs in lines:
        rounds.append(jobs)
        yield next(jobs)
    while rounds:
        if job := next(jobs := rounds.popleft(), None):
            rounds.append(jobs)
            yield job
