"""Same request, same answer: on the kernel runner, to the last bit of every logprob."""

import json
import random
import shutil
from functools import partial

import pytest

from djl_python.engine.kernels.pages import STRETCH
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine import models
from tests.djl_python.engine.models import generate

SEEDED = Sampling(temperature=0.9, top_k=50, top_p=0.95, frequency_penalty=0.3, repetition_penalty=1.1, seed=7)


def request(seed, length, sampling=SEEDED, new_tokens=24, **fields):
    ids = random.Random(seed).choices(range(20, 300), k=length)
    fields |= {"max_new_tokens": new_tokens, "ignore_eos": True, "top_logprobs": 3}
    return GenerationRequest(prompt_ids=ids, sampling=sampling, **fields)


# Their answers cross a block's end and an attention stretch's end.
PROBES = [request(1, STRETCH - 10, Sampling()), request(2, STRETCH - 8)]


@pytest.fixture(scope="module", params=["smollm2", "sliding-window", "int8", "int8 keys and values"])
def open_engine(request, smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    if request.param == "smollm2":
        return partial(models.open_engine, first_layers(smol_folder, folder, 4))
    models.save_tiny_model(folder, "mistral", sliding_window=45, intermediate_size=300)
    options = {"int8": {"quantize": "int8"}, "int8 keys and values": {"kv_cache_dtype": "int8"}}
    return partial(models.open_engine, folder, **options.get(request.param, {}))


def first_layers(model, folder, count):
    """All layers run the same code, and these take a fraction of the time."""
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(model / "model.safetensors", folder)
    return folder


@pytest.fixture(scope="module")
def alone(open_engine):
    with open_engine(enable_prefix_caching=False) as engine:
        return [generate(engine, [probe])[0] for probe in PROBES]


def test_among_31_others(open_engine, alone):
    others = [request(100 + index, 1 + 2 * index, new_tokens=10 + index) for index in range(30)]
    with open_engine() as engine:
        answers = generate(engine, [*others[:11], PROBES[0], *others[11:], PROBES[1]])
    assert [answers[11], answers[-1]] == alone


def test_with_a_warm_prefix_cache(open_engine, alone):
    with open_engine() as engine:
        generate(engine, PROBES)
        sequence = engine.add(PROBES[0])[0]
        start = STRETCH - 32 if engine.scheduler.layer_caches else STRETCH - 11
        assert [(chunk.start, chunk.end) for chunk in engine.scheduler.schedule()] == [(start, STRETCH - 10)]
        engine.remove(sequence)
        assert generate(engine, PROBES) == alone


def test_when_the_cached_prefix_was_decoded_and_not_prefilled(open_engine, alone):
    first = [pick.token for pick in alone[0]]
    follow_up = PROBES[0].model_copy(update={"prompt_ids": PROBES[0].prompt_ids + first[:15], "max_new_tokens": 9})
    with open_engine() as engine:
        generate(engine, PROBES[:1])
        assert generate(engine, [follow_up]) == [alone[0][15:]]


@pytest.mark.parametrize("length", [5, 40, STRETCH - 11])
def test_when_a_cached_prefix_ends_inside_a_block(open_engine, alone, length):
    def before(tenant):
        changes = {"prompt_ids": [*PROBES[0].prompt_ids[:length], 7], "max_new_tokens": 1, "tenant": tenant}
        return PROBES[0].model_copy(update=changes)

    for tenant, reused in (("another key", 0), ("", length)):
        with open_engine(max_model_len=300) as engine:  # too short for windows to have their own pool
            models.fill_caches_with_nan(engine)
            generate(engine, [before(tenant)])
            assert (generate(engine, PROBES[:1]), engine.scheduler.tokens_reused) == (alone[:1], reused)


def test_the_prefix_cache_grows_to_hold_a_long_history_unless_it_has_a_size(tiny_folder, monkeypatch):
    monkeypatch.setattr(models.Options, "parse", lambda given: small.model_copy(update=given))
    small = models.Options.model_construct(set(), prefix_cache_tokens=64)
    for options, reused in (({}, 499), ({"prefix_cache_tokens": 64}, 64)):
        with models.open_engine(tiny_folder, **options) as engine:
            for _ in range(2):
                generate(engine, [request(1, 500, new_tokens=1)])
            assert engine.scheduler.tokens_reused == reused


@pytest.mark.parametrize("chunk", [1, 7, 33, 100])
def test_under_any_prefill_chunk_size(open_engine, alone, chunk):
    with open_engine(max_rolling_batch_prefill_tokens=chunk) as engine:
        assert generate(engine, PROBES) == alone


@pytest.mark.parametrize("threads", [1, 5])
def test_with_any_thread_count(open_engine, alone, threads):
    with open_engine(threads=threads) as engine:
        assert generate(engine, PROBES) == alone


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("caches", [True, False])
def test_after_preemption(open_engine, alone, order, caches):
    with open_engine(kv_cache_tokens=2 * STRETCH, enable_prefix_caching=caches) as engine:
        assert generate(engine, PROBES[::order]) == alone[::order]
        assert engine.scheduler.preemptions > 0
        assert engine.scheduler.pool.in_use == 0


def test_over_blocks_that_hold_another_requests_nan(open_engine, alone):
    with open_engine(kv_cache_tokens=4 * STRETCH) as engine:
        models.fill_caches_with_nan(engine)
        assert generate(engine, PROBES) == alone


def test_prompt_scores_equal_the_logprobs_of_generation(open_engine, alone):
    whole = PROBES[0].prompt_ids + [pick.token for pick in alone[0]]
    scored = PROBES[0].model_copy(update={"prompt_ids": whole, "max_new_tokens": 1, "score_prompt": True})
    with open_engine(max_rolling_batch_prefill_tokens=50) as engine:
        generate(engine, PROBES[:1])  # a cached prefix must not cost any score
        (picks,) = generate(engine, [scored])
    assert len(picks) == len(whole)
    assert picks[STRETCH - 11 : -1] == alone[0]


@pytest.mark.parametrize(("length", "pool"), [(64, 4096), (45, 4096), (45, 96)])
def test_samples_that_share_a_prefill_equal_those_that_do_not(open_engine, length, pool):
    def sample(engine, shares_prefill):
        picks = {
            sequence: [] for sequence in engine.add(request(3, length, new_tokens=6, sequences=4), None, shares_prefill)
        }
        most_blocks = 0
        while not engine.is_idle:
            for result in engine.step():
                picks[result.sequence].append(result.sampled)
            most_blocks = max(most_blocks, engine.scheduler.pool.in_use)
        return list(picks.values()), most_blocks

    with open_engine(enable_prefix_caching=False, kv_cache_tokens=pool) as engine:
        admitted = engine.scheduler.tokens_admitted
        shared, blocks = sample(engine, True)
        if pool == 4096:
            assert (engine.scheduler.tokens_admitted - admitted, blocks) == (length, length // 32 + 4)
        assert (shared, engine.scheduler.pool.in_use) == (sample(engine, False)[0], 0)
