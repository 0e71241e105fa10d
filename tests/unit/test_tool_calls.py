"""Tool calls in each model's own format, however the text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.errors import InvalidRequest
from protocol.text.chat import ChatTemplate, Conversation
from protocol.text.tool_calls import TOOL_FORMATS, ToolCallReader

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


def read(form, pieces, most=None):
    """The content and the calls, as a client adds them up from the deltas."""
    reader, content, calls = ToolCallReader(TOOL_FORMATS[form], ["note", "nap"], "seed", most=most), "", []
    for delta in (*map(reader.push, pieces), reader.finish()):
        content += delta.get("content", "")
        for call in delta.get("tool_calls", []):
            if "id" in call:
                assert call["index"] == len(calls)
                calls.append((call["function"]["name"], ""))
            calls[call["index"]] = calls[call["index"]][0], calls[call["index"]][1] + call["function"]["arguments"]
    assert (content, calls) == (reader.content, [tuple(call["function"].values()) for call in reader.calls])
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
    assert ChatTemplate(source=source, tool_call_parser=option).tool_format == form


def test_a_template_that_knows_tools_gets_them_and_arguments_as_objects():
    tools = [{"type": "function", "function": {"name": "nap", "parameters": {"default": None}}}]
    said = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "nap", "arguments": '{"for": 1}'}}],
    }
    conversation = Conversation.read({"messages": [said], "tools": tools})
    template = ChatTemplate(source="{{ [tools, messages[0].tool_calls[0].function.arguments] | tojson }}")
    assert json.loads(template.render(conversation)) == [tools, {"for": 1}]
    with pytest.raises(InvalidRequest, match=r"option\.tool_call_parser"):
        conversation.plan(template.tool_format, None)
