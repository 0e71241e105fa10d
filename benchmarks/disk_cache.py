"""What `option.prefix_cache_dir` saves a long prompt after a restart, and what writing to it costs running streams.

    .venv/bin/python -m benchmarks.disk_cache MODEL [OPTION=VALUE ...]

The cache is put in the temporary folder. Run it on an idle machine.
"""

import contextlib
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.comparison.workloads import NO_GUESSES, WORKLOADS
from benchmarks.paired import compare_in_pairs
from benchmarks.settings import for_engine, for_server, model_parser
from djl_python.engine.loading import load_engine
from protocol.config.settings import DeviceOptions
from tests.support import Server

PROMPT_TOKENS, RESTARTS = 4000, 3


def first_token(model, settings, prompt):
    """On a server that has just started, and has answered one short request."""
    with Server(model, settings=settings) as server:
        for ids in ([100], prompt):
            body, start = {"prompt": ids, "max_tokens": 1, "seed": 1, "logprobs": 5}, time.perf_counter()
            reply = server.http.post("/v1/completions", json=body, timeout=3600).raise_for_status().json()
        seconds = time.perf_counter() - start
        time.sleep(1)  # for the last blocks to be written
    return seconds, reply["choices"]


def drop_from_memory(folder):
    os.sync()
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_writing(arguments, folder):
    settings = for_engine(arguments, prefix_cache_dir=folder, max_speculative_tokens=0, prefix_cache_tokens=1024)
    with contextlib.closing(load_engine(*settings, DeviceOptions())) as engine:
        disk = engine.scheduler.disk

        def switch(is_on):
            disk.flush()
            engine.scheduler.disk = disk if is_on else None

        compare_in_pairs("Eight streams while writing", engine, switch, WORKLOADS["team"], arguments.pairs)


def main():
    parser = model_parser("benchmarks.disk_cache", __doc__)
    parser.add_argument("--pairs", type=int, default=40, help="of runs with and without writing")
    arguments, prompt = parser.parse_args(), random.choices(range(100, 9000), k=PROMPT_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        plain = for_server(arguments) | NO_GUESSES
        settings = plain | {"option.prefix_cache_dir": folder}
        computed, answer = first_token(arguments.model, plain, prompt)
        first_token(arguments.model, settings, prompt)
        for place in ("the page cache", "the disk"):
            times = []
            for _ in range(RESTARTS):
                if place == "the disk":
                    drop_from_memory(folder)
                seconds, again = first_token(arguments.model, settings, prompt)
                assert again == answer
                times.append(seconds)
            read = statistics.median(times)
            print(
                f"From {place}: {read:.2f} s against {computed:.2f} s, {computed / read:.1f} times sooner", flush=True
            )
        measure_writing(arguments, folder)


if __name__ == "__main__":
    main()
