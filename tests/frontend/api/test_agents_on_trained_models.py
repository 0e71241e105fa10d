"""The three clients' tool loops, and reasoning, on models that were trained for them."""

import json

import anthropic
import jsonschema
import ollama
import openai
import pytest

from tests.schemas import AGE, WORD, record
from tests.support import GRANITE, GRANITE_EXPERTS, SMOL_3B, Server

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION, RESULT = {"role": "user", "content": "What is the weather in Oslo?"}, "It is 47 degrees."
REPORT = record(city=WORD, degrees=AGE)
AS_REPORT = {"type": "json_schema", "json_schema": {"name": "report", "schema": REPORT}}


def serve(model):
    with Server(model, settings={"option.served_model_name": "m", "option.quantize": "int8"}) as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        yield server


@pytest.fixture(scope="module")
def granite():
    yield from serve(GRANITE)


def chat(server, messages, **fields):
    return server.openai.chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=600, extra_body=fields
    )


def chat_loop(server, **fields):
    message = (first := chat(server, [QUESTION], tools=TOOLS, **fields)).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(server, [QUESTION, message.to_dict(), result], tools=TOOLS, **fields)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32
    return second.choices[0].message


def test_openais_chat(granite):
    assert "47" in chat_loop(granite).content
    assert json.loads(chat_loop(granite, response_format=AS_REPORT).content) == {"city": "Oslo", "degrees": 47}
    both = chat(
        granite,
        [{"role": "user", "content": "What is the weather in Oslo and in Lima?"}],
        tools=TOOLS,
        tool_choice="required",
    )
    assert [json.loads(call.function.arguments)["city"] for call in both.choices[0].message.tool_calls] == [
        "Oslo",
        "Lima",
    ]


def test_openais_responses(granite):
    asked = {"model": "m", "tools": [{"type": "function"} | WEATHER], "temperature": 0}
    first = granite.openai.responses.create(**asked, input=[QUESTION])
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": RESULT}
    with granite.openai.responses.stream(**asked, input=[result], previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    assert "47" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 32


def test_anthropics_messages(granite):
    messages = anthropic.Anthropic(base_url=granite.url, api_key="none", max_retries=0).messages
    tools = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}]
    asked = {"model": "m", "max_tokens": 200, "tools": tools, "extra_body": {"temperature": 0}}
    with messages.stream(**asked, messages=[QUESTION]) as stream:
        (call,) = stream.get_final_message().content
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    assert call.input == {"city": "Oslo"}
    assert (
        "47"
        in messages.create(**asked, messages=[QUESTION, {"role": "assistant", "content": [call]}, result])
        .content[0]
        .text
    )


def test_ollamas_chat_and_filling_in(granite):
    client, options = ollama.Client(granite.url), {"temperature": 0, "num_predict": 60}
    first = client.chat("m", [QUESTION], tools=TOOLS, options=options).message
    assert first.tool_calls[0].function.arguments == {"city": "Oslo"}
    assert (
        "47"
        in client.chat(
            "m", [QUESTION, first, {"role": "tool", "content": RESULT}], tools=TOOLS, options=options
        ).message.content
    )
    assert (
        "a + b"
        in client.generate("m", "def add(a, b):\n    total = ", suffix="\n    return total\n", options=options).response
    )


@pytest.fixture
def other(model):
    yield from serve(model)


@pytest.mark.parametrize("model", [GRANITE_EXPERTS])
def test_a_template_that_shows_no_calls(other):
    assert "47" in chat_loop(other).content


@pytest.mark.parametrize("model", [SMOL_3B])
def test_a_model_that_reasons(other):
    greeting = [{"role": "user", "content": "Say hi."}]
    free, bound, off = (
        chat(other, greeting, **fields)
        for fields in (
            {},
            {"thinking_token_budget": 20, "guided_json": record(greeting=WORD)},
            {"reasoning_effort": "none"},
        )
    )
    thinking, direct = free.choices[0].message, off.choices[0].message
    assert ("Hello" in thinking.content, "think>" in thinking.reasoning + thinking.content) == (True, False)
    assert ("H" in direct.content, off.usage.completion_tokens_details.reasoning_tokens) == (True, 0)
    jsonschema.validate(json.loads(bound.choices[0].message.content), record(greeting=WORD))
    assert 18 <= bound.usage.completion_tokens_details.reasoning_tokens <= 20
    assert thinking.reasoning.startswith(bound.choices[0].message.reasoning)
    assert "47" in chat_loop(other, reasoning_effort="none").content
    assert "47" in chat_loop(other, reasoning_effort="high").reasoning  # then it calls the tool again
