"""Faults that users of other servers have met, where the test needs a model that says given tokens."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from protocol.system.resources import cpu_budget
from tests.djl_python.engine.models import save_tiny_model
from tests.support import ROLLSERVE, Server, json_lines, sse_events, write_model

OWL, FRAMING, BREAKS, NAN = range(1001, 1005)  # a request's seed chooses its script
SCRIPTED = """
    import time

    from djl_python.engine.runners.kernel_runner import KernelRunner
    from djl_python.serving.text.grammars import Grammars

    SCRIPTS = {
        1001: [482, 12520, 99, 231, 16268, 105, 109],
        1002: [447, 101, 198, 198, 7890, 25, 685, 35, 11651, 60],
        1003: [3797, 3797],
        1004: [3797, None],
    }
    unscripted = KernelRunner.forward

    def forward(self, chunks, logits):
        unscripted(self, chunks, logits)
        places = [(chunk.sequence.request, position) for chunk in chunks for position in chunk.logit_positions]
        for row, (request, position) in zip(logits, places):
            if script := SCRIPTS.get(request.sampling.seed):
                token = script[position + 1 - len(request.prompt_ids)]
                row[token] = float("nan") if token is None else 1000

    KernelRunner.forward = forward
    Grammars._compile = lambda *_: time.sleep(600)
"""
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, gpt2_folder):
    folder = save_tiny_model(tmp_path_factory.mktemp("scripted"), "llama", vocab_size=50257, eos_token_id=50256)
    shutil.copy(gpt2_folder / "tokenizer.json", folder)
    return write_model(
        folder, SCRIPTED, served_model_name="scripted", grammar_timeout=0.2, chat_template="{{ messages[0].content }}"
    )


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as server:
        server.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        yield server


def complete(server, seed, tokens, **fields):
    return server.client.completions.create(model="scripted", prompt="A", seed=seed, max_tokens=tokens, **fields)


def invoke(server, seed, tokens, stream=False, **parameters):
    return server.invoke(
        {"inputs": "A", "parameters": parameters | {"seed": seed, "max_new_tokens": tokens}, "stream": stream}
    )


@pytest.mark.parametrize(("tokens", "text"), [(7, "ok 🦉 鬱"), (3, "ok \N{REPLACEMENT CHARACTER}")])
@pytest.mark.parametrize("is_detailed", [False, True])
def test_characters_that_span_tokens(server, tokens, text, is_detailed):
    lines = json_lines(invoke(server, OWL, tokens, True, details=is_detailed))
    assert "".join(line["token"]["text"] for line in lines) == lines[-1]["generated_text"] == text
    assert invoke(server, OWL, tokens, details=is_detailed).json()["generated_text"] == text
    logprobs = 2 if is_detailed else None
    assert (
        "".join(chunk.choices[0].text for chunk in complete(server, OWL, tokens, logprobs=logprobs, stream=True))
        == text
    )
    (whole,) = complete(server, OWL, tokens, logprobs=logprobs).choices
    assert (whole.text, whole.finish_reason) == (text, "length")


def test_text_that_looks_like_framing(server):
    text = "\u2028\n\ndata: [DONE]"
    choices = [chunk.choices[0] for chunk in complete(server, FRAMING, 10, stream=True)]
    assert "".join(choice.text for choice in choices) == text
    assert [choice.finish_reason for choice in choices] == [None] * 9 + ["length"]
    body = {"prompt": "A", "seed": FRAMING, "max_tokens": 10, "stream": True}
    with server.open_stream("/v1/completions", body) as reply:
        *events, done = sse_events("".join(byte.decode() for byte in iter(lambda: reply.read(1), b"")))
    assert ("".join(event["choices"][0]["text"] for event in events), done) == (text, "[DONE]")


@pytest.mark.parametrize(("seed", "before", "cause"), [(BREAKS, 2, "index out of range"), (NAN, 1, "NaN")])
def test_a_late_error_never_looks_like_success_and_spares_a_bystander(server, seed, before, cause):
    alone = invoke(server, 0, 400, do_sample=True, details=True).text
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(invoke, server, 0, 400, do_sample=True, details=True)
        *lines, error = json_lines(invoke(server, seed, 9, True))
        assert (len(lines), cause in error["error"]) == (before, True)
        assert cause in sse_events(invoke(server, seed, 9, output_formatter="sse").text)[-1]["error"]
        with pytest.raises(openai.APIError, match=cause):
            list(complete(server, seed, 9, stream=True))
        with pytest.raises(openai.APIError, match=cause):
            list(server.client.chat.completions.create(model="scripted", messages=CHAT, seed=seed, stream=True))
        assert bystander.result().text == alone


def test_a_grammar_that_compiles_too_slowly_is_refused(server):
    reply = server.http.post("/v1/completions", json={"prompt": "A", "guided_regex": "slow"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "guided_regex")
    assert "option.grammar_timeout" in reply.text


def test_filtered_logprobs_are_strict_json(server):
    body = {"prompt": "zebra invoice the the", "echo": True, "logprobs": 5, "top_p": 0.01}
    reply = json.loads(server.http.post("/v1/completions", json=body).text, parse_constant=pytest.fail)
    first, *rest = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert (first, len(rest) > 3) == (None, True)
    assert all(-9999 <= value <= 0 for value in rest)


def test_the_cpu_budget_is_logged_and_fresh_workers_sample_afresh(folder):
    pinned = "taskset", "-c", str(min(os.sched_getaffinity(0))), ROLLSERVE, "serve", "--port", "0"
    with Server(folder, settings={"minWorkers": 2}) as pair, Server(folder, command=pinned) as single:
        assert pair.log.count(f"; {max(1, cpu_budget() // 2)} threads with") == 2
        assert "; 1 threads with" in single.log
        assert single.workers[0].environ()["TOKENIZERS_PARALLELISM"] == "false"
        assert invoke(pair, None, 8, do_sample=True).text != invoke(single, None, 8, do_sample=True).text


@pytest.mark.parametrize(("path", "status"), [("/v1/chat/completions", 400), ("/invocations", 424)])
def test_a_chat_just_under_the_body_limit_is_refused_without_reaching_a_worker(server, path, status):
    steps = server.metric("RollingBatchSize_count")
    reply = server.http.post(path, json={"messages": [{"role": "user", "content": "x" * (2**26 - 99)}]})
    limit = 32 * server.http.get("/info").json()["max_total_tokens"]
    assert (reply.status_code, f"messages: has more than {limit} characters" in reply.text) == (status, True)
    assert server.metric("RollingBatchSize_count") == steps
