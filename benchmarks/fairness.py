"""One key's time to first token while another floods the queue, and while that only fills the batch.

    .venv/bin/python -m benchmarks.fairness

The rounds alternate, and every prompt is new. Run it on an idle machine.
"""

import asyncio
import itertools
import statistics
import time

import aiohttp

from tests.support import SMOL, Server

SLOTS, FLOOD, ROUNDS, PROBES = 32, 500, 3, 8
NUMBERS = itertools.count()


async def ask(http, key, tokens):
    """Seconds to the first token."""
    prompt = f"{next(NUMBERS)}. Tell a long story about a harbour, its boats and the people who work there at night."
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    began = time.perf_counter()
    async with http.post("/v1/completions", json=body, headers={"x-api-key": key}, raise_for_status=True) as reply:
        await reply.content.readline()
        first = time.perf_counter() - began
        await reply.read()
    return first


async def probe_beside(http, clients):
    async def keep_asking(number):
        while True:
            await ask(http, "flood", 48 + number % SLOTS)  # so that they end at different times

    load = [asyncio.create_task(keep_asking(number)) for number in range(clients)]
    await asyncio.sleep(3)
    times = []
    for _ in range(PROBES):
        times.append(await ask(http, "probe", 1))
        await asyncio.sleep(0.5)
    assert all([task.cancel() for task in load]), "a flooding client failed"  # noqa: C419 (each is cancelled)
    await asyncio.wait(load)
    return statistics.median(times)


async def main(url):
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        rounds = [(await probe_beside(http, SLOTS), await probe_beside(http, FLOOD)) for _ in range(ROUNDS)]
    ratios = sorted(flooded / full for full, flooded in rounds)
    full, flooded = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"Beside a full batch {full:.0f} ms, and beside {FLOOD} clients {flooded:.0f} ms")
    print(f"{statistics.median(ratios):.2f} times as long ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    with Server(SMOL, "--api-key", "flood,probe", settings={"request_log": "off"}) as server:
        asyncio.run(main(server.url))
