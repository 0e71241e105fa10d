"""What a draft model gains for one stream, and what it costs a full batch.

    .venv/bin/python -m benchmarks.drafts MODEL [OPTION=VALUE ...] [--draft MODEL]

Two servers take turns, and must give the same tokens and log probabilities. Both have prompt lookup, which is the
default. The questions are model-written. Run it on an idle machine.
"""

import statistics
import time

from benchmarks.settings import for_server, model_parser
from tests.support import SMOL_135M, Server, in_parallel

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
BATCH, BATCH_PAIRS = 32, 4


def ask(server, seed, **more):
    messages = [{"role": "user", "content": QUESTIONS[seed % len(QUESTIONS)]}]
    body = {"messages": messages, "temperature": 0.7, "seed": seed, "max_tokens": 128, "logprobs": True}
    return server.http.post("/v1/chat/completions", json=body | more).raise_for_status().json()["choices"]


def compare(name, servers, pairs, run):
    times = {server: [] for server in servers}
    for pair in range(pairs):
        answers = []
        for server in servers[:: -1 if pair % 2 else 1]:
            start = time.perf_counter()
            answers.append(run(server, pair))
            times[server].append(time.perf_counter() - start)
        assert answers[0] == answers[1]
    drafted, plain = times.values()
    each = sorted(before / after for before, after in zip(plain, drafted, strict=True))
    spread = f"median {statistics.median(each):.2f}, {each[0]:.2f} to {each[-1]:.2f}"
    print(f"{name}: {sum(plain) / sum(drafted):.2f} times as fast ({spread}); {sum(plain):.0f} s without", flush=True)


def main():
    parser = model_parser("benchmarks.drafts", __doc__)
    parser.add_argument("--draft", default=SMOL_135M)
    parser.add_argument("--without-batch", action="store_true")
    arguments = parser.parse_args()
    with (
        Server(arguments.model, settings=for_server(arguments, speculative_draft_model=arguments.draft)) as drafting,
        Server(arguments.model, settings=for_server(arguments)) as plain,
    ):
        compare("One stream", (drafting, plain), len(QUESTIONS), ask)
        drafted, accepted = (drafting.metric(f"{name}SpeculatedTokens_total") for name in ("", "Accepted"))
        print(f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted")

        def fill_batch(server, pair):
            seeds = range(pair * BATCH, (pair + 1) * BATCH)
            return in_parallel(lambda seed: ask(server, seed, max_tokens=24, ignore_eos=True), seeds)

        if not arguments.without_batch:
            compare(f"{BATCH} streams", (drafting, plain), BATCH_PAIRS, fill_batch)


if __name__ == "__main__":
    main()
