"""`djl_python.pipeline`, with transformers as the reference."""

import json
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch
import transformers

from djl_python.pipeline import GeneratedText, Pipeline, TextGeneration, TextGenerationInput, text_generation
from tests.support import in_parallel, wait_until

PROMPTS = ["The capital of France is", "One, two, three,", "Ünï"]
SAMPLES = {"num_return_sequences": 4, "max_new_tokens": 8, "do_sample": True, "seed": 1}


@pytest.fixture(scope="module")
def smol(smol_folder):
    with TextGeneration(model=smol_folder) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    options = {"sequence_length": 128, "force_max_tokens": True, "generation_config": {"max_new_tokens": 3}}
    with Pipeline.create(task="text_generation", model_path=str(tiny_folder), **options) as pipeline:
        yield pipeline


def count_tokens(pipeline, **keywords):
    ids = []
    (generated,) = pipeline("A cat", callback=ids.append, **keywords).generations
    return len(ids), generated.finished_reason


def sequences_in(pipeline):
    scheduler = pipeline._engine.loop.generator.engine.scheduler
    return len(scheduler.running) + len(scheduler.waiting)


def test_text_and_logits_are_those_of_transformers(smol, smol_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    asked = {"max_new_tokens": 6, "repetition_penalty": 1.3}
    output = smol(sequences=PROMPTS[:2], output_scores=True, return_input_tokens=True, **asked)
    for prompt, ids, ours in zip(PROMPTS[:2], output.input_tokens["input_ids"], output.generations, strict=True):
        whole = model.generate(torch.tensor([ids]), do_sample=False, **asked)
        logits = model(whole[:, :-1]).logits[0].detach().numpy()
        assert (ids, ours.text) == (tokenizer.encode(prompt), tokenizer.decode(whole[0, len(ids) :]))
        np.testing.assert_allclose(ours.score, logits[-6:], atol=1e-3)
        (twins,) = smol(prompt, include_prompt_logits=True, num_return_sequences=2, **asked).generations
        np.testing.assert_allclose([each.score for each in twins], [logits] * 2, atol=1e-3)


def test_seeded_samples_are_the_same_alone_together_and_streamed(smol):
    together = smol(prompt=PROMPTS, generation_kwargs=SAMPLES).generations
    assert [len({each.text for each in samples}) > 1 for samples in together] == [True] * 3
    assert together[0][0] == GeneratedText(together[0][0].text, None, True, "max_new_tokens")
    assert smol(TextGenerationInput(prompt=PROMPTS, generation_kwargs=SAMPLES)).generations == together
    assert in_parallel(lambda prompt: smol(prompt, **SAMPLES).generations[0], PROMPTS) == together
    assert smol(PROMPTS, **SAMPLES | {"seed": 2}).generations != together

    streamed = [[[] for _ in range(4)] for _ in PROMPTS]
    for output in smol(PROMPTS, streaming=True, **SAMPLES):
        streamed[output.prompt_index][output.sequence_index] += output.generations
    for tokens, whole in zip(sum(streamed, []), sum(together, []), strict=True):  # noqa: RUF017
        assert "".join(token.text for token in tokens) == whole.text
        assert [token.finished_reason for token in tokens] == [None] * (len(tokens) - 1) + [whole.finished_reason]


def test_without_a_seed_equal_prompts_get_different_samples(tiny):
    assert len({each.text for each in tiny(["A"] * 4, do_sample=True, max_new_tokens=9).generations}) == 4


def test_reasons(smol, tiny):
    assert count_tokens(tiny) == (3, "max_new_tokens")
    assert count_tokens(tiny, max_length=7, max_new_tokens=1) == (5, "length")
    assert count_tokens(tiny, max_new_tokens=500) == (126, "capacity")
    assert smol(PROMPTS[1], stop="five, six").generations == [GeneratedText(" four, five, six", None, True, "stop")]
    verdicts = iter([None, True, False])
    stopped = smol(PROMPTS[1], callback=lambda _: next(verdicts)).generations
    assert stopped == [GeneratedText(" four, five", None, True, "callback")]


def test_a_calls_config_replaces_the_pipelines_and_does_not_stay(tiny, tmp_path):
    saved = json.dumps({"max_new_tokens": 5, "eos_token_id": 2}, indent=1).replace("\n", "\r\n")
    (tmp_path / "generation_config.json").write_text(saved, "utf-8-sig")
    for config in (tmp_path, str(tmp_path / "generation_config.json"), transformers.GenerationConfig(max_new_tokens=5)):
        assert count_tokens(tiny, generation_config=config)[0] == 5
    assert count_tokens(tiny, generation_config={})[0] == 100
    assert count_tokens(tiny, generation_config=tmp_path, generation_kwargs={"max_new_tokens": 2})[0] == 2
    assert count_tokens(tiny)[0] == 3


def test_input_tokens_of_one_length(tiny):
    tokens = tiny(["A", "A cat"], return_input_tokens=True, fixed_sequences_length=True).input_tokens
    assert tokens == {"input_ids": [[0, 49], [49, 2644]], "attention_mask": [[0, 1], [1, 1]]}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"colour": "red"}, "colour"),
        ({"top_p": 2}, "top_p"),
        ({"num_return_sequences": 129}, "num_return_sequences"),
        ({"max_length": 1}, "max_length"),
        ({"generation_config": "absent.json"}, "generation_config: cannot read"),
        ({"prompt": ["A", ""], "streaming": True}, r"prompt\[1\]: must not be empty"),
        ({"prompt": ["A", "A " * 200]}, r"prompt\[1\]: has 201 tokens"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": 7}, "prompt"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny, keywords, message):
    with pytest.raises(ValueError, match=message):
        tiny(**{"prompt": "A", "callback": pytest.fail} | keywords)


def test_bad_options_are_refused(tiny_folder):
    for options in ({"task": "opt_generation"}, {"quantise": "int8"}, {"generation_config": {"top_k": "x"}}):
        with pytest.raises(ValueError, match=r"task|quantise|top_k"):
            Pipeline.create(**{"task": "text-generation", "model_path": tiny_folder} | options)


def test_a_call_that_is_left_frees_the_engine_which_then_sleeps(smol):
    endless = {"min_new_tokens": 8000, "max_new_tokens": 8000, "num_return_sequences": 2}
    for _ in smol(PROMPTS, streaming=True, **endless):
        break
    with pytest.raises(ZeroDivisionError):
        smol(PROMPTS, callback=lambda _: 1 / 0, **endless)
    wait_until(lambda: not sequences_in(smol), 5)
    clock = time.pthread_getcpuclockid(smol._engine.thread.ident)
    wait_until(lambda: time.clock_gettime(clock) == (time.sleep(0.2) or time.clock_gettime(clock)), 5)


def test_a_failed_step_fails_its_call_and_not_the_next(tiny, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(tiny._engine.loop.generator.engine.runner, "forward", lambda *_: 1 / 0)
        tiny(PROMPTS)
    assert count_tokens(tiny) == (3, "max_new_tokens")


def test_many_prompts_take_little_more_memory_than_their_answers(tiny, capsys, monkeypatch):
    monkeypatch.setattr(text_generation, "_SECONDS_BEFORE_A_BAR", 0.01)
    prompts, held = [f"Number {number}" for number in range(1000)], []
    tracemalloc.start()
    try:
        output = tiny(prompts, max_new_tokens=1, callback=lambda _: held.append(sequences_in(tiny)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (max(held) <= 32, peak < 1500 * len(prompts)) == (True, True), (max(held), peak)
    assert output.generations[::333] == tiny(prompts[::333], max_new_tokens=1).generations
    assert "1000/1000" in capsys.readouterr().err


def test_closing_or_dropping_a_pipeline_ends_its_threads(tiny_folder):
    before = set(threading.enumerate())
    closed = TextGeneration(tiny_folder, force_max_tokens=True)
    stream = closed("A", streaming=True, max_new_tokens=8000)
    next(stream)
    closed.close()
    for call in (lambda: list(stream), lambda: closed("A")):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert TextGeneration(tiny_folder)("A", max_new_tokens=1).generations[0].finished
    wait_until(lambda: set(threading.enumerate()) <= before, 10)


@pytest.mark.parametrize("option", [{"quantize": "hqq"}, {"dtype": "int4"}, {"tensor_parallel_degree": 2}], ids=str)
def test_an_option_that_cannot_be_honoured_is_named(tiny_folder, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        TextGeneration(tiny_folder, **option)
