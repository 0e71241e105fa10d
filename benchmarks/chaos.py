"""Kill and freeze workers under mixed traffic, and compare every answer with that of an undisturbed run.

    .venv/bin/python -m benchmarks.chaos [--requests 1000] [--faults 24] [--workers 2] [--seed 0]

The seed fixes the requests, their clients' habits and the faults. Where a fault lands in a step is up to the clock.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import signal
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from tests.support import SMOL, Server, wait_until

CLIENTS = 24
WORDS = ["harbour", "night", "owl", "recipe", "seven", "quietly", "under", "the", "a", "lantern", "river", "é", "🦉"]
HABITS = {"reads": 84, "leaves": 10, "stalls": 2, "stalls for good": 1}


class Request(NamedTuple):
    path: str
    body: dict
    habit: str


def make_request(chance):
    (habit,) = chance.choices(list(HABITS), list(HABITS.values()))
    prompt, tokens = " ".join(chance.choices(WORDS, k=chance.randrange(2, 30))), chance.randrange(1, 50)
    chat = {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
    sampling = {"seed": chance.getrandbits(31), "temperature": chance.choice([0, 0.7, 1])}
    sampling |= chance.choice([{}, {"top_p": 0.9}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.3}])
    if habit.startswith("stalls"):  # a megabyte, which is more than all buffers hold
        wordy = {"max_tokens": 150, "n": 4, "top_logprobs": 20, "ignore_eos": True, "stream": True}
        return Request("/v1/chat/completions", chat | sampling | wordy, habit)
    sampling["stop"] = chance.choice([[], ["e a", " of the"]])
    lmi = sampling | {"max_new_tokens": tokens, "details": True, "decoder_input_details": chance.random() < 0.2}
    openai = sampling | {"max_tokens": tokens, "n": chance.choice([1, 1, 2])}
    path, body = chance.choice(
        [
            ("/invocations", {"inputs": prompt, "parameters": lmi}),
            ("/v1/completions", openai | {"prompt": prompt, "logprobs": 1}),
            ("/v1/chat/completions", openai | chat),
        ]
    )
    return Request(path, body | {"stream": habit == "leaves" or chance.random() < 0.6}, habit)


def read_answer(raw):
    """For each choice, all that it said, as text that a longer read would only extend."""
    said = defaultdict(lambda: defaultdict(str))
    for line in raw.split(b"\n"):
        if line.endswith(b"}"):
            record = json.loads(line.removeprefix(b"data: "))
            (record.get("usage") or {}).pop("prompt_tokens_details", None)  # what the cache had
            said["usage"]["usage"] += str(record.get("usage", ""))
            for choice in record.get("choices", [{"index": "record", "record": [record]}]):
                fields = choice | (choice.pop("delta", None) or {})
                for key, value in [*(fields.pop("logprobs", None) or {}).items(), *fields.items()]:
                    if key not in ("index", "delta") and value is not None:
                        parts = value if isinstance(value, list) else [value]
                        said[choice["index"]][key] += "".join(p if isinstance(p, str) else f"{p};" for p in parts)
    return {(index, key): text for index, fields in said.items() for key, text in fields.items()}


def send(server, request, habit, client_timeout):
    """What the client got, and whether that was the whole reply."""
    with server.open_stream(request.path, request.body) as reply:
        if habit == "leaves":
            return read_answer(reply.readline()), False
        raw = b""
        if habit.startswith("stalls"):
            time.sleep(client_timeout * (4 if habit == "stalls for good" else 0.75))
        with contextlib.suppress(http.client.IncompleteRead, ConnectionResetError):
            while chunk := reply.read1():
                raw += chunk
            return read_answer(raw), True
        return read_answer(raw.rpartition(b"\n")[0]), False


def judge(request, expected, answer, is_whole):
    if is_whole:
        return "equal" if answer == expected else "DIFFERENT"
    if not all(expected.get(key, "").startswith(text) for key, text in answer.items()):
        return "DIFFERENT"
    return {"stalls for good": "dropped", "leaves": "left"}.get(request.habit, "LOST")


def strike(server, how, struck, chance):
    """Signal a worker that serves."""

    def targets():
        serving = set(map(int, re.findall(r"Worker (\d+) serves", server.log))) - struck
        return [worker for worker in server.workers if worker.pid in serving]

    victim = chance.choice(wait_until(targets, 120))
    victim.send_signal(how)
    struck.add(victim.pid)


def run(model=SMOL, requests=1000, faults=24, workers=2, seed=0, client_timeout=20):
    chance, struck = random.Random(seed), set()
    traffic = [make_request(chance) for _ in range(requests)]
    moments = set(chance.sample(range(0, requests - CLIENTS, CLIENTS), faults))  # in requests answered
    signals = chance.choices([signal.SIGKILL, signal.SIGSTOP], [2, 1], k=faults)
    settings = {"minWorkers": workers, "option.hang_timeout": 2, "client_timeout": client_timeout}
    with Server(model, settings=settings) as server, ThreadPoolExecutor(CLIENTS) as clients:
        expected = list(clients.map(lambda request: send(server, request, "reads", 0)[0], traffic))
        assert not any(
            index == "record" and "'error':" in text for each in expected for (index, _), text in each.items()
        )
        replies = [clients.submit(send, server, request, request.habit, client_timeout) for request in traffic]
        for answered, _ in enumerate(as_completed(replies)):
            if answered in moments:
                strike(server, signals.pop(), struck, chance)
        verdicts = Counter(
            judge(*pair, *reply.result()) for *pair, reply in zip(traffic, expected, replies, strict=True)
        )
        wait_until(server.is_at_rest)
        counted = ("WorkerRestarts", "ResumedRequests", "BlamedRequests", "StalledClients")
        return verdicts, {name: int(server.metric(f"{name}_total")) for name in counted}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("requests", "faults", "workers", "seed"):
        parser.add_argument(f"--{name}", type=int, default=argparse.SUPPRESS)
    verdicts, counters = run(**vars(parser.parse_args()))
    print(f"Requests: {dict(verdicts)}\nServer: {counters}\nQueue, slots and KV pool are back at zero")
    sys.exit(any(verdict.isupper() for verdict in verdicts))


if __name__ == "__main__":
    main()
