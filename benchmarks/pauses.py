"""How long a stream of SmolLM2-135M pauses when its worker is killed, and when other requests are huge.

    .venv/bin/python -m benchmarks.pauses

Run it on an idle machine.
"""

import itertools
import json
import re
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.support import SMOL, Server, in_parallel, model_folder, wait_until

ROUNDS = 5
STREAM = {"prompt": "Describe a harbour at night.", "max_tokens": 4000, "ignore_eos": True, "stream": True}
NEAR_THE_LIMIT = 64 * 2**20 - 1000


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


def pace_beside(server, disturb):
    """A stream's rate, the longest gap between its tokens and the slowest ping, while `disturb` runs."""
    tokens, pings = arrivals(server), []
    times = [next(tokens)]
    with ThreadPoolExecutor(2) as pool:
        disturbing = pool.submit(disturb)

        def ping():
            while not disturbing.done():
                start = time.perf_counter()
                server.http.get("/ping").raise_for_status()
                pings.append(time.perf_counter() - start)
                time.sleep(0.05)

        pinging = pool.submit(ping)
        while not disturbing.done():
            times.append(next(tokens))
        pinging.result()
    pace = f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens/s for {times[-1] - times[0]:.1f} s"
    return f"{disturbing.result()}; {pace}, longest gap {longest_gap(times):.2f} s, slowest ping {max(pings):.2f} s"


def post(server, path, body):
    """On a bare socket, since a client library would copy the body and hold up this process's own clock."""
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST %s HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n" % (path, len(body)))
        connection.sendall(body)
        return int(re.search(rb" (\d+) ", connection.recv(100))[1])


def with_long_context(folder):
    """Otherwise a prompt of 2 MB would be refused for its length, without being tokenised."""
    for file in model_folder(SMOL).glob("*.*"):
        (folder / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 2**16}
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tokenise_beside_a_stream(folder, kind):
    text = (Path(__file__).with_name("paragraphs.txt").read_text() * 1000)[:2_000_000]
    bodies = [
        (b"/v1/completions", {"prompt": text}),
        (b"/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
        (b"/generate", {"inputs": text}),
        (b"/invocations", {"inputs": text}),
        (b"/tokenize", {"inputs": text}),
        (b"/tokenize", {"prompt": text, "return_token_strs": True}),
    ]
    with Server(folder, settings={"option.tokenizer_pool_type": kind, "option.max_speculative_tokens": 0}) as server:
        print(f"A pool of type {kind}, and nothing else:", pace_beside(server, lambda: time.sleep(2)))
        for path, body in bodies:
            pace = pace_beside(server, partial(post, server, path, json.dumps(body).encode()))
            print(f"2 MB in {next(iter(body))} on {path.decode()}: status {pace}")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = with_long_context(Path(scratch))
        for kind in ("thread", "process"):
            tokenise_beside_a_stream(folder, kind)

    for workers in (1, 2):
        with Server(SMOL, settings={"minWorkers": workers}) as server:
            pauses = [pause_after_kill(server, workers) for _ in range(ROUNDS)]
        print(f"SIGKILL, {workers} workers: median {statistics.median(pauses):.2f} s, worst {max(pauses):.2f} s")

    chat = json.dumps({"messages": [{"role": "user", "content": "cat " * (NEAR_THE_LIMIT // 4)}]}).encode()
    crowded = b'{"prompt": [' + b"[]," * (NEAR_THE_LIMIT // 3) + b"[]]}"
    with Server(SMOL, settings={"option.hang_timeout": 2}) as server:
        print("Nothing else:", pace_beside(server, lambda: time.sleep(2)))
        for name, body in (("chat", chat), ("list of lists", crowded)):
            for path in (b"/v1/chat/completions", b"/invocations"):
                pace = pace_beside(server, lambda path=path, body=body: post(server, path, body))
                print(f"A {name} of 64 MiB on {path.decode()}: status {pace}")

        def read_long_prompts(length, *words):
            bodies = [{"prompt": word * length, "max_tokens": 1} for word in words]
            return in_parallel(lambda body: post(server, b"/v1/completions", json.dumps(body).encode()), bodies)

        print("A prompt of 4000 tokens: status", pace_beside(server, lambda: read_long_prompts(4000, " fox")))
        three = pace_beside(server, lambda: read_long_prompts(7000, " cat", " dog", " owl"))
        print("Three prompts of 7000 tokens: status", three)
        print(f"Workers taken for hung, at a timeout of 2 s: {server.metric('WorkerRestarts_total'):.0f}")


if __name__ == "__main__":
    main()
