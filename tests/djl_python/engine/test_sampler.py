"""The sampling kernel and its twin for GPUs against transformers' logits processors, which sort."""

import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runners.device.plan import sampling_inputs
from djl_python.engine.runners.device.runner import read_samples
from djl_python.engine.runners.device.sampling import sample
from djl_python.engine.runners.device.transfers import Download
from djl_python.engine.sampler import Sampler, SampleRow, uniform
from djl_python.engine.sequence import TokenSequence
from protocol.wire.generation import GenerationRequest, Sampling

VOCABULARY = 5003
PROMPT, OUTPUT = [3, 4, 4], [5, 5, 5, 6]
SAMPLER = Sampler(VOCABULARY, ThreadPool(2))


def pick_with(place, rows, eos_ids=frozenset(), **fields):
    """Sample from (logits, settings) pairs."""
    buffer, targets = SAMPLER.logits_buffer(len(rows)), []
    for index, (logits, sampling) in enumerate(rows):
        buffer[index, :VOCABULARY] = logits
        sequence = TokenSequence(
            GenerationRequest(prompt_ids=PROMPT, max_new_tokens=9, sampling=sampling, **fields), 0, eos_ids
        )
        sequence.tokens += OUTPUT
        targets.append(SampleRow(sequence, len(sequence.tokens), index))
    if place == "host":
        return SAMPLER.sample(targets)
    return read_samples(Download(*sample(torch.tensor(buffer[:, :VOCABULARY]), sampling_inputs(targets))), targets)


@pytest.fixture(scope="module", params=["host", "device"])
def pick(request):
    return functools.partial(pick_with, request.param)


def random_logits(seed, spread=3.0):
    logits = np.random.default_rng(seed).normal(0, spread, VOCABULARY).astype(np.float32)
    logits[3:7] = logits.max() - np.float32([0.1, 0.2, 0.3, 0.4])  # so that penalties matter
    return logits


def reference_probabilities(logits, sampling):
    scores = torch.tensor(logits)[None].double()
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(
        torch.tensor([PROMPT + OUTPUT]), scores
    )
    for token in set(OUTPUT):
        scores[0, token] -= OUTPUT.count(token) * sampling.frequency_penalty + sampling.presence_penalty
    if sampling.temperature == 0:
        return np.arange(VOCABULARY) == scores.argmax().item()
    scores = transformers.MinPLogitsWarper(sampling.min_p)(None, scores / sampling.temperature)
    scores = transformers.TopKLogitsWarper(sampling.top_k or VOCABULARY)(None, scores)
    scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
    if sampling.typical_p < 1:
        scores = transformers.TypicalLogitsWarper(sampling.typical_p)(None, scores)
    return scores.softmax(-1)[0].numpy()


@given(
    st.integers(0, 1000),
    st.sampled_from([0.5, 3.0, 8.0]),
    st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.3, 1.0, 1.7]),
        top_k=st.sampled_from([0, 1, 2, 40, 79, 80, 1000, 9999]),
        top_p=st.sampled_from([1.0, 0.01, 0.5, 0.9]),
        min_p=st.sampled_from([0, 0.05, 0.5]),
        typical_p=st.sampled_from([1.0, 0.2, 0.9]),
        repetition_penalty=st.sampled_from([1.0, 0.8, 1.5]),
        presence_penalty=st.sampled_from([0, -1, 1]),
        frequency_penalty=st.sampled_from([0, -0.5, 2]),
        logit_bias=st.sampled_from([{}, {9: 12.0, 3: -100.0}]),
    ),
)
def test_picks_follow_the_reference_distribution(pick, seed, spread, sampling):
    logits = random_logits(seed, spread)
    probabilities = reference_probabilities(logits, sampling)
    cumulative, logprobs = np.cumsum(probabilities), torch.tensor(logits).double().log_softmax(-1)
    picks = pick([(logits, sampling.model_copy(update={"seed": draw})) for draw in range(20)], top_logprobs=5)
    for draw, (token, logprob, top, _) in enumerate(picks):
        point = uniform(draw, 0, len(PROMPT + OUTPUT))
        assert probabilities[token] > 0
        assert cumulative[token] - probabilities[token] - 1e-4 <= point <= cumulative[token] + 1e-4
        assert logprob == pytest.approx(logprobs[token].item(), abs=1e-5)
        assert [other for other, _ in top] == logprobs.topk(5).indices.tolist()


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-40}, {"top_p": 1e-300}, {"min_p": 1.0}, {"top_k": 1, "temperature": 1e6}]
)
def test_extreme_settings_leave_the_best_token(pick, extreme):
    logits = random_logits(0)
    assert pick([(logits, Sampling(**{"temperature": 1} | extreme))])[0].token == logits.argmax()


def test_draws_are_uniform_over_seeds_positions_and_sequences():
    for draws in zip(*((uniform(n, 0, 0), uniform(0, n, 0), uniform(0, 0, n)) for n in range(10_000)), strict=True):
        counts, _ = np.histogram(draws, bins=10, range=(0, 1))
        assert counts.sum() == 10_000
        assert counts.min() > 880


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_row_fails_alone(pick, poison):
    good, broken = random_logits(0), random_logits(1)
    broken[1234] = poison
    first, second = pick([(broken, Sampling(temperature=1)), (good, Sampling())])
    assert first is None
    assert second.token == good.argmax()


def test_logprobs_stay_finite(pick):
    logits = np.full(VOCABULARY, -np.inf, np.float32)
    logits[8] = 1
    token, logprob, top, _ = pick([(logits, Sampling(temperature=1))], top_logprobs=2)[0]
    assert (token, logprob, top[1][1]) == (8, 0, -9999)


def test_min_new_tokens_masks_eos_and_stop_ids(pick):
    logits = random_logits(0)
    third, second, best = logits.argsort()[-3:].tolist()
    ending = {"eos_ids": frozenset([best]), "stop_ids": [second]}
    assert pick([(logits, Sampling())], min_new_tokens=len(OUTPUT) + 1, **ending)[0].token == third
    assert pick([(logits, Sampling())], min_new_tokens=len(OUTPUT), **ending)[0].token == best


def test_filtered_logprobs_are_the_same_on_a_device():
    logits = random_logits(0)
    logits[10:14] = logits.max() - 0.15  # a tie at the end of the list
    rows = [(logits, Sampling(temperature=heat, top_k=k, share_penalty=1)) for heat in (0, 0.7) for k in (0, 2, 50)]
    for ours, host in zip(
        *(pick_with(each, rows, filtered_logprobs=True, top_logprobs=3) for each in ("device", "host")), strict=True
    ):
        assert (ours.token, ours.logprob) == (host.token, pytest.approx(host.logprob, abs=1e-5))
        assert dict(ours.top) == pytest.approx(dict(host.top), abs=1e-5)
