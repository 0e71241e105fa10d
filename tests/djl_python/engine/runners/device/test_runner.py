"""The runner for GPUs, with the CPU as its device."""

import logging
import random

import pytest
import torch

from djl_python.engine.errors import Unsupported
from djl_python.engine.runners.device.placement import Placement, choose_dtype
from djl_python.engine.runners.device.plan import sampling_inputs
from djl_python.engine.runners.device.rank import Rank
from djl_python.engine.runners.device.runner import DeviceRunner
from djl_python.engine.runners.device.sampling import sample
from djl_python.engine.sampler import SampleRow
from protocol.errors import LoadError
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.models import (
    assert_agrees_with_transformers,
    assert_equals_generate,
    generate,
    greedy,
    load_reference,
    open_engine,
    random_prompts,
    save_tiny_model,
    stop_pacing,
)
from tests.djl_python.engine.runners.test_architectures import MODELS, OWN_CACHE, PACKED, save, watch_passes
from tests.support import SMOL_VLM, model_folder

SHORT = greedy([list(range(3, 45)), [7], [9, 8, 7]], 4)  # for the interpreter


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


def open_on_device(folder, **options):
    return open_engine(folder, **{"runner": "device", "max_rolling_batch_prefill_tokens": 100} | options)


@pytest.mark.parametrize("name", [name for name, (runner, *_) in MODELS.items() if runner == PACKED])
def test_a_batch_gives_what_generate_gives_each_alone(tmp_path, name):
    requests = random_prompts(4, new_tokens=8)
    with open_on_device(save(tmp_path, name)) as engine:
        assert engine.runner.name.endswith("on the CPU in float32, with plain torch")
        assert_equals_generate(load_reference(tmp_path), requests, generate(engine, requests))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_sixteen_bits(llama, dtype):
    requests, tolerance = random_prompts(4, new_tokens=8), {"bf16": 0.6, "fp16": 0.08}[dtype]
    with open_on_device(llama, dtype=dtype) as engine:
        assert engine.runner.kv_bytes_per_token == 2 * 2 * 2 * 10 * 2
        assert_agrees_with_transformers(llama, requests, generate(engine, requests), tolerance, tolerance)


def test_the_check_at_load_tells_rounding_from_a_fault(monkeypatch):
    """In bfloat16, one of this model's rows is off by 15% of the logits' range."""
    with open_on_device(model_folder(SMOL_VLM), dtype="bf16", max_model_len=64) as engine:
        monkeypatch.setattr(
            "djl_python.engine.runners.device.plain_attention.BLOCK_TOKENS", 16
        )  # it reads the wrong slots
        with pytest.raises(Unsupported, match="logits in a batch differ"):
            engine.runner.rank.checker.check(engine.runner)


def test_a_model_on_the_triton_kernels(tmp_path, interpreter):
    _, kind, config = MODELS["qwen2_moe-window-in-mask"]
    with open_on_device(save_tiny_model(tmp_path, kind, num_hidden_layers=1, **config)) as engine:
        assert engine.runner.name.endswith("with Triton")
        assert_equals_generate(load_reference(tmp_path), SHORT, generate(engine, SHORT))


@pytest.mark.parametrize(("module", "name"), [("triton_attention", "_write"), ("triton_layers", "_gated_silu")])
def test_plain_torch_takes_the_place_of_a_failed_kernel(llama, interpreter, monkeypatch, caplog, module, name):
    monkeypatch.setattr(f"djl_python.engine.runners.device.{module}.{name}", None)
    with open_on_device(llama) as engine:
        assert engine.runner.name.endswith("with plain torch")
        assert_equals_generate(load_reference(llama), SHORT, generate(engine, SHORT))
    assert [record for record in caplog.records if record.levelno == logging.WARNING and "Triton" in record.message]


