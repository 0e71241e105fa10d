"""Memory under overload, over many short requests, and over many failing ones.

    .venv/bin/python -m benchmarks.overload

Run it on an idle machine.
"""

import asyncio
import json
import resource
import statistics
import time
from collections import Counter

import psutil
import uvloop

from tests.support import HANDLERS, SMOL, Server, wait_until

QUEUE, SLOTS = 1000, 32  # the defaults
SENDERS = 64
SHORT = [
    ("/invocations", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}),
    ("/invocations", {"inputs": "Hi", "parameters": {"max_new_tokens": 2}, "stream": True}),
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 1, "logprobs": 2}),
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 2, "stream": True}),
]
LONG = "/v1/completions", {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}


async def send(port, path, body):
    """The status and the seconds until the reply's end, on a connection of its own."""
    start, payload = time.perf_counter(), json.dumps(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\nContent-Length: {len(payload)}"
        writer.write(f"{head}\r\n\r\n{payload}".encode())
        return int((await reader.read())[9:12]), time.perf_counter() - start
    finally:
        writer.close()


async def send_many(port, requests, count):
    async def in_turn(first):
        return [await send(port, *requests[index % len(requests)]) for index in range(first, count, SENDERS)]

    return [result for results in await asyncio.gather(*map(in_turn, range(SENDERS))) for result in results]


def megabytes(server):
    return [process.memory_info().rss / 1e6 for process in (psutil.Process(server.process.pid), *server.workers)]


async def overload(server):
    admitted = [asyncio.create_task(send(server.port, *LONG)) for _ in range(QUEUE + SLOTS)]
    await asyncio.to_thread(wait_until, lambda: server.metric("QueueDepth") == QUEUE)
    print(f"Queue full: frontend {megabytes(server)[0]:.0f} MB")
    for _ in range(3):
        statuses, seconds = zip(*await send_many(server.port, [LONG], 10 * QUEUE), strict=True)
        timing = f"median {statistics.median(seconds) * 1000:.0f} ms, worst {max(seconds) * 1000:.0f} ms"
        print(f"{10 * QUEUE} more: {dict(Counter(statuses))}, {timing}; frontend {megabytes(server)[0]:.0f} MB")
    for request in admitted:
        request.cancel()


def soak(server, requests, count):
    uvloop.run(send_many(server.port, requests, 1000))
    before = megabytes(server)
    statuses = Counter(status for status, _ in uvloop.run(send_many(server.port, requests, count)))
    wait_until(server.is_at_rest)
    sizes = zip(("frontend", "worker"), before, megabytes(server), strict=True)
    growth = "; ".join(f"{name} {old:.1f} to {new:.1f} MB ({new / old - 1:+.1%})" for name, old, new in sizes)
    print(f"{count} requests: {dict(statuses)}; {growth}")


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * QUEUE, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with Server(SMOL) as server:
        uvloop.run(overload(server))
        wait_until(server.is_at_rest)
    with Server(SMOL) as server:
        soak(server, SHORT, 50_000)
    with Server(HANDLERS / "plain") as server:
        soak(server, [("/invocations", "raise")], 20_000)
        print("And then a good one:", server.invoke({}).status_code)


if __name__ == "__main__":
    main()
