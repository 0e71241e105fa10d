"""Anthropic's Messages API, through its own client."""

import anthropic
import pydantic
import pytest

from tests.scripted import ARGUMENTS, CALL, EDIT, KEY, THOUGHT, named_events, say, user

TOOLS = [
    {"name": "edit", "description": "Edits", "input_schema": EDIT},
    {"type": "web_search_20250305", "name": "web_search"},
]
ASKED = {"model": "claude-sonnet-4-5", "max_tokens": 200}
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 100}}


def both(server, **fields):
    """The whole message, which the stream must add up to."""

    def said(message):
        blocks = [each.to_dict() for each in message.content]
        plain = [{key: value for key, value in each.items() if key not in ("id", "parsed_output")} for each in blocks]
        return plain, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    whole = server.anthropic.messages.create(**ASKED | fields)
    with server.anthropic.messages.stream(**ASKED | fields) as stream:
        assert said(stream.get_final_message()) == said(whole)
    return whole


def count(server, **fields):
    return server.anthropic.messages.count_tokens(model="scripted", **fields).input_tokens


def test_a_tool_loop_with_thoughts(scripted):
    messages = user(f"{THOUGHT}So.\n\n{CALL}")
    first = both(scripted, messages=messages, tools=TOOLS, system="Be brief.", **THINKS)
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.name, call.input) == ("Hm, é🦉.", "So.", "edit", ARGUMENTS)
    assert (first.stop_reason, first.model, bool(thought.signature)) == ("tool_use", "scripted", True)
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert count(scripted, messages=messages, tools=TOOLS, system="Be brief.", **THINKS) == prompt

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    content = [{"type": "text", "text": say("</think>Done.")}, image]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": True}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = both(scripted, messages=messages, tools=TOOLS, system="Be brief.", **THINKS)
    assert (second.content[0].text, second.stop_reason) == ("Done.", "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt


def test_an_omitted_thought_comes_back_in_its_signature(scripted):
    def prompt_tokens(**display):
        thinking = {"type": "adaptive", **display}
        first = both(scripted, messages=(messages := user(THOUGHT + CALL)), tools=TOOLS, thinking=thinking)
        result = {"type": "tool_result", "tool_use_id": first.content[1].id}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        return first.content[0].thinking, count(scripted, messages=messages, tools=TOOLS, thinking=thinking)

    (shown, tokens), (omitted, same) = prompt_tokens(), prompt_tokens(display="omitted")
    assert (shown, omitted, same) == ("Hm, é🦉.", "", tokens)


def test_how_a_message_ends(scripted):
    def ending(script, **fields):
        message = both(scripted, **{"messages": user(script)} | fields)
        return (
            [getattr(each, "text", each.type) for each in message.content],
            message.stop_reason,
            message.stop_sequence,
        )

    assert ending("") == ([""], "end_turn", None)
    assert ending("</think>", **THINKS) == ([""], "end_turn", None)
    assert ending("One two. Three", stop_sequences=["Three", "o."]) == (["One tw"], "stop_sequence", "o.")
    assert ending("One two", max_tokens=1) == (["One"], "max_tokens", None)
    assert ending(CALL, tools=TOOLS, tool_choice={"type": "tool", "name": "edit"}) == (["tool_use"], "tool_use", None)
    full = [{"role": "user", "content": "word " * 3950}]
    assert ending("", messages=full, extra_body={"ignore_eos": True, "seed": 0})[1] == "model_context_window_exceeded"


def test_a_last_turn_of_the_assistant_is_continued(scripted):
    begun = [*user(" two"), {"role": "assistant", "content": "One"}]
    assert both(scripted, messages=begun).content[0].text == " two"
    assert count(scripted, messages=begun) < count(scripted, messages=begun[:1]) + 3  # no new turn begins


def test_structured_output(scripted):
    class Verdict(pydantic.BaseModel):
        ok: bool

    assert isinstance(
        scripted.anthropic.messages.parse(**ASKED, messages=user("No."), output_format=Verdict).parsed_output, Verdict
    )


def test_the_stream_is_in_order(scripted):
    body = ASKED | THINKS | {"messages": user("So</think>Yes"), "stream": True}
    events = named_events(scripted.http.post("/v1/messages?beta=true", json=body).text)
    assert [each.get("delta", {}).get("type", each["type"]) for each in events if each["type"] != "ping"] == [
        *("message_start", "content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop", "message_delta", "message_stop"),
    ]
    assert events[-2]["usage"]["output_tokens_details"] == {"thinking_tokens": 1}


def test_either_header_may_hold_the_key(scripted):
    def create(**keys):
        client = anthropic.Anthropic(base_url=scripted.url, max_retries=0, **keys)
        return client.messages.create(**ASKED, messages=user("Yes")).content[0].text

    assert create(auth_token=KEY) == create(api_key=KEY) == "Yes"
    both_headers = {"authorization": "Bearer none", "x-api-key": KEY}
    assert scripted.http.get("/v1/models", headers=both_headers).status_code == 200
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        create(api_key="wrong")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": None}, "max_tokens: is required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role: "),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages.0.content.0: "),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "a"}}]}]},
            "messages.0.content.0: this model takes no images",
        ),
        ({"tools": [{"name": "a b"}]}, "tools.0.name: "),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice: "),
        ({"stop_sequences": ["a"] * 99}, "stop_sequences: "),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}},
            "output_config.format: ",
        ),
        ({"model": "other"}, "Model not found: other"),
    ],
)
def test_errors_name_their_field(scripted, fields, message):
    reply = scripted.http.post("/v1/messages", json=ASKED | {"messages": user("")} | fields)
    expected = (404, "not_found_error") if "model" in fields else (400, "invalid_request_error")
    assert (reply.status_code, reply.json()["error"]["type"]) == expected
    assert reply.json()["error"]["message"].startswith(message)