def test_steps_through_the_fixed_buffers_of_graphs(tmp_path, interpreter, caplog):
    """Like a graph, the stand-in gets no arguments: it sees only what is copied into those buffers."""
    replays = []

    def record(work):
        return lambda: replays.append(work())

    with (
        open_on_device(save_tiny_model(tmp_path, "qwen3", head_dim=16, num_hidden_layers=1)) as engine,
        torch.inference_mode(),
    ):
        engine.runner.rank.capture_with(lambda work: 1 / 0, 4, 512)
        assert "A CUDA graph failed" in caplog.text
        assert engine.runner.name.endswith("with Triton")
        engine.runner.rank.capture_with(record, 4, 512)
        stop_pacing(engine)
        assert_equals_generate(load_reference(tmp_path), SHORT, generate(engine, SHORT))
    assert [len(logits) for logits in replays] == [4, 4, 4]


GRANITE_4 = {
    "num_local_experts": 0,
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
}


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("granitemoehybrid", GRANITE_4)])
def test_a_step_reads_nothing_back_and_leaves_nothing_on_the_host(tmp_path, kind, config):
    """Tensors on torch's `meta` device have no values, so a wait for one raises. So does a mix with the host's."""
    asked = Sampling(temperature=1, top_k=5, top_p=0.5, typical_p=0.5, min_p=0.1, logit_bias={1: 1}, presence_penalty=1)
    request = GenerationRequest(
        prompt_ids=[1, 2, 3], max_new_tokens=2, sampling=asked, top_logprobs=2, filtered_logprobs=True
    )
    with open_on_device(save_tiny_model(tmp_path, kind, **config)) as engine, torch.inference_mode():
        rank, (sequence,) = engine.runner.rank, engine.add(request)
        rank.model.module.to("meta")
        rank._device, rank._pages = torch.device("meta"), [[each.to("meta") for each in pages] for pages in rank._pages]
        logits = rank.compute(engine.runner._plan(engine.scheduler.schedule()))
        assert all(column.is_meta for column in sample(logits, sampling_inputs([SampleRow(sequence, 3, 0)])))


def test_the_next_step_is_launched_before_the_last_is_read(llama, monkeypatch):
    with open_on_device(llama) as engine:
        (sequence,), known, submit = engine.add(greedy([[5, 6]], 4)[0]), [], engine.runner.submit
        monkeypatch.setattr(engine.runner, "submit", lambda *step: known.append(sequence.generated) or submit(*step))
        passes = watch_passes(engine)
        generate(engine, [])
    assert known == [0, 0, 1, 2]
    assert passes == [(1, 2), (1, 1), (1, 1), (1, 1)]


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_requests_gets_the_tokens_of_the_cpu_kernels(llama, seed):
    def serve(engine):
        rng, picks = random.Random(seed), {}
        for number in range(14):
            sampling = Sampling(temperature=number % 2, top_k=20, seed=number, presence_penalty=number % 7 == 6)
            request = GenerationRequest(
                prompt_ids=[*range(40), *rng.choices(range(301), k=rng.randrange(60))],
                max_new_tokens=rng.randrange(1, 50),
                stop_ids=rng.sample(range(301), 8),
                sampling=sampling,
                sequences=rng.choice([1, 1, 2]),
                score_prompt=number == 4,
            )
            picks |= {sequence: [] for sequence in engine.add(request)}
            paused, pause = rng.choice(list(picks)), rng.randrange(6)
            cancelled = engine.add(greedy([[number]])[0])[0]
            for step in range(8 if number < 13 else 10_000):
                paused.is_paused = step < pause
                if step == 4:
                    engine.remove(cancelled)
                for result in engine.step():
                    picks.get(result.sequence, []).append(result.sampled)
        assert engine.scheduler.pool.in_use == 0
        return list(picks.values())

    with open_on_device(llama, kv_cache_tokens=256) as ours, open_engine(llama) as kernels:
        for picks, expected in zip(serve(ours), serve(kernels), strict=True):
            assert [pick.token for pick in picks] == [pick.token for pick in expected]
            assert [pick.logprob for pick in picks] == pytest.approx([pick.logprob for pick in expected], abs=1e-3)
        assert ours.scheduler.tokens_reused and ours.scheduler.preemptions


