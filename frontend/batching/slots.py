"""Who gives up a slot of a full batch, so that no key and no request keeps others waiting."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import islice

from frontend.batching.job_queue import JobQueue
from frontend.jobs.job import BACKGROUND, Job
from protocol.config.settings import MAX_POSITIONS


@dataclass
class Position:
    job: Job
    has_failed: bool = False  # the worker sent an error without `last`
    is_paused: bool = False


def pause_for_waiting(positions: list[Position], queue: JobQueue) -> list[Job]:
    """Returns a job of the queue for each position that it pauses."""
    running = [held for held in positions if not held.is_paused]
    room = MAX_POSITIONS - len(positions)
    if behind := [held for held in reversed(running) if held.job.lane == BACKGROUND]:
        live = [job for job in islice(queue, min(len(behind), room)) if job.lane != BACKGROUND]
        for held in behind[: len(live)]:
            held.is_paused = True
        return live
    firsts = [job for job in islice(queue, queue.lanes) if job.lane != BACKGROUND]
    if newcomers := _even_out(positions, firsts, lambda job: job.lane, room):
        return newcomers
    for lane in dict.fromkeys(job.lane for job in firsts):
        own = [held for held in positions if held.job.lane == lane]
        waiting = (job for job in islice(queue, queue.requests) if job.lane == lane)
        if newcomers := _even_out(own, waiting, lambda job: job.request, room):
            return newcomers
    return []


def _even_out(
    positions: list[Position], waiting: Iterable[Job], owner: Callable[[Job], Hashable], room: int
) -> list[Job]:
    """The owner with the most slots gives its youngest to one that has at least two fewer."""
    running = [held for held in positions if not held.is_paused]
    slots = Counter(owner(held.job) for held in running)
    if len(slots) == len(running):
        return []
    # Paused jobs count for whoever waits, since they go on before any from the queue.
    places = Counter(owner(held.job) for held in positions)
    newcomers: list[Job] = []
    for job in waiting:
        ((largest, most),) = slots.most_common(1)
        if most < 2 or len(newcomers) == room:
            break
        if places[owner(job)] + 2 <= most:
            youngest = next(held for held in reversed(running) if owner(held.job) == largest and not held.is_paused)
            youngest.is_paused = True
            slots[largest] -= 1
            places[owner(job)] += 1
            newcomers.append(job)
    return newcomers
