"""Ollama's API, through its own client."""

import re

import numpy as np
import ollama
import pytest

from tests.scripted import ARGUMENTS, CALL, CONTEXT, THOUGHT, say, user
from tests.support import MINILM, RERANKER, json_lines


def edit(text: str, line: int):
    """Edits a file."""


def test_a_tool_loop_with_thoughts(scripted):
    messages = user(f"{THOUGHT}So.\n\n{CALL}\n{CALL}")
    whole = scripted.ollama.chat("scripted:latest", messages, tools=[edit])
    *lines, last = scripted.ollama.chat("scripted", messages, tools=[edit], stream=True)
    assert (whole.model, whole.done_reason, last.done_reason, last.eval_count) == (
        "scripted:latest",
        "stop",
        "stop",
        whole.eval_count,
    )
    assert (whole.message.thinking, whole.message.content) == ("Hm, é🦉.", "So.")
    for name in ("thinking", "content"):
        assert "".join(each.message[name] or "" for each in lines if name in each.message) == whole.message[name]
    assert [call for each in lines for call in each.message.tool_calls or ()] == whole.message.tool_calls
    assert [call.function.arguments for call in whole.message.tool_calls] == [ARGUMENTS] * 2
    assert 0 < whole.eval_duration + whole.prompt_eval_duration <= whole.total_duration

    messages += [whole.message, *({"role": "tool", "tool_name": "edit", "content": say("Done.")},) * 2]
    assert scripted.ollama.chat("scripted", messages, tools=[edit], think=False).message.content == "Done."


def test_it_streams_by_default_whatever_the_content_type(scripted):
    body = '{"messages": [{"role": "user", "content": "%s"}], "think": "low", "logprobs": true}'
    reply = scripted.http.post(
        "/api/chat", content=body % say("a</think>b"), headers={"content-type": "application/x-www-form-urlencoded"}
    )
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert [entry["token"] for line in json_lines(reply) for entry in line["logprobs"]] == [
        "a",
        "</think>",
        "b",
        "<|im_end|>",
    ]


def test_a_prompt_goes_through_the_template_unless_it_is_raw(scripted):
    prompt = say("a</think>b c")
    shaped, raw = (scripted.ollama.generate("scripted", prompt, system="Be brief.", raw=each) for each in (False, True))
    assert (shaped.thinking, shaped.response, raw.thinking, raw.response) == ("a", "b c", None, "ab c")
    assert raw.prompt_eval_count < shaped.prompt_eval_count
    options = {"num_predict": 3, "num_ctx": 9, "seed": -1, "unknown": 1}
    cut = scripted.ollama.generate("scripted", prompt, options=options)
    assert (cut.response, cut.done_reason) == ("b", "length")
    assert scripted.ollama.generate("scripted", prompt, options={"stop": [" c"], "num_predict": -1}).response == "b"
    assert (
        scripted.ollama.generate("scripted", say("No."), think=False, format={"const": {"ok": 1}}).response
        == '{"ok": 1}'
    )


def test_a_seed_gives_the_tokens_of_openais_route(scripted):
    messages, sampling = [{"role": "user", "content": "Hi"}], {"seed": 3, "temperature": 0.8, "top_p": 0.9}
    ours = scripted.ollama.chat("scripted", messages, options={"seed": 3, "num_predict": 20}).message
    other = scripted.openai.chat.completions.create(
        model="scripted", messages=messages, max_tokens=20, **sampling, extra_body={"top_k": 40}
    )
    assert ours.thinking == other.choices[0].message.reasoning


def test_nothing_to_answer_loads_and_unloads_nothing(scripted):
    assert scripted.ollama.generate("scripted").done_reason == "load"
    assert scripted.ollama.chat("scripted", keep_alive=0).done_reason == "unload"
    assert len(scripted.ollama.ps().models) == 3


def test_embeddings(scripted):
    texts = ["A cat.", "word " * 999]
    expected = [each.embedding for each in scripted.openai.embeddings.create(model=MINILM, input=texts).data]
    np.testing.assert_allclose(scripted.ollama.embed(MINILM, texts).embeddings, expected, atol=1e-6)
    plain = np.array(scripted.ollama.embeddings(MINILM, texts[0]).embedding)
    np.testing.assert_allclose(plain / np.linalg.norm(plain), expected[0], atol=1e-6)
    assert len(scripted.ollama.embed(MINILM, "A cat.", dimensions=8).embeddings[0]) == 8
    with pytest.raises(ollama.ResponseError, match="input: "):
        scripted.ollama.embed(MINILM, texts, truncate=False)


def test_what_front_ends_ask_of_the_models(scripted):
    listed = {each.model: each for each in scripted.ollama.list().models}
    assert set(listed) == {"scripted", MINILM, RERANKER}
    assert listed["scripted"].size > (scripted.folder / "model.safetensors").stat().st_size
    shown = scripted.ollama.show("scripted:latest")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == CONTEXT
    assert (shown.parameters, ".Suffix" in shown.template) == (f"num_ctx {CONTEXT}", True)
    assert scripted.http.post("/api/show", json={"name": MINILM}).json()["capabilities"] == ["embedding"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", scripted.http.get("/api/version").json()["version"])
    assert (scripted.http.get("/").text, scripted.http.head("/").status_code) == ("Ollama is running", 200)
    assert [each.status for each in scripted.ollama.pull("scripted", stream=True)] == ["success"]


def test_errors(scripted):
    for ask in (scripted.ollama.show, scripted.ollama.pull, scripted.ollama.chat):
        with pytest.raises(ollama.ResponseError, match=r"Model not found: other.*404"):
            ask("other")
    for fields, field in (
        ({"options": {"top_p": 7}}, "options.top_p"),
        ({"images": ["AAAA"]}, "images.0"),
        ({"template": "a"}, "template"),
    ):
        reply = scripted.http.post("/api/generate", json={"prompt": "a"} | fields)
        assert (reply.status_code, reply.json()["error"].partition(":")[0]) == (400, field)