def test_a_failed_step_takes_the_one_ahead_with_it_and_nothing_else(llama, monkeypatch):
    def run_out(*_):
        monkeypatch.undo()
        raise torch.OutOfMemoryError("CUDA out of memory")

    requests = random_prompts(3, new_tokens=6)
    with open_on_device(llama) as engine:
        (sequence,) = engine.add(greedy([[1, 2]])[0])
        monkeypatch.setattr(Rank, "_forward", run_out)
        with pytest.raises(torch.OutOfMemoryError):
            engine.step()
        engine.remove(sequence)
        assert engine.scheduler.pool.in_use == 0
        assert_equals_generate(load_reference(llama), requests, generate(engine, requests))


def test_the_pool_takes_what_the_costliest_step_leaves(llama, monkeypatch):
    rooms, steps, submit = [320 * 1000, 320 * 1000, 100, 100], [], DeviceRunner.submit
    monkeypatch.setattr(Placement, "room", lambda _: rooms.pop(0))
    monkeypatch.setattr(DeviceRunner, "submit", lambda *step: steps.append(len(step[2])) or submit(*step))
    with open_on_device(llama) as engine:
        assert (engine.runner.kv_bytes_per_token, steps[0]) == (320, 100)
        assert 1000 - 64 <= engine.scheduler.pool.capacity * engine.scheduler.pool.block_tokens <= 1000
    with pytest.raises(LoadError, match="gpu_memory_utilization"):
        open_on_device(llama)


@pytest.mark.parametrize(("name", "runner"), [("mistral-past-window", PACKED), ("bloom", OWN_CACHE)])
def test_what_a_gpu_gets_by_default(tmp_path, monkeypatch, name, runner):
    def on_the_cpu_after_all(checkpoint, options, own, on_gpu):
        assert on_gpu
        placement = Placement(checkpoint, options, own, False)
        placement.dtype, placement.room = torch.float16, lambda: 2**24
        return placement

    monkeypatch.setattr("djl_python.engine.loading.count_gpus", lambda options: 1)
    monkeypatch.setattr("djl_python.engine.runners.torch_loading.Placement", on_the_cpu_after_all)
    requests = random_prompts(3, new_tokens=6)
    with open_engine(save(tmp_path, name), max_num_batched_tokens=200) as engine:
        assert (engine.runner.name.startswith(runner), engine.scheduler.step_tokens) == (True, 200)
        assert (engine.scheduler.pool.cache_blocks >= engine.scheduler.pool.capacity) == (runner == PACKED)
        assert_agrees_with_transformers(tmp_path, requests, generate(engine, requests), 0.08, 0.08)


def test_a_model_that_cannot_be_packed_is_refused_by_name(tmp_path):
    with pytest.raises(LoadError, match=r"option\.runner is device, but .* attention interface"):
        open_on_device(save(tmp_path, "bloom"))


def test_a_context_that_yarn_extends(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    folder = save_tiny_model(tmp_path, "qwen2", max_position_embeddings=32, rope_parameters=rope)
    with open_on_device(folder, max_model_len=128) as engine:
        assert_equals_generate(load_reference(folder), SHORT, generate(engine, SHORT))
    with pytest.raises(LoadError, match="context is 128"), open_on_device(folder, max_model_len=129):
        pass


def test_gemma_never_gets_float16_by_default():
    chosen = [choose_dtype({"model_type": kind}, None, gpu) for kind in ("llama", "gemma3") for gpu in ((7, 5), (8, 0))]
    assert chosen == [torch.float16, torch.bfloat16, torch.float32, torch.bfloat16]
