"""A workload through HTTP, as streamed and sampled completions, each on a new connection."""

import asyncio
import json
import time

import aiohttp
import uvloop

from benchmarks.comparison.workloads import WARM_UP

SAMPLED = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def rate(server, workload, settings=(SAMPLED,)):
    """Tokens per second, with the prompts' time included. The clients take the `settings` in turn."""
    uvloop.run(_time(server.url, WARM_UP, settings))
    return workload.tokens / uvloop.run(_time(server.url, workload, settings))


async def _time(url, workload, settings):
    prompts = iter(workload.prompts())

    async def client(http, own):
        for prompt in prompts:
            body = {"prompt": prompt, "max_tokens": workload.new_tokens} | own | STREAMED
            async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
                chunks = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
            assert chunks[-1]["usage"]["completion_tokens"] == workload.new_tokens, chunks[-1]

    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(total=3600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        start = time.perf_counter()
        await asyncio.gather(*(client(http, settings[index % len(settings)]) for index in range(workload.clients)))
        return time.perf_counter() - start
