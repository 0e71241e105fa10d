"""OpenAI's Responses API, through its own client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.scripted import ARGUMENTS, CALL, CONTEXT, EDIT, OTHER_KEY, THOUGHT, call_of, holding, named_events, say, user
from tests.support import wait_until

FUNCTION = {"type": "function", "name": "edit", "parameters": EDIT}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def responses(scripted):
    return scripted.openai.responses


def create(responses, script="", **fields):
    return responses.create(**{"model": "scripted", "input": say(script)} | fields)


def count(responses, **fields):
    return responses.input_tokens.count(model="scripted", **fields).input_tokens


def test_a_stream_is_valid_in_order_and_adds_up_to_the_stored_response(scripted, responses):
    asked = {"model": "scripted", "input": say(f"{THOUGHT}So.\n\n{CALL}"), "tools": [FUNCTION], "top_logprobs": 1}
    with responses.stream(**asked) as stream:
        thought, message, call = stream.get_final_response().output
    assert (thought.content[0].text, message.content[0].text, json.loads(call.arguments)) == (
        "Hm, é🦉.",
        "So.",
        ARGUMENTS,
    )

    text = scripted.http.post("/v1/responses", json=asked | {"stream": True}).text
    events = named_events(text)
    assert [EVENT.validate_python(each).sequence_number for each in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == final["output"]
    for item, expected in zip(final["output"], ("Hm, é🦉.", "So.", call.arguments), strict=True):
        assert "".join(each.get("delta", "") for each in events if each.get("item_id") == item["id"]) == expected
    assert final["output"][1]["content"][0]["logprobs"][-1]["token"] == "."
    assert scripted.http.get(f"/v1/responses/{final['id']}").json() == final
    assert Response.model_validate(final).usage.output_tokens_details.reasoning_tokens > 3
    assert scripted.http.get(f"/v1/responses/{final['id']}?stream=true").text == text
    assert (
        named_events(scripted.http.get(f"/v1/responses/{final['id']}?stream=true&starting_after=4").text) == events[5:]
    )


def test_every_way_to_send_the_history_gives_the_same_prompt(responses):
    first = create(
        responses,
        THOUGHT + CALL,
        tools=[FUNCTION],
        instructions="Not inherited.",
        include=["reasoning.encrypted_content"],
    )
    start, (thought, call) = user(THOUGHT + CALL), (each.to_dict() for each in first.output)
    result = [{"type": "function_call_output", "call_id": call["call_id"], "output": say("</think>Done.")}]
    bare_call = {key: call[key] for key in ("type", "call_id", "name", "arguments")}
    ways = [
        {"previous_response_id": first.id, "input": result},
        {"input": [*start, thought, call, *result]},
        {
            "input": [
                *start,
                {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]},
                bare_call,
                *result,
            ]
        },
        {"input": [*start, *({"type": "item_reference", "id": each.id} for each in first.output), *result]},
    ]
    second = create(responses, tools=[FUNCTION], **ways[0])
    assert (second.output_text, second.previous_response_id) == ("Done.", first.id)
    assert [count(responses, tools=[FUNCTION], **each) for each in ways] == [second.usage.input_tokens] * 4
    assert count(responses, tools=[FUNCTION], input=[*start, call, *result]) < second.usage.input_tokens
    items = list(responses.input_items.list(second.id, limit=3, order="asc"))
    assert [each.type for each in items] == ["message", "reasoning", "function_call", "function_call_output"]


def test_what_codex_sends(scripted, responses):
    """Instructions beside a developer message, which this template raises on, and tools of every kind."""
    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    tools = [
        {"type": "web_search"},
        patch,
        {"type": "namespace", "name": "mcp__files__", "description": "", "tools": [FUNCTION]},
    ]
    script = THOUGHT + call_of("apply_patch", input='a "b"\n') + "\n" + call_of("mcp__files__edit", **ARGUMENTS)
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        *user(script),
        {"type": "web_search_call"},
    ]
    asked = {
        "model": "scripted",
        "instructions": "You code.",
        "store": False,
        "reasoning": None,
        "prompt_cache_key": "a",
    }
    with responses.stream(**asked, input=items, tools=tools) as stream:
        reply = stream.get_final_response()
    _, custom, function = reply.output
    assert (custom.type, custom.input, function.namespace, function.name) == (
        "custom_tool_call",
        'a "b"\n',
        "mcp__files__",
        "edit",
    )
    assert "'web_search' are left out" in scripted.log

    results = [
        {"type": f"{each.type}_output", "call_id": each.call_id, "output": say("</think>Done.")}
        for each in (custom, function)
    ]
    history = [
        {"type": "additional_tools", "role": "developer", "tools": tools},
        *items,
        *(each.to_dict() for each in reply.output),
        *results,
    ]
    after = responses.create(**asked, input=history)
    assert after.output_text == "Done."
    assert after.usage.input_tokens_details.cached_tokens >= reply.usage.total_tokens - 32
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(reply.id)


def test_a_typed_result_and_a_forced_tool(responses):
    class Verdict(pydantic.BaseModel):
        ok: bool

    assert responses.parse(model="scripted", input=say('a</think>{"ok": true}'), text_format=Verdict).output_parsed.ok
    tools, only = [FUNCTION, {"type": "function", "name": "nap"}], {"type": "function", "name": "nap"}
    for choice in (only, {"type": "allowed_tools", "mode": "required", "tools": [only]}):
        reply = create(responses, f"</think>{CALL}", tools=tools, tool_choice=choice, parallel_tool_calls=False)
        assert [each.name for each in reply.output] == ["nap"]


def test_a_stored_response_is_private_to_its_key_and_can_be_deleted(scripted, responses):
    stored = create(responses, "</think>Secret.")
    other = scripted.openai.with_options(api_key=OTHER_KEY).responses

    def assert_unknown(client):
        for ask in (client.retrieve, client.delete, client.cancel, client.input_items.list):
            with pytest.raises(openai.NotFoundError):
                ask(stored.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            create(client, previous_response_id=stored.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match=r"input\.0: refers to"):
            create(client, input=[{"type": "item_reference", "id": stored.output[0].id}])

    assert_unknown(other)
    assert responses.retrieve(stored.id).output_text == "Secret."
    responses.delete(stored.id)
    assert_unknown(responses)


def test_a_background_response_outlasts_its_client_and_can_be_cancelled(scripted, responses):
    with holding(scripted):
        with create(responses, "</think>One⏸ two", background=True, stream=True) as stream:
            left = next(stream).response
            next(each for each in stream if each.type == "response.output_text.delta")
        unwanted = create(responses, "⏸", background=True)
        assert (left.status, unwanted.status, responses.retrieve(left.id).status) == ("queued", "queued", "in_progress")
        assert responses.cancel(unwanted.id).status == "cancelled"
        with pytest.raises(openai.BadRequestError, match="has not ended"):
            create(responses, previous_response_id=left.id)
    with responses.stream(response_id=left.id, starting_after=3) as stream:
        assert stream.get_final_response().output_text == "One two"
    wait_until(scripted.is_at_rest)


def test_truncation_drops_the_oldest_items(responses):
    items = [{"role": role, "content": "word " * 500} for role in ("user", "assistant") * 8] + user("</think>Yes.")
    reply = create(responses, input=items, instructions="Stay.", truncation="auto")
    assert reply.output_text == "Yes."
    assert CONTEXT - 1100 < reply.usage.input_tokens < CONTEXT - 500


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}, "input.0.content.0"),
        ({"tools": [{"type": "function"}]}, "tools.0.name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"conversation": "a"}, "conversation"),
        ({"background": True, "store": False}, "background"),
    ],
)
def test_errors_name_their_field(scripted, fields, param):
    reply = scripted.http.post("/v1/responses", json={"input": "a"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
