"""What a draft model gains for one stream, and what it costs a full batch.

    .venv/bin/python -m benchmarks.drafts MODEL [OPTION=VALUE ...] [--draft MODEL]

Two servers take turns, and must give the same tokens and log probabilities. Both have prompt lookup, which is the
default. The questions are model-written. Run it on an idle machine.
"""

import contextlib
import statistics
import time

from benchmarks.comparison.workloads import Workload
from benchmarks.paired import compare_in_pairs
from benchmarks.settings import for_engine, for_server, model_parser
from djl_python.engine.loading import load_engine
from djl_python.engine.speculation import Speculator
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import DeviceOptions, Options
from tests.support import SMOL_135M, Server, model_folder

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Give me some advice for my first job interview.",
    "How do I count the lines of all text files in a folder, in Bash?",
    "What should I see on a three-day trip to Rome?",
    "Write a JavaScript class for a queue with a size limit.",
    "Explain the difference between a virus and a bacterium.",
    "Write an SQL query that finds each customer's latest order, and explain it.",
)
FULL_BATCH = Workload(clients=32, requests=32, own_words=8, new_tokens=12)


def ask(server, seed):
    messages = [{"role": "user", "content": QUESTIONS[seed % len(QUESTIONS)]}]
    body = {"messages": messages, "temperature": 0.7, "seed": seed, "max_tokens": 128, "logprobs": True}
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]


def compare(*servers):
    times = {server: [] for server in servers}
    for pair in range(len(QUESTIONS)):
        answers = []
        for server in servers[:: -1 if pair % 2 else 1]:
            start = time.perf_counter()
            answers.append(ask(server, pair))
            times[server].append(time.perf_counter() - start)
        assert answers[0] == answers[1]
    drafted, plain = times.values()
    each = sorted(before / after for before, after in zip(plain, drafted, strict=True))
    spread = f"median {statistics.median(each):.2f}, {each[0]:.2f} to {each[-1]:.2f}"
    print(
        f"One stream: {sum(plain) / sum(drafted):.2f} times as fast ({spread}); {sum(plain):.0f} s without", flush=True
    )


def measure_full_batch(arguments):
    draft = Checkpoint(model_folder(arguments.draft))
    with contextlib.closing(load_engine(*for_engine(arguments), DeviceOptions(), draft=draft)) as engine:
        drafting, plain = engine.speculator, Speculator(engine.scheduler, Options().max_speculative_tokens)

        def switch(is_on):
            engine.speculator = drafting if is_on else plain

        compare_in_pairs("A full batch", engine, switch, FULL_BATCH, arguments.pairs)


def main():
    parser = model_parser("benchmarks.drafts", __doc__)
    parser.add_argument("--draft", default=SMOL_135M)
    parser.add_argument("--pairs", type=int, default=20, help="of runs of a full batch")
    arguments = parser.parse_args()
    with (
        Server(arguments.model, settings=for_server(arguments, speculative_draft_model=arguments.draft)) as drafting,
        Server(arguments.model, settings=for_server(arguments)) as plain,
    ):
        compare(drafting, plain)
        drafted, accepted = (drafting.metric(f"{name}SpeculatedTokens_total") for name in ("", "Accepted"))
        print(f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted")
    if arguments.pairs:
        measure_full_batch(arguments)


if __name__ == "__main__":
    main()
