"""What a grammar and extra samples cost on SmolLM2-135M, in interleaved pairs of runs.

    .venv/bin/python -m benchmarks.generation_features

Run it on an idle machine.
"""

import random
import statistics
import time
from functools import partial

from tests.schemas import AGE, FLAG, array, record
from tests.support import SMOL, Server, in_parallel

PAIRS = 9
SAMPLING = {"temperature": 1, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
# No answer gets to its end, so both sides generate the same number of tokens.
PEOPLE = array(record(name={"type": "string"}, age=AGE, bio={"type": "string"}, active=FLAG), 99, 50)


def seconds(server, clients, prompt_tokens, **fields):
    """Prompts are random, so that no cache helps."""
    bodies = [
        {"prompt": random.choices(range(1000, 9000), k=prompt_tokens)} | SAMPLING | fields for _ in range(clients)
    ]
    start = time.perf_counter()
    replies = in_parallel(lambda body: server.http.post("/v1/completions", json=body).json(), bodies)
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {fields["max_tokens"] * fields.get("n", 1)}
    return time.perf_counter() - start


def compare(name, run, change):
    run(**change)
    ratios = []
    for pair in range(PAIRS):
        times = {
            is_changed: run(**change if is_changed else {})
            for is_changed in ((True, False) if pair % 2 else (False, True))
        }
        ratios.append(times[True] / times[False])
    print(f"{name}: {statistics.median(ratios):.2f} times as long ({min(ratios):.2f} to {max(ratios):.2f})")


def main():
    with Server(SMOL) as server:
        for clients, tokens in ((1, 128), (8, 64), (32, 64)):
            run = partial(seconds, server, clients, 8, max_tokens=tokens)
            compare(f"A JSON schema, {clients} clients", run, {"structured_outputs": {"json": PEOPLE}})
        compare("n=4, after 512 tokens", partial(seconds, server, 1, 512, max_tokens=20), {"n": 4})


if __name__ == "__main__":
    main()
