"""Attention that is split over threads, the KV cache's types, and products in bfloat16."""

import random

import numpy as np
import pytest

from djl_python.engine.kernels import thread_pool
from djl_python.engine.kernels.host import HAS_BFLOAT16_DOT
from protocol.errors import LoadError
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine import products
from tests.djl_python.engine.families import family_folder
from tests.djl_python.engine.models import (
    assert_stays_near,
    fill_caches_with_nan,
    generate,
    open_engine,
    save_tiny_model,
)


def request(length):
    ids, sampling = random.Random(length).choices(range(3, 300), k=length), Sampling(temperature=1, seed=length)
    return GenerationRequest(prompt_ids=ids, max_new_tokens=12, ignore_eos=True, top_logprobs=2, sampling=sampling)


@pytest.fixture
def folder(name, tmp_path_factory):
    return family_folder(name, tmp_path_factory.getbasetemp())


def trace_as(engine, threads):
    """From now on one thread does what so many would. Returns a list that gets each call's counts of tasks."""
    calls = []

    def run(function, *arguments, alone=False):
        calls.append([tasks for tasks, _ in thread_pool.trace(threads, function, *arguments)])

    engine.thread_pool.run = run
    return calls


# Between them: sinks, windows, capped scores, ALiBi, one latent head, and keys that layers share.
@pytest.mark.parametrize(
    ("name", "kv_type"),
    [*((name, "auto") for name in ("gpt_oss", "gemma2", "bloom", "deepseek_v3", "gemma4_text")), ("gpt_oss", "int8")],
)
def test_split_attention_has_the_bits_of_one_task_for_each_head(folder, kv_type):
    requests = [request(763), request(520), request(9)]  # the first crosses the end of a stretch
    with open_engine(folder, threads=1, kv_cache_dtype=kv_type) as engine:
        expected = generate(engine, requests)
    with open_engine(folder, threads=7, kv_cache_dtype=kv_type, kv_cache_tokens=2048) as engine:
        fill_caches_with_nan(engine)
        assert generate(engine, requests) == expected
    with open_engine(folder, threads=1, kv_cache_dtype=kv_type, max_rolling_batch_prefill_tokens=21) as engine:
        trace_as(engine, 64)
        assert generate(engine, requests[:1]) == expected[:1]


def test_a_lone_decode_with_two_kv_heads_has_a_task_for_each_stretch(tmp_path):
    save_tiny_model(tmp_path, "llama", max_position_embeddings=8192, num_hidden_layers=1)
    with open_engine(tmp_path, max_speculative_tokens=0) as engine:
        calls = trace_as(engine, 32)
        generate(engine, [request(20 * 256 - 100)])
    assert calls[-2].count(2 * 20) == 2


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3"])
def test_an_int8_kv_cache_stays_near(folder):
    assert_stays_near(folder, folder, kv_cache_dtype="int8")


def test_the_bytes_of_a_token_follow_the_kv_type(tmp_path):
    save_tiny_model(tmp_path, "llama", head_dim=64)
    for kind, entry_bytes in {"auto": 4, "FP16": 2, "int8": 1 + 4 / 64}.items():
        with open_engine(tmp_path, kv_cache_dtype=kind) as engine:
            assert engine.runner.kv_bytes_per_token == 2 * 2 * 2 * 64 * entry_bytes
    with pytest.raises(LoadError, match=r"option\.kv_cache_dtype=int8 needs the CPU kernels"):
        open_engine(tmp_path, kv_cache_dtype="int8", runner="packed")


@pytest.mark.skipif(not HAS_BFLOAT16_DOT, reason="this CPU has no AVX-512 BF16")
@pytest.mark.parametrize("name", ["granitemoe"])
def test_products_in_bfloat16_stay_near_and_have_the_same_bits_in_any_batch(folder):
    weights = np.random.default_rng(1).integers(-127, 128, (45, 75)).astype(np.float32)
    packed = products.pack_rows("BF16 pairs", weights, weights.shape)
    np.testing.assert_array_equal(products.unpack(packed, weights.shape), weights)
    products.assert_multiplies(packed, weights)
    assert_stays_near(folder, folder, bfloat16_products=True)
