"""What all ways of calling a worker have in common, and how several workers share one queue."""

import heapq
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from frontend.batching.job_queue import JobQueue
from frontend.failures import Failure
from frontend.metrics import ModelMetrics
from frontend.worker import Worker


class Batcher(ABC):
    """The jobs that one worker holds."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    @property
    @abstractmethod
    def load(self) -> int: ...

    @property
    def free_slots(self) -> int:
        return self.capacity - self.load

    @abstractmethod
    async def run(self, worker: Worker, intake: "Intake") -> None:
        """Serve jobs until cancelled, or until WorkerLost is raised. Notify the queue when the load falls."""

    @abstractmethod
    def fail(self, failure: Failure) -> None:
        """End the jobs that the worker was sent. Those still in the queue are unharmed."""


@dataclass
class Intake:
    """A model's queue, and the batchers that take from it."""

    queue: JobQueue
    timeout: float
    metrics: ModelMetrics
    takers: list[Batcher] = field(default_factory=list)  # those whose worker is up and is not being retired

    def share_of(self, taker: Batcher) -> int:
        """How many queued jobs fall to `taker` if each in turn goes to the least loaded worker."""
        if not self.queue or taker not in self.takers:
            return 0
        loads = [(each.load, each is not taker, each.capacity) for each in self.takers if each.free_slots]
        heapq.heapify(loads)
        share = 0
        for _ in range(len(self.queue)):
            if share == taker.free_slots:
                break
            load, is_other, capacity = heapq.heappop(loads)
            share += not is_other
            if load + 1 < capacity:
                heapq.heappush(loads, (load + 1, is_other, capacity))
        return share
