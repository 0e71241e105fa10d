"""How long a stream of SmolLM2-135M pauses when its worker is killed.

    .venv/bin/python -m benchmarks.pauses

Run it on an idle machine.
"""

import itertools
import statistics
import time

from tests.support import SMOL, Server, wait_until

ROUNDS = 5
STREAM = {"prompt": "Describe a harbour at night.", "max_tokens": 4000, "ignore_eos": True, "stream": True}


def arrivals(server):
    """The time of each token, for as long as the caller wants."""
    with server.open_stream("/v1/completions", STREAM) as reply:
        yield from (time.perf_counter() for line in reply if line.startswith(b"data: {"))


def longest_gap(times):
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def pause_after_kill(server, workers):
    wait_until(lambda: server.http.get("/ping").json().popitem()[1]["status"] == "Healthy")
    used = {worker: sum(worker.cpu_times()) for worker in server.workers}
    assert len(used) == workers
    tokens = arrivals(server)
    times = list(itertools.islice(tokens, 200))
    max(used, key=lambda worker: sum(worker.cpu_times()) - used[worker]).kill()
    return longest_gap([times[-1], *itertools.islice(tokens, 20)])


def main():
    for workers in (1, 2):
        with Server(SMOL, settings={"minWorkers": workers}) as server:
            pauses = [pause_after_kill(server, workers) for _ in range(ROUNDS)]
        print(f"SIGKILL, {workers} workers: median {statistics.median(pauses):.2f} s, worst {max(pauses):.2f} s")


if __name__ == "__main__":
    main()
