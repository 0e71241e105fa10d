"""How far the engine guesses, on a simulated machine."""

import random

import pytest

from djl_python.engine.drafting.payoff import Chances, Costs


def simulate(chance, pass_seconds, row_seconds):
    """Tokens for each second of a plain step. The clock is off by up to a fifth."""
    luck, costs, chances, tokens, total = random.Random(0), Costs(1), Chances(), 0, 0
    kind = chances.kind(True, -1)
    for _ in range(3000):
        passes, rows, standing = 0, 0, 1
        while rows == passes < 7 and costs.is_worth_a_pass(standing * chances.usual.value, 1):
            costs.record_pass(pass_seconds)
            passes, standing = passes + 1, standing * kind.value
            rows += costs.is_worth_a_row(standing)
        accepted = 0
        for index in range(passes):
            chances.record(kind, stood := luck.random() < chance)
            if not stood:
                break
            accepted += index < rows
        seconds = 1 + rows * row_seconds
        costs.record_step(rows, seconds * luck.uniform(0.8, 1.2), passes, accepted)
        tokens, total = tokens + 1 + accepted, total + seconds + passes * pass_seconds
    return tokens / total


@pytest.mark.parametrize("chance", [0.02, 0.4, 0.65, 0.9])
@pytest.mark.parametrize(("pass_seconds", "row_seconds"), [(0.05, 0.01), (0.15, 0.08), (0.1, 0.5), (2, 0.05)])
def test_it_comes_near_the_best_fixed_length(chance, pass_seconds, row_seconds):
    best = max((1 - chance ** (n + 1)) / (1 - chance) / (1 + n * (pass_seconds + row_seconds)) for n in range(8))
    assert simulate(chance, pass_seconds, row_seconds) > 0.95 * best
