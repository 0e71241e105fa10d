"""The pacer, on a clock that only the simulated steps advance."""

import pytest

from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.pacing import Pacer
from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import TokenSequence
from protocol.wire.generation import GenerationRequest


def read_long_prompt(streams, seconds_per_token, positions_per_token):
    """The tokens and seconds of each step that reads it."""
    scheduler, pacer, steps = Scheduler(BlockPool(999, 32, 0), 256, 64), Pacer(0.25), []

    def step():
        chunks = scheduler.schedule(pacer.plan)
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        pacer.record(chunks, seconds := seconds_per_token * (len(positions) + sum(positions) / positions_per_token))
        for chunk in chunks:
            scheduler.complete(chunk)
            if not chunk.sequence.num_uncomputed:
                chunk.sequence.append(0)
        return len(positions) - streams, seconds

    for _ in range(streams):
        scheduler.add(TokenSequence(GenerationRequest(prompt_ids=[0], max_new_tokens=9999)))
    step()
    scheduler.add(prompt := TokenSequence(GenerationRequest(prompt_ids=[0] * 4000, max_new_tokens=1)))
    while not prompt.generated:
        steps.append(step())
    return zip(*steps, strict=True)


@pytest.mark.parametrize("positions_per_token", [700, 2000, 20_000])
def test_steps_stay_near_their_time_at_any_depth(positions_per_token):
    _, seconds = read_long_prompt(4, 0.002, positions_per_token)
    assert max(seconds) < 0.3
    assert sum(seconds) / len(seconds) > 0.2


def test_with_no_stream_waiting_a_step_is_full():
    tokens, _ = read_long_prompt(0, 1, 2000)
    assert set(tokens[:-1]) == {256}


@pytest.mark.parametrize(("streams", "fewest"), [(1, 16), (40, 40)])
def test_a_slow_machine_does_not_starve_the_prompt(streams, fewest):
    tokens, _ = read_long_prompt(streams, 1, 2000)
    assert set(tokens[:-1]) == {fewest}
