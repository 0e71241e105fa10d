"""Throughput by the number of workers on a Ray cluster, and where the one frontend saturates.

    .venv/bin/python -m benchmarks.scaling

The workers are stand-ins that sleep 20 ms a step and hold 32 streams each. They, Ray, the frontend and the client all
share this machine, which must be otherwise idle.
"""

import contextlib
import statistics
from pathlib import Path

import psutil
import uvloop

from benchmarks.comparison.report import print_ratio
from benchmarks.overhead import read_streams, request
from benchmarks.stand_in.model import TOKENS
from protocol.system.resources import raise_descriptor_limit
from tests.ray_cluster import RAY_ENVIRONMENT, RayCluster
from tests.support import Server

ROUNDS = 3
STREAMS_EACH = 32
ROUTES = {
    "/invocations": request(b"/invocations", b"{}"),
    "/v1/completions": request(b"/v1/completions", b'{"prompt": [1], "max_tokens": %d, "stream": true}' % TOKENS),
}
SETTINGS = {
    "option.rolling_batch": "auto",
    "option.max_rolling_batch_size": STREAMS_EACH,
    "option.ray_resources": '{"CPU": 0.02}',
    "option.parallel_loading": "true",
}


def measure(server, workers, message):
    """Tokens per second, and the share of a core that the frontend took."""
    frontend = psutil.Process(server.process.pid)
    frontend.cpu_percent()
    replies, seconds = uvloop.run(read_streams(server.port, workers * STREAMS_EACH, message))
    assert all(reply.count(b" word") == TOKENS for reply in replies), replies[0][:500]
    return len(replies) * TOKENS / seconds, frontend.cpu_percent() / 100


def main():
    raise_descriptor_limit()
    with contextlib.ExitStack() as running:
        cluster = running.enter_context(contextlib.closing(RayCluster(2)))
        arguments = Path(__file__).with_name("stand_in"), "--ray", cluster.address
        one, many = (
            running.enter_context(Server(*arguments, settings=SETTINGS, env=RAY_ENVIRONMENT)) for _ in range(2)
        )
        for workers in (8, 16, 32, 48):
            many.http.put("/models/stand_in", params={"min_worker": workers}).raise_for_status()
            for route, message in ROUTES.items():
                rounds = [(*measure(many, workers, message), measure(one, 1, message)[0]) for _ in range(ROUNDS)]
                print_ratio(f"{route}, {workers} workers against one", [(ours, base) for ours, _, base in rounds])
                rate, share, _ = map(statistics.median, zip(*rounds, strict=True))
                print(f"  the frontend takes {share:.0%} of a core, or {share / rate * 1e6:.0f} µs a token", flush=True)


if __name__ == "__main__":
    main()
