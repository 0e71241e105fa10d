"""When requests are sent: by clients that wait for their answers, in waves, or as they arrive."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from frontend.cli.bench.plan import BenchPlan, Level
from frontend.cli.bench.workload import BenchRequest

Send = Callable[[BenchRequest], Coroutine[Any, Any, None]]


async def apply_load(plan: BenchPlan, level: Level, tasks: Iterator[BenchRequest], send: Send) -> None:
    if level.rate:
        await _as_they_arrive(level.rate, random.Random(plan.seed), tasks, send)
    elif plan.waves:
        await _in_waves(level.concurrency or 1, plan.wave_pause, tasks, send)
    else:
        await asyncio.gather(*(_one_after_another(tasks, send) for _ in range(level.concurrency or 1)))


async def _one_after_another(tasks: Iterator[BenchRequest], send: Send) -> None:
    for task in tasks:
        await send(task)


async def _in_waves(size: int, pause: float, tasks: Iterator[BenchRequest], send: Send) -> None:
    """The last wave may be smaller."""
    for index, wave in enumerate(iter(lambda: list(itertools.islice(tasks, size)), [])):
        await asyncio.sleep(pause if index else 0)
        await asyncio.gather(*map(send, wave))


async def _as_they_arrive(rate: float, chance: random.Random, tasks: Iterator[BenchRequest], send: Send) -> None:
    """Times are fixed beforehand, so a slow server does not thin out its own load."""
    due = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for task in tasks:
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(send(task))
            due += chance.expovariate(rate)
