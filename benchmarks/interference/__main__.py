"""Look for a request that holds up a stream of SmolLM2-135M for 0.5 s, or `/ping` for 0.25 s.

    .venv/bin/python -m benchmarks.interference [--seed 0] [--trials 150] [--skip-known]

First come the known hard cases. Then half of the trials draw fields at random, and half change one field of a request
that is among the most harmful so far. Run it on an idle machine. It exits with 1 if it finds one.
"""

import argparse
import gc
import random
import sys

from benchmarks.interference.requests import KNOWN, draw
from benchmarks.interference.trial import run_trial
from tests.support import SMOL, Server

SECONDS_FOR_A_TRIAL = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=150)
    parser.add_argument("--skip-known", action="store_true")
    arguments, results = parser.parse_args(), []
    chance = random.Random(arguments.seed)
    gc.freeze()

    def attempt(request, seconds):
        results.append((run_trial(server, request.route, request.body(), seconds), request))
        print(*results[-1], sep="  ", flush=True)

    with Server(SMOL) as server:
        for request, seconds in [] if arguments.skip_known else KNOWN:
            attempt(request, seconds)
        known = len(results)
        for trial in range(arguments.trials):
            worst = sorted(results[known:], key=lambda result: -result[0].harm)[:8]
            is_drawn = trial <= arguments.trials // 2
            attempt(draw(chance) if is_drawn else chance.choice(worst)[1].changed(chance), SECONDS_FOR_A_TRIAL)
        restarts = server.metric("WorkerRestarts_total")

    refused = sum(outcome.status.startswith("4") for outcome, _ in results)
    print(f"\n{len(results)} requests, {refused} of them refused; {restarts:.0f} workers lost")
    for figure in ("gap", "ping", "newcomer", "megabytes"):
        print(f"Worst {figure}:", *max(results, key=lambda result: getattr(result[0], figure)), sep="  ")
    sys.exit(bool(restarts) or any(outcome.harm > 1 for outcome, _ in results))


if __name__ == "__main__":
    main()
