"""Engines to test, and transformers in float32 as their reference."""

import contextlib
import itertools
import random

import numpy as np
import torch
import transformers

from djl_python.engine.loading import load_engine
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import DeviceOptions, Options
from protocol.wire.generation import GenerationRequest

TOLERANCE = 0.01

torch.set_num_threads(1)  # tests run side by side, and torch's idle threads spin

# No size is a multiple of a panel, so every padded edge is exercised.
TINY = {
    "vocab_size": 301,
    "hidden_size": 60,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def save_tiny_model(folder, model_type, dtype=torch.bfloat16, max_shard_size="1GB", sizes=TINY, **config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | config)
    )
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def randomize(model):
    """Large values everywhere, so that a dropped bias, norm or position shows in the logits."""
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.2)
    return model


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


def greedy(prompts, new_tokens=64):
    return [GenerationRequest(prompt_ids=ids, max_new_tokens=new_tokens, ignore_eos=True) for ids in prompts]


def random_prompts(count, new_tokens=64):
    rng = random.Random(0)
    lengths = [1, 300, *rng.sample(range(2, 200), count - 2)]
    return greedy([rng.choices(range(301), k=length) for length in lengths], new_tokens)


def open_engine(folder, draft=None, **options):
    settings = Options.parse(options), DeviceOptions.parse(options)
    return contextlib.closing(load_engine(Checkpoint(folder), *settings, draft=draft and Checkpoint(draft)))


def stop_pacing(engine):
    """For a test of the steps' sizes, which would otherwise follow the clock."""
    engine._pacer.plan = lambda placed: (placed, None)


def fill_caches_with_nan(engine):
    runner = engine.runner
    memories = filter(None, (runner.pages, runner.window_memory, runner.state_memory))
    for array in (array for memory in memories for array in memory.arrays):
        array.view(np.uint8)[:] = 255  # a NaN at any width


def generate(engine, requests, loras=()):
    """For each request, the picks of its first sequence."""
    picks = {engine.add(request, lora=lora)[0]: [] for request, lora in itertools.zip_longest(requests, loras)}
    while not engine.is_idle:
        for result in engine.step():
            picks.get(result.sequence, []).append(result.sampled)
    return list(picks.values())


def assert_stays_near(folder, reference, lora=None, **options):
    """For a model that rounds on the kernels. A random one magnifies that, but a wrong one is off by about 1."""

    def scores(folder, **options):
        ids = random.Random(0).choices(range(3, 300), k=200)
        with open_engine(folder, runner="kernels", **options) as engine:
            (picks,) = generate(
                engine, [GenerationRequest(prompt_ids=ids, max_new_tokens=1, score_prompt=True)], [lora]
            )
        return torch.tensor([pick.logprob for pick in picks[:199]])

    exact = scores(reference)
    assert 0 < (scores(folder, **options) - exact).abs().median() < 0.2 * exact.std()


def assert_equals_generate(model, requests, answers, tolerance=TOLERANCE / 10, **more):
    """The tokens and logprobs of greedy `generate`, for each request alone. After a near-tie the two may part."""
    for request, picks in zip(requests, answers, strict=True):
        ids = torch.tensor([request.prompt_ids])
        settings = {"max_new_tokens": request.max_new_tokens, "eos_token_id": None, "do_sample": False} | more
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        for pick, logits in zip(picks, output.logits, strict=True):
            row = logits[0].log_softmax(-1)
            assert abs(pick.logprob - row[pick.token]) < tolerance
            if pick.token != row.argmax():
                assert row.max() - row[pick.token] < tolerance / 10
                break


@torch.inference_mode()
def assert_agrees_with_transformers(folder, requests, answers, tolerance=TOLERANCE, near_tie=TOLERANCE / 10):
    """Each greedy token must be the reference's choice after the same text, unless its best two nearly tie."""
    reference = load_reference(folder)
    worst = 0.0
    for request, picks in zip(requests, answers, strict=True):
        assert len(picks) == request.max_new_tokens
        ids = torch.tensor([request.prompt_ids + [pick.token for pick in picks[:-1]]])
        rows = reference(ids).logits[0, -len(picks) :].log_softmax(-1)
        for step, (pick, row) in enumerate(zip(picks, rows, strict=True)):
            worst = max(worst, abs(pick.logprob - row[pick.token].item()))
            if pick.token != row.argmax():
                gap = (row.max() - row[pick.token]).item()
                print(f"near-tie at step {step}: ours {pick.token}, theirs {row.argmax()}, gap {gap:.2g}")
                assert gap < near_tie
    print(f"largest logprob difference: {worst:.2g}")
    assert worst < tolerance
