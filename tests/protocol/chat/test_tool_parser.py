"""Tool calls in each model's own format, however the text is cut."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.chat.answer import AnswerReader, Open
from protocol.chat.conversation import Conversation
from protocol.chat.openai import render_choice
from protocol.chat.template import render_prompt
from protocol.chat.tool_parser import TOOL_FORMATS, find_format
from protocol.chat.tools import ToolUse
from protocol.errors import InvalidRequest
from protocol.wire.model_info import ChatTemplate, ModelInfo

ARGUMENTS = '{"text": "a } \\" </tool_call> [TOOL_CALLS]", "deep": {"list": [1, {}]}}'
CALL = f'{{"name": "note", "arguments": {ARGUMENTS}}}'
NOTE, NAP = ("note", ARGUMENTS), ("nap", "{}")
CASES = [
    ("hermes", f"<tool_call>\n{CALL}\n</tool_call>", "", [NOTE]),
    (
        "hermes",
        f'Let me see.\n<tool_call>{CALL}</tool_call>\n<tool_call>{{"name": "nap"}}</tool_call>\n',
        "Let me see.",
        [NOTE, NAP],
    ),
    ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "note"}}</tool_call> Done.', "Done.", [NOTE]),
    ("hermes", '<tool_call>{"name": "note", "arguments": {"te', "", [("note", '{"te')]),
    ("hermes", '<tool_call>{"name": "nap", "arguments": {}</tool_call>', "", [NAP]),
    ("llama3_json", CALL.replace('"arguments"', '"parameters"'), "", [NOTE]),
    (
        "llama3_json",
        f'<|python_tag|>{CALL}; {{"type": "function", "name": "nap", "parameters": {{}}}}',
        "",
        [NOTE, NAP],
    ),
    ("mistral", f'[TOOL_CALLS] [{CALL}, {{"name": "nap", "arguments": {{}}, "id": "abcdefghi"}}]', "", [NOTE, NAP]),
    ("mistral", f"Sure.[TOOL_CALLS]note[ARGS]{ARGUMENTS}[TOOL_CALLS]nap{{}}", "Sure.", [NOTE, NAP]),
    *(
        (form, text, text, [])
        for form in TOOL_FORMATS
        for text in (
            "a < b [1] <tool_",
            ' {"name": "Ada", "arguments": {}} ',
            '[{"name": 1}, 2]\n',
            "<tool_call>{oops}</tool_call> [TOOL_CALLS]oops[ARGS]{}",
            '<tool_call>{"name": "no',
            "[TOOL_CALLS] ",
        )
    ),
]


def events_of(form, pieces, most=None):
    reader = AnswerReader(ToolUse(TOOL_FORMATS[form], ["note", "nap"], None, most=most), "seed")
    return [*map(reader.push, pieces), reader.push("", "eos_token")]


def read(form, pieces, most=None):
    """The content and the calls, as a client adds them up from the deltas."""
    steps, content, calls = events_of(form, pieces, most), "", []
    for delta in (render_choice(events, is_streamed=True)["delta"] for events in steps):
        content += delta.get("content", "")
        for call in delta.get("tool_calls", []):
            if "id" in call:
                assert call["index"] == len(calls)
                calls.append((call["function"]["name"], ""))
            calls[call["index"]] = calls[call["index"]][0], calls[call["index"]][1] + call["function"]["arguments"]
    whole = render_choice([event for events in steps for event in events], is_streamed=False)
    said = (
        whole["message"]["content"],
        [tuple(each["function"].values()) for each in whole["message"].get("tool_calls", [])],
    )
    assert said == (content or (None if calls else ""), calls)
    assert whole["finish_reason"] == ("tool_calls" if calls else "eos_token")
    return content, calls


@pytest.mark.parametrize(("form", "text", "content", "calls"), CASES)
def test_whole_and_character_by_character(form, text, content, calls):
    assert read(form, [text]) == read(form, text) == (content, calls)
    assert read(form, text, most=1) == (content, calls[:1])


PARTS = [CALL, "note", "{}", *'{}[]"\\ ,x<', *(marker for form in TOOL_FORMATS.values() for marker in form.markers)]


@given(st.sampled_from(list(TOOL_FORMATS)), st.lists(st.sampled_from(PARTS)))
def test_any_text_reads_the_same_in_pieces_and_is_kept_if_it_has_no_call(form, pieces):
    content, calls = read(form, pieces)
    assert (content, calls) == read(form, "".join(pieces))
    assert calls or content == "".join(pieces)


@given(st.sampled_from(list(TOOL_FORMATS)), st.lists(st.sampled_from(PARTS)))
def test_blocks_open_and_close_in_turn_between_a_start_and_an_end(form, pieces):
    events = [event for step in events_of(form, pieces) for event in step]
    assert re.fullmatch("S(OD*C)*E", "".join(type(event).__name__[0] for event in events))
    for before, event in itertools.pairwise(events[1:-1]):
        assert isinstance(event, Open) or event.block == before.block
    ids = [event.block.id for event in events if isinstance(event, Open) and event.block.kind == "call"]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(
    ("source", "option", "form"),
    [
        ("{{ tools }}<tool_call>", None, "hermes"),
        ("{{ tools }}[TOOL_CALLS]", None, "mistral"),
        ("{{ tools }}<|start_header_id|>", None, "llama3_json"),
        ("{{ messages }}", None, "hermes"),
        ("{{ tools }}<tool_call><function=", None, None),
        ("{{ tools }}", "mistral", "mistral"),
    ],
)
def test_the_format_comes_from_the_template(source, option, form):
    assert find_format(ChatTemplate(source=source, tool_call_parser=option)) == TOOL_FORMATS.get(form)


def test_a_template_that_knows_tools_gets_them_and_arguments_as_objects():
    tools = [{"type": "function", "function": {"name": "nap", "parameters": {"default": None}}}]
    said = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "nap", "arguments": '{"for": 1}'}}],
    }
    conversation = Conversation.read({"messages": [said], "tools": tools})
    template = ChatTemplate(source="{{ [tools, messages[0].tool_calls[0].function.arguments] | tojson }}")
    assert json.loads(
        render_prompt(ModelInfo(max_model_len=99, vocab_size=9, chat_template=template), conversation)
    ) == [tools, {"for": 1}]
    with pytest.raises(InvalidRequest, match=r"option\.tool_call_parser"):
        conversation.plan(find_format(template), None)
