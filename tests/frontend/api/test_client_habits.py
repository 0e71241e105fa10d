"""JSON as chat front ends, gateways and OpenAI's own types really send it."""

import json

import openai
import pytest

from tests.support import SMOL

QUESTION = {"role": "user", "content": "Name a fruit."}
CHAT = {"messages": [QUESTION], "max_tokens": 6}
CHAT_PATHS = "/v1/chat/completions", "/invocations"
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {}, "additionalProperties": False}}}
    for name in ("left", "right", "up")
]


def answer(server, path, **fields):
    reply = server.http.post(path, content=json.dumps(CHAT | fields))
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]


def prompt_of(server, messages, **fields):
    reply = server.http.post("/tokenize", content=json.dumps({"messages": messages} | fields))
    assert reply.status_code == 200, reply.text
    return server.http.post("/detokenize", json={"tokens": reply.json()["tokens"]}).json()["prompt"]


@pytest.mark.parametrize("path", CHAT_PATHS)
def test_settings_that_front_ends_switch_off_with_a_value(smol, path):
    greedy = answer(smol, path, temperature=0)
    assert answer(smol, path, temperature=2, top_p=0) == greedy
    assert answer(smol, path, temperature=0, stop="") == answer(smol, path, temperature=0, stop=["", "zzz"]) == greedy
    for name in ("max_tokens", "max_completion_tokens"):
        assert len(answer(smol, path, guided_regex="(a1){20}", **{name: -1})["content"]) == 40


def test_the_same_settings_for_a_prompt_but_not_on_tgis_routes(smol):
    off = {"top_p": 0, "stop": "", "guided_regex": "(a1){20}"}
    completion = smol.http.post("/v1/completions", json={"prompt": "A", "max_tokens": -1} | off).json()
    assert completion["choices"][0]["text"] == "a1" * 20
    assert smol.invoke({"inputs": "A", "parameters": off | {"max_new_tokens": -1}}).json() == {
        "generated_text": "a1" * 20
    }
    for name, value in (("top_p", 0), ("stop", [""]), ("max_new_tokens", -1)):
        reply = smol.http.post("/generate", json={"inputs": "A", "parameters": {name: value}})
        assert (reply.status_code, name in reply.text) == (422, True)


def test_half_an_emoji_becomes_the_replacement_character(smol):
    assert "cut \ufffd, \ufffd🦉\\ud83d" in prompt_of(
        smol, [{"role": "user", "content": "cut \ud83d, \udd89🦉\\ud83d"}]
    )
    body = json.dumps({"inputs": "cut \ud83d", "parameters": {"max_new_tokens": 1, "return_full_text": True}})
    for path in ("/generate", "/invocations"):
        assert smol.http.post(path, content=body).json()["generated_text"].startswith("cut \ufffd")


def call(arguments):
    return {"tool_calls": [{"id": "1", "type": "function", "function": {"name": "left", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        ({"content": [{"type": "refusal", "refusal": "No."}]}, {"content": "No."}),
        ({"content": None, "refusal": "No."}, {"content": "No."}),
        ({"content": "A", "refusal": None, "annotations": [], "audio": {"id": "1"}, "name": "b"}, {"content": "A"}),
        ({"content": "A", "tool_calls": None, "function_call": None, "reasoning_content": "Hm"}, {"content": "A"}),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "output_text", "text": "A"}]}, {"content": "A"}),
        ({"function_call": {"name": "left", "arguments": '{"a": 1}'}}, call('{"a": 1}')),
        (
            {"tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "left", "input": "x"}}]},
            call('{"input": "x"}'),
        ),
        (call(""), call("{}")),
        ({"role": "function", "name": "left", "content": "A"}, {"role": "tool", "content": "A"}),
    ],
)
def test_a_history_in_any_of_openais_forms(smol, sent, plain):
    ours, expected = ([QUESTION, {"role": "assistant"} | message, QUESTION] for message in (sent, plain))
    assert prompt_of(smol, ours, tools=TOOLS) == prompt_of(smol, expected, tools=TOOLS)


@pytest.mark.parametrize("path", CHAT_PATHS)
def test_allowed_tools(smol, path):
    def choice(mode, name):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    for name in ("right", "up"):
        called = answer(smol, path, max_tokens=30, parallel_tool_calls=False, **choice("required", name))
        assert [each["function"]["name"] for each in called["tool_calls"]] == [name]
    assert answer(smol, path, **choice("auto", "up"))["role"] == "assistant"
    assert prompt_of(smol, [QUESTION], **choice("auto", "up")) == prompt_of(smol, [QUESTION], tools=TOOLS)
    assert "tool_choice: 'down' is not among" in smol.http.post(path, json=CHAT | choice("auto", "down")).text


def test_thousands_of_labels_or_properties(smol):
    labels = [f"label_{number}" for number in range(2100)]
    assert answer(smol, CHAT_PATHS[0], guided_choice=labels, max_tokens=20)["content"] in labels
    schema = {
        "properties": {name: {"const": 1} for name in labels},
        "required": labels[-1:],
        "additionalProperties": False,
    }
    assert answer(smol, CHAT_PATHS[0], guided_json=schema | {"type": "object"})["content"].startswith('{"')


@pytest.mark.parametrize(
    "fields",
    [{"max_tokens": 9000}, *({"messages": [{"role": "user", "content": " cat" * count}]} for count in (9000, 90_000))],
)
def test_an_overflow_has_the_words_that_gateways_look_for(smol, fields):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none")
    with client, pytest.raises(openai.BadRequestError, match="This model's maximum context length is 8192 tokens"):
        client.chat.completions.create(model=SMOL, **CHAT | fields)


MISTAKES = [
    ({"messages": None}, "messages: is required"),
    ({"messages": []}, "messages: needs 1 or more entries"),
    ({"messages": "Hi"}, "messages: must be a list, got 'Hi'"),
    ({"messages": [3]}, "messages.0: must be an object, got 3"),
    (
        {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
        "messages.0.content: a part of type 'input_audio' cannot be read; send text or an image_url",
    ),
    ({"temperature": 2.5}, "temperature: must be at most 2, got 2.5"),
    ({"n": 1.5}, "n: must be an integer, got 1.5"),
    ({"stream": "perhaps"}, "stream: must be true or false, got 'perhaps'"),
    ({"stop": [1]}, "stop.0: must be a string, got 1"),
    ({"logit_bias": {"cat": 1}}, "logit_bias: each key must be an integer, got 'cat'"),
    ({"logit_bias": {"5": 101}}, "logit_bias.5: must be at most 100, got 101"),
    ({"guided_json": 3}, "guided_json: must be an object or a string, got 3"),
    ({"guided_grammar": "a"}, "guided_grammar: is not supported, got 'a'"),
    ({"tool_choice": "some"}, "tool_choice: must be 'none', 'auto' or 'required', got 'some'"),
    ({"tool_choice": {"type": "function"}}, "tool_choice.function: is required"),
    ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}, "tool_choice.allowed_tools.tools: is required"),
    ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type: must be 'function', got 'custom'"),
]


def test_validation_errors_are_sentences_that_name_the_field(smol):
    errors = [smol.http.post(CHAT_PATHS[0], json=CHAT | fields).json()["error"] for fields, _ in MISTAKES]
    assert [error["message"] for error in errors] == [message for _, message in MISTAKES]
    assert [error["param"] for error in errors] == [message.partition(":")[0] for _, message in MISTAKES]
