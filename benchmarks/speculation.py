"""What prompt lookup gains where an answer copies its prompt, and what it costs where nothing can be guessed.

    .venv/bin/python -m benchmarks.speculation

Two servers take turns. The paragraphs are model-written. Run it on an idle machine.
"""

import random
import re
import statistics
import time
from pathlib import Path

from benchmarks.comparison.client import SAMPLED, STREAMED
from benchmarks.comparison.workloads import WORKLOADS
from tests.support import SMOL, Server

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PARAGRAPHS = Path(__file__).with_name("paragraphs.txt").read_text().strip().split("\n\n")
MISTAKES, SOLO_PAIRS = 8, 30


def misspell(paragraph, chance):
    """Swap two letters inside some of the long words."""
    letters = list(paragraph)
    for word in chance.sample(list(re.finditer(r"[a-z]{6,}", paragraph)), MISTAKES):
        at = chance.randrange(word.start() + 1, word.end() - 2)
        letters[at], letters[at + 1] = letters[at + 1], letters[at]
    return "".join(letters)


def time_in_pairs(model, path, bodies):
    """Each body's seconds and reply with lookup and without. Which of the two goes first alternates."""
    with Server(model) as drafting, Server(model, settings={"option.max_speculative_tokens": 0}) as plain:
        runs = {drafting: [], plain: []}
        for index, body in enumerate(bodies):
            for server in (drafting, plain) if index % 2 else (plain, drafting):
                start = time.perf_counter()
                reply = server.http.post(path, json=body).raise_for_status()
                runs[server].append((time.perf_counter() - start, reply))
        drafted, right = (drafting.metric(f"{name}SpeculatedTokens_total") for name in ("", "Accepted"))
    print(f"{model}: {right:.0f} of {drafted:.0f} draft tokens were accepted")
    return [list(zip(*each, strict=True)) for each in runs.values()]


def correct_spelling():
    chance, task = random.Random(0), "Repeat this paragraph with its spelling corrected. Change nothing else.\n\n"
    chats = [[{"role": "user", "content": task + misspell(paragraph, chance)}] for paragraph in PARAGRAPHS]
    bodies = [{"messages": chat, "temperature": 0, "max_tokens": 300, "logprobs": True} for chat in chats]
    (fast, drafted), (slow, plain) = time_in_pairs(LARGER, "/v1/chat/completions", bodies)
    assert [reply.json()["choices"] for reply in drafted] == [reply.json()["choices"] for reply in plain]
    tokens = sum(reply.json()["usage"]["completion_tokens"] for reply in plain)
    each = sorted(before / after for before, after in zip(slow, fast, strict=True))
    print(
        f"Spelling, {tokens} equal tokens: {sum(slow) / sum(fast):.2f} times as fast ({each[0]:.2f} to {each[-1]:.2f})"
    )


def run_solo(name, **more):
    solo = WORKLOADS["solo"]._replace(requests=SOLO_PAIRS)
    bodies = [
        {"prompt": prompt, "max_tokens": solo.new_tokens, "seed": seed} | SAMPLED | STREAMED | more
        for seed, prompt in enumerate(solo.prompts())
    ]
    (with_lookup, _), (without, _) = time_in_pairs(SMOL, "/v1/completions", bodies)
    ratios = [after / before for before, after in zip(without, with_lookup, strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    total = sum(with_lookup) / sum(without)
    print(f"{name}: {total:.3f} times as long in all; by pair, median {middle:.3f}, quartiles {low:.3f} and {high:.3f}")


if __name__ == "__main__":
    correct_spelling()
    run_solo("solo")
    run_solo("solo, kept from looping", repetition_penalty=1.3)
