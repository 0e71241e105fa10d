"""Guesses change the number of steps, and nothing else."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_python.engine.speculation import NgramProposer
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.models import generate, open_engine, save_tiny_model

# With so few likely tokens the text repeats itself, but not always.
FAVOURED = {5: 12, 6: 12, 7: 11}
SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.4, 1]),
    top_k=st.sampled_from([0, 2]),
    repetition_penalty=st.sampled_from([1, 1.1]),
    frequency_penalty=st.sampled_from([0, 0.1]),
    logit_bias=st.just(FAVOURED),
    seed=st.integers(0, 99),
)
REQUESTS = st.builds(
    GenerationRequest,
    prompt_ids=st.lists(st.sampled_from(list(FAVOURED)), min_size=1, max_size=40),
    max_new_tokens=st.integers(1, 50),
    min_new_tokens=st.just(1),
    stop_ids=st.sampled_from([[], [7]]),
    sequences=st.integers(1, 2),
    top_logprobs=st.just(2),
    sampling=SAMPLINGS,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 96, "max_rolling_batch_prefill_tokens": 6}])
def test_every_pick_has_the_bits_of_plain_decoding(folder, options):
    with (
        open_engine(folder, threads=1, **options) as guessing,
        open_engine(folder, threads=1, max_speculative_tokens=0, enable_prefix_caching=False) as plain,
    ):

        @settings(max_examples=40)
        @given(st.lists(REQUESTS, min_size=1, max_size=3))
        def check(requests):
            answers = generate(guessing, requests)
            assert answers == generate(plain, requests)
            # These reuse blocks that steps with guesses have filled.
            longer = [
                GenerationRequest(prompt_ids=request.prompt_ids + [pick.token for pick in picks], max_new_tokens=1)
                for request, picks in zip(requests, answers, strict=True)
            ]
            assert generate(guessing, longer) == generate(plain, longer)
            assert guessing.scheduler.pool.in_use == 0

        check()
    assert guessing.speculator.drafted > guessing.speculator.accepted > 100
    assert plain.speculator.drafted == 0


@pytest.mark.parametrize(("streams", "draft_tokens"), [(4, True), (5, False)])
def test_only_a_small_batch_guesses(folder, streams, draft_tokens):
    looping = GenerationRequest(prompt_ids=[5] * 9, max_new_tokens=30, sampling=Sampling(logit_bias={5: 100}))
    with open_engine(folder) as engine:
        generate(engine, [looping] * streams)
    assert bool(engine.speculator.drafted) == draft_tokens


def follow(prompt, answer):
    """The steps that the answer takes, and the guesses that they waste."""
    lookup, known, steps, wasted = NgramProposer(), 1, 0, 0
    while known < len(answer):
        draft_tokens = lookup.propose(prompt + answer[:known], 7, 0.25)
        while draft_tokens and known < len(answer) and draft_tokens[0] == answer[known]:
            draft_tokens, known = draft_tokens[1:], known + 1
        known, steps, wasted = known + 1, steps + 1, wasted + len(draft_tokens)
    return steps, wasted


def test_a_copy_is_found_again_after_each_change():
    original = list(range(1000, 1200))
    steps, _ = follow(original, [token if token % 25 else 1 for token in original])
    assert steps < 60


def test_lookup_falls_silent_where_its_guesses_fail():
    # Each token and each pair comes again and again, but never with the same successor.
    _, wasted = follow([], [token for fresh in range(100, 200) for token in (1, 2, fresh)])
    assert wasted < 20
