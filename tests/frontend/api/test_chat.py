"""Conversations, in OpenAI's dialect and on DJL's routes; and the built-in handler's sessions and metrics."""

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import SMOL, json_lines

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"messages": QUESTION, "temperature": 0}


@pytest.fixture(scope="module")
def chats(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0).chat.completions


def test_a_chat_is_the_completion_of_the_rendered_template(smol, smol_folder, chats):
    ids = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(QUESTION, add_generation_prompt=True)[
        "input_ids"
    ]
    plain = smol.http.post("/v1/completions", json={"prompt": ids, "temperature": 0, "max_tokens": 200}).json()
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    reply = chats.create(model=SMOL, messages=parts, temperature=0)
    assert (reply.object, reply.usage.model_dump(include=set(plain["usage"]))) == ("chat.completion", plain["usage"])
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": plain["choices"][0]["text"]}
    assert reply.choices[0].finish_reason == "stop"


def test_the_clients_accumulator_rebuilds_the_whole_reply(chats):
    fields = {
        "model": SMOL,
        "messages": QUESTION,
        "n": 3,
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 2,
        "stop": "Paris",
    }
    with chats.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for ours, whole in zip(streamed.choices, chats.create(**fields).choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
        assert ours.logprobs.content == whole.logprobs.content
        assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {2}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": [{"role": "pilot", "content": "x"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": [{"role": "user", "content": "x" * 300_000}]},
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "yaml"}},
        {"tool_choice": "required"},
        {"top_logprobs": 60000},
        {"max_completion_tokens": 0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_chat_names_its_field(smol, fields):
    (name,) = fields
    ours, djls = smol.http.post("/v1/chat/completions", json=GREEDY | fields), smol.invoke(GREEDY | fields)
    assert (ours.status_code, ours.json()["error"]["param"].split(".")[0]) == (400, name)
    assert (djls.status_code, f"failed. {name}" in djls.json()["error"]) == (424, True)


def test_a_chat_on_djls_route(smol, chats):
    standard, reply = (
        chats.create(model=SMOL, **GREEDY),
        smol.invoke(GREEDY | {"logprobs": True, "top_logprobs": 1}).json(),
    )
    (choice,) = reply["choices"]
    counts = standard.usage.model_dump(include={"prompt_tokens", "completion_tokens", "total_tokens"})
    assert (choice["message"], reply["usage"]) == (standard.choices[0].message.to_dict(), counts)
    assert (choice["finish_reason"], "model" in reply, reply["id"][:9]) == ("eos_token", False, "chatcmpl-")
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 1
    chunks = json_lines(smol.invoke(GREEDY | {"stream": True}))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == choice["message"]["content"]


def test_an_adapter_is_refused_by_name(smol):
    for options in ({"params": {"adapter": "red"}}, {"headers": {"X-Amzn-SageMaker-Adapter-Identifier": "red"}}):
        assert "no adapter 'red'" in smol.invoke({"inputs": "a"}, **options).json()["error"]


def test_sessions(smol):
    name, prompt = "X-Amzn-SageMaker-Session-Id", {"inputs": "a", "parameters": {"max_new_tokens": 1}}
    session, expiry = smol.invoke({"requestType": "NEW_SESSION"}).headers[name].split("; ")
    assert (expiry[:10], smol.invoke(prompt, headers={name: session}).status_code) == ("Expires=20", 200)
    padding = "x" * (2**19 - 20)  # the key lies across two pieces of the search for it
    closed = smol.invoke({"a": padding, "requestType": "CLOSE"}, headers={name: session})
    assert closed.json() == {"result": f"Session {session} closed"}
    assert closed.headers["X-Amzn-SageMaker-Closed-Session-Id"] == session
    assert smol.invoke(prompt, headers={name: session}).status_code == 424


def test_metrics_count_tokens_and_cache_hits(smol):
    def by_name():
        return {key[0]: value for key, value in smol.metrics().items()}

    before, request = by_name(), {"inputs": " owl" * 300, "parameters": {"max_new_tokens": 7, "ignore_eos_token": True}}
    assert smol.invoke(request).text == smol.invoke(request).text
    grown = {name: value - before.get(name, 0) for name, value in by_name().items()}
    assert (grown["OutputTokens_sum"], grown["TimeToFirstToken_count"], grown["Response_2XX_total"]) == (14, 2, 2)
    assert (grown["PrefixCacheQueriedTokens_total"], grown["PrefixCacheHitTokens_total"]) == (600, 299)

    with smol.raw_request(
        "/invocations", {"inputs": "One", "stream": True, "parameters": {"min_new_tokens": 500, "max_new_tokens": 500}}
    ) as stream:
        stream.recv(1)
        assert (by_name()["RunningRequests"], by_name()["KVCacheUsage"] > 0) == (1, True)
    smol.invoke(request)
    assert [by_name()[name] for name in ("RunningRequests", "KVCacheUsage", "QueueDepth")] == [0, 0, 0]
