"""Families beyond Llama through the real server, with a worker that is killed in mid-stream."""

import shutil

import pytest
import transformers

from tests.djl_python.engine.families import randomize_all, tiny_config
from tests.support import GRANITE, GRANITE_EXPERTS, Server, in_parallel, model_folder, sse_events

BODY = {"prompt": "The lighthouse keeper wrote: " * 12, "seed": 1, "ignore_eos": True, "logprobs": 1}


@pytest.fixture
def folder(model, tmp_path, gpt2_folder):
    if "/" in model:
        return model_folder(model)
    config = tiny_config(model, vocab_size=50257)
    randomize_all(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    shutil.copy(gpt2_folder / "tokenizer.json", tmp_path)
    return tmp_path


def logprobs(chunks):
    return [each for chunk in chunks for each in (chunk["choices"][0]["logprobs"] or {}).get("token_logprobs", ())]


def assert_same_answers(server, tokens):
    """Alone, in a batch and across a crash, and with no torch."""
    body = BODY | {"max_tokens": tokens}

    def complete(seed):
        return logprobs([server.http.post("/v1/completions", json=body | {"seed": seed}).json()])

    alone = complete(1)
    assert len(alone) == tokens
    assert in_parallel(complete, [2, 1, 3])[1] == alone
    stream = server.open_stream("/v1/completions", body | {"stream": True})
    head = stream.read(1)
    server.workers[0].kill()
    assert logprobs(sse_events((head + stream.read()).decode())[:-1]) == alone
    assert server.metric("ResumedRequests_total") == 1
    mapped = " ".join(region.path for region in server.workers[0].memory_maps())
    assert "/weights/" in mapped
    assert "libtorch" not in mapped


@pytest.mark.parametrize(
    ("model", "quantize", "tokens"),
    [
        ("qwen3_next", "", 900),
        pytest.param("gemma4_text-experts", "int8", 900, marks=pytest.mark.thorough),
        pytest.param(GRANITE, "int4", 40, marks=pytest.mark.thorough),
        pytest.param(GRANITE, "", 40, marks=pytest.mark.thorough),
        pytest.param(GRANITE_EXPERTS, "int8", 40, marks=pytest.mark.thorough),
    ],
)
def test_the_same_answer_in_a_batch_and_across_a_crash_without_torch(folder, quantize, tokens):
    with Server(folder, settings={"option.quantize": quantize}) as server:
        assert_same_answers(server, tokens)
