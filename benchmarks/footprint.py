"""What a server of SmolLM2-135M costs its machine: time to start, idle CPU, memory, and how it shares the cores.

    .venv/bin/python -m benchmarks.footprint [start] [rest] [sharing]

Run it on an idle Linux machine.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.comparison import client
from benchmarks.comparison.workloads import NO_GUESSES, WORKLOADS
from tests.support import SMOL, Server, model_folder

IDLE_SECONDS, ROUNDS = 20, 3
KV_BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 4


def seconds_to_first_token(cache, **settings):
    began = time.perf_counter()
    with Server(SMOL, settings=settings, env={"ROLLSERVE_CACHE_DIR": str(cache)}) as server:
        assert server.open_stream("/v1/completions", {"prompt": "Once upon", "stream": True}).readline()
        return time.perf_counter() - began


def start():
    model_folder(SMOL)
    with tempfile.TemporaryDirectory() as cache:
        print(f"First start: {seconds_to_first_token(cache):.1f} s")
        warm = sorted(seconds_to_first_token(cache) for _ in range(7))
        print(f"With warm caches: median {statistics.median(warm):.2f} s, worst {warm[-1]:.2f} s")
        for path in [path for path in Path(cache).rglob("*") if path.is_file() and not path.is_symlink()]:
            path.write_bytes(path.read_bytes()[::-1])
        print(f"With every cached file damaged: {seconds_to_first_token(cache):.1f} s")
        print(f"With a cache folder that cannot be written: {seconds_to_first_token(Path(__file__) / 'cache'):.1f} s")
    with tempfile.TemporaryDirectory() as cache:
        print(f"First start with int8: {seconds_to_first_token(cache, **{'option.quantize': 'int8'}):.1f} s")


def megabytes(processes):
    """A page that several of them share counts once."""
    files = {}
    for region in (region for process in processes for region in process.memory_maps() if region.path[0] == "/"):
        files[region.path] = max(files.get(region.path, 0), region.rss - region.anonymous)
    return (sum(files.values()) + sum(each.anonymous for process in processes for each in process.memory_maps())) / 1e6


def rest():
    weights = (model_folder(SMOL) / "model.safetensors").stat().st_size / 1e6
    crowd = WORKLOADS["crowd"]
    kv = crowd.clients * (crowd.own_words + crowd.new_tokens) * KV_BYTES_PER_TOKEN / 1e6
    print(f"The weights are {weights:.0f} MB, and a crowd's keys and values {kv:.0f} MB")
    with Server(SMOL, settings={"minWorkers": 2}) as server:
        print(f"Two workers, just started: {megabytes([psutil.Process(server.process.pid), *server.workers]):.0f} MB")
    for caches in (False, True):
        with Server(SMOL, settings={"option.enable_prefix_caching": caches}) as server, ThreadPoolExecutor(1) as pool:
            processes = [psutil.Process(server.process.pid), *server.workers]
            sizes, load = [megabytes(processes)], pool.submit(client.rate, server, crowd._replace(requests=160))
            while not load.done():
                sizes.append(megabytes(processes))
                time.sleep(0.2)
            load.result()
            figures = sizes[0], max(sizes), megabytes(processes)
            print("Prefix cache {}: {:.0f} MB at first, {:.0f} at most, {:.0f} afterwards".format(caches, *figures))
            if caches:
                before = sum(sum(process.cpu_times()[:2]) for process in processes)
                time.sleep(IDLE_SECONDS)
                used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
                print(f"Idle: {used / IDLE_SECONDS:.2%} of a core")


@contextlib.contextmanager
def busy_neighbour():
    """It ends by itself, should this process be killed."""
    neighbour = subprocess.Popen([sys.executable, "-c", "import signal\nsignal.alarm(120)\nwhile True: pass"])
    try:
        yield
    finally:
        neighbour.kill()
        neighbour.wait()


def sharing():
    with Server(SMOL, settings=NO_GUESSES) as one, Server(SMOL, settings=NO_GUESSES | {"minWorkers": 2}) as two:
        for name in ("solo", "team"):
            ratios = []
            for _ in range(ROUNDS):
                alone, split = (client.rate(server, WORKLOADS[name]) for server in (one, two))
                with busy_neighbour():
                    ratios.append((split / alone, client.rate(one, WORKLOADS[name]) / alone))
            medians = map(statistics.median, zip(*ratios, strict=True))
            print("{}, against one worker alone: {:.2f} on two, {:.2f} beside a busy process".format(name, *medians))


if __name__ == "__main__":
    parts = {"start": start, "rest": rest, "sharing": sharing}
    for part in sys.argv[1:] or parts:
        parts[part]()
