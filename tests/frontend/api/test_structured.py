"""Structured output and forced tool calls, in every dialect."""

import asyncio
import json
import re

import jsonschema
import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient

from tests.schemas import AGE, SCHEMAS, WORD, record
from tests.support import SMOL, Server, in_parallel, json_lines

PERSON = record(name=WORD, age=AGE)
CHAT = [{"role": "user", "content": "Tell me of Ada, who is 36. What is the weather in Oslo?"}]
CITY = record(city={"$ref": "#/$defs/city"}) | {"$defs": {"city": {"enum": ["Oslo", "Lima"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Of a city", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]


@pytest.fixture(scope="module")
def chats(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0).chat.completions


@pytest.fixture(scope="module")
def babbler(tiny_folder):
    with Server(tiny_folder) as server:
        yield server


def test_200_replies_of_a_random_model_to_20_schemas_all_validate(babbler):
    def sample(schema):
        body = {"prompt": "A", "n": 10, "seed": 0, "max_tokens": 400, "structured_outputs": {"json": schema}}
        choices = babbler.http.post("/v1/completions", json=body).json()["choices"]
        for choice in choices:
            jsonschema.validate(json.loads(choice["text"]), schema, format_checker=jsonschema.FormatChecker())
        return [choice["finish_reason"] for choice in choices]

    assert in_parallel(sample, SCHEMAS) == [["stop"] * 10] * 20


def texts_in_every_dialect(server, constraint):
    chat = {"messages": CHAT, "max_tokens": 99} | constraint
    prompt = {"inputs": "A", "parameters": {"max_new_tokens": 99} | constraint}
    return [
        server.http.post("/v1/completions", json={"prompt": "A", "ignore_eos": True} | chat).json()["choices"][0][
            "text"
        ],
        server.http.post("/v1/chat/completions", json=chat | {"min_tokens": 90}).json()["choices"][0]["message"][
            "content"
        ],
        server.invoke(chat).json()["choices"][0]["message"]["content"],
        server.invoke(prompt).json()["generated_text"],
        server.http.post("/generate", json=prompt).json()["generated_text"],
    ]


SPELLED = r'\{"ok": (true|false)\}'
OK = record(ok={"type": "boolean"})


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": OK}}}, SPELLED),
        ({"response_format": {"type": "json_object", "value": OK}}, SPELLED),
        ({"grammar": {"type": "json", "value": json.dumps(OK)}}, SPELLED),
        ({"grammar": {"type": "json_schema", "value": {"schema": OK}}}, SPELLED),
        ({"guided_json": OK}, SPELLED),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
        # Not \d: the grammar may know a newer Unicode, with more digits, than Python does.
        ({"grammar": {"type": "regex", "value": r"^[0-9]{2}/é🦉$"}}, "[0-9]{2}/é🦉"),
        ({"structured_outputs": {"regex": "(yes|no)\n"}}, "(yes|no)\n"),
        ({"structured_outputs": {"choice": ['a"b', "c|d\\", "é\n\x7f"]}}, r'a"b|c\|d\\|é\n\x7f'),
    ],
)
def test_every_spelling_in_every_dialect(babbler, constraint, pattern):
    for text in texts_in_every_dialect(babbler, constraint):
        assert re.fullmatch(pattern, text)


BAD = [
    ({"structured_outputs": {"regex": "(ab"}}, "structured_outputs.regex", "unclosed group"),
    ({"guided_json": {"type": "colour"}}, "guided_json", "colour"),
    ({"guided_json": "{"}, "guided_json", "cannot be compiled"),
    ({"guided_json": {"$ref": "file:///nowhere.json"}}, "guided_json", "cannot be compiled"),
    ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json", "cannot be compiled"),
    ({"guided_json": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "guided_json", "cannot be compiled"),
    ({"guided_regex": "a\\"}, "guided_regex", "ends inside an escape"),
    ({"guided_regex": "a" * 300_000}, "guided_regex", "the limit is"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "only one"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "needs json_schema.schema"),
    ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar", "is not supported"),
]


def test_a_bad_grammar_is_refused_with_its_reason_and_disturbs_nobody(smol, bystander):
    with bystander():
        for constraint, field, reason in BAD:
            ours = smol.http.post("/v1/completions", json={"prompt": "A", "stream": True} | constraint)
            assert (ours.status_code, ours.json()["error"]["param"], reason in ours.text) == (400, field, True), (
                ours.text
            )
            for path, status in (("/generate_stream", 422), ("/invocations", 424)):
                reply = smol.http.post(path, json={"inputs": "A", "parameters": constraint})
                assert (reply.status_code, field in reply.text, reason in reply.text) == (status, True, True)


def test_grammars_at_the_edge_of_what_can_be_compiled_end_no_worker(babbler):
    def complete(**fields):
        return babbler.http.post("/v1/completions", json={"prompt": "A", "seed": 0, "max_tokens": 50} | fields)

    links = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(5000)}
    assert complete(guided_json={"$ref": "#/$defs/0", "$defs": links | {"5000": AGE}}).status_code == 200
    assert "for each of 100 answers" in complete(guided_regex="a" * 3000, n=100).json()["error"]["message"]
    assert "the grammar failed" in complete(guided_regex=r"(\w{1,50}\s?){200}").json()["error"]["message"]
    assert babbler.metric("WorkerRestarts_total") == 0


def test_the_clients_own_ways(smol, chats):
    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        age: int = pydantic.Field(ge=0, le=120)

    assert isinstance(chats.parse(model=SMOL, messages=CHAT, response_format=Person).choices[0].message.parsed, Person)
    asked = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    reply = InferenceClient(smol.url).chat_completion(CHAT, response_format=asked)
    jsonschema.validate(json.loads(reply.choices[0].message.content), PERSON)


def test_a_required_call_whole_streamed_and_then_answered(smol, chats):
    asked = {"model": SMOL, "messages": CHAT, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    asked |= {"n": 4, "seed": 1}

    async def stream():
        async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="none") as client:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await client.chat.completions.create(stream=True, **asked):
                state.handle_chunk(chunk)
            return state.get_final_completion()

    whole = chats.create(**asked)
    for ours, streamed in zip(whole.choices, asyncio.run(stream()).choices, strict=True):
        ((call,), (twin,)) = ours.message.tool_calls, streamed.message.tool_calls
        assert (ours.finish_reason, streamed.finish_reason, ours.message.content) == ("tool_calls", "tool_calls", None)
        assert (call.function.name, call.function.arguments) == (twin.function.name, twin.function.arguments)
        jsonschema.validate(
            json.loads(call.function.arguments), CITY if call.function.name == "get_weather" else record()
        )
    assert len({choice.message.tool_calls[0].id for choice in whole.choices}) == 4

    history = [*CHAT, ours.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "4 degrees"}]
    ids = smol.http.post("/tokenize", json={"messages": history, "tools": TOOLS}).json()["tokens"]
    prompt = smol.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert f'"arguments": {call.function.arguments}' in prompt
    assert all(part in prompt for part in ("Of a city", "<tool_response>\n4 degrees"))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/invocations"])
def test_a_named_tool_and_tools_beside_a_response_format(babbler, path):
    def ask(**fields):
        return babbler.http.post(path, json={"messages": CHAT, "tools": TOOLS, "max_tokens": 200} | fields)

    (choice,) = ask(tool_choice={"type": "function", "function": {"name": "get_weather"}}).json()["choices"]
    jsonschema.validate(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]), CITY)
    assert choice["finish_reason"] in ("stop", "eos_token")
    assert "tool_choice: 'nap' is not among" in ask(tool_choice={"type": "function", "function": {"name": "nap"}}).text

    choices = ask(guided_json=OK, n=24, seed=0, parallel_tool_calls=False).json()["choices"]
    contents = {choice["message"]["content"] for choice in choices if "tool_calls" not in choice["message"]}
    assert contents == {'{"ok": true}', '{"ok": false}'}
    assert any(choice["finish_reason"] == "tool_calls" for choice in choices)


def test_required_calls_stream_on_djls_route(babbler):
    body = {"messages": CHAT, "tools": TOOLS, "tool_choice": "required", "seed": 3, "max_tokens": 500}
    choices = [line["choices"][0] for line in json_lines(babbler.invoke(body | {"stream": True}))]
    deltas = [delta for choice in choices for delta in choice["delta"].get("tool_calls", [])]
    calls = babbler.invoke(body).json()["choices"][0]["message"]["tool_calls"]
    assert {each["index"] for each in deltas} == set(range(len(calls))) != set()
    for index, call in enumerate(calls):
        assert (
            "".join(each["function"]["arguments"] for each in deltas if each["index"] == index)
            == call["function"]["arguments"]
        )
    assert choices[-1]["finish_reason"] == "tool_calls"
