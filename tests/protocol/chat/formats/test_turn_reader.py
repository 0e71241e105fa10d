"""Thoughts and calls in each model's own format, however the text is cut."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.chat.answer import AnswerPlan, AnswerReader, Close, Open
from protocol.chat.formats.call_writer import write_calls
from protocol.chat.formats.calls import TOOL_FORMATS
from protocol.chat.formats.schemas import type_of
from protocol.chat.formats.thoughts import THOUGHT_FORMATS
from protocol.chat.formats.turn_reader import Markup
from protocol.chat.tools import Function, ToolUse
from tests.chat_formats import ALL, CASES, EDIT, TOOLS, read_answer, real_tokenizer

USE = ToolUse({name: Function(name=name, parameters=schema) for name, schema in TOOLS.items()})


def read(markup, text, has_markers=True, tools=TOOLS, **options):
    tokenizer = real_tokenizer(has_markers)
    return read_answer(tokenizer, tokenizer.encode(text), markup, tools, **options)


def test_every_format_has_a_case():
    assert {markup.tool_format for markup, *_ in CASES} == set(TOOL_FORMATS)
    assert {markup.thought_format for markup, *_ in CASES} == {"", *THOUGHT_FORMATS}


def test_what_models_write_with_markers_as_tokens_and_as_text():
    for (markup, text, meaning), has_markers, at_once in itertools.product(CASES, *[(True, False)] * 2):
        reason = "tool_calls" if meaning[2] else "eos_token"
        assert read(markup, text, has_markers, at_once=at_once) == (*meaning, reason), (text, has_markers, at_once)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f'<tool_call>{{"arguments": {EDIT[1]}, "name": "edit"}}</tool_call> Done.', "Done.", [EDIT]),
        ('<tool_call>\n{"name": "edit_all"}\n</tool_call>\n', "", [ALL]),
        ('<tool_call>{"name": "edit_all", "arguments": "{}"}</tool_call>', "", [ALL]),
        *((text, text, []) for text in ('<tool_call>{"name": "other", "arguments": {}}', "<tool_call>{x}", "a <tool_")),
    ],
)
def test_what_only_a_model_with_no_grammar_writes(text, content, calls):
    assert read(Markup("hermes"), text)[1:3] == (content, calls)


def test_the_letters_of_a_marker_that_is_a_token_are_text():
    markup, text = Markup("hermes", "think"), f'<think>a</think><tool_call>{{"name": "edit", "arguments": {EDIT[1]}}}'
    assert read_answer(real_tokenizer(True), real_tokenizer(False).encode(text), markup, TOOLS)[:3] == ("", text, [])


def test_an_answer_that_is_cut_anywhere_never_passes_for_a_whole_one():
    tokenizer = real_tokenizer(True)
    for markup, text, (_, _, calls) in CASES:
        ids, plan = tokenizer.encode(text), AnswerPlan(markup.with_tokens(tokenizer.control), USE)
        for count in range(len(ids) if calls else 0):
            reader = AnswerReader(plan, "")
            events = [each for token in ids[:count] for each in reader.push(tokenizer.decode([token]), None, token)]
            *events, end = events + reader.push("", "length")
            closed = [each for each in events if isinstance(each, Close) and each.block.kind == "call"]
            for close, call in zip(closed, calls, strict=False):
                arguments = "".join(each.text for each in events if hasattr(each, "text") and each.block == close.block)
                assert call[1].startswith(arguments), (text, count)
                assert (arguments == call[1]) == close.is_whole, (text, count)
            assert end.reason == "length"
    assert read(Markup("", "think"), "<think>Hm. So", finish_reason="length") == ("Hm. So", "", [], "length")


TEXTS = st.text(st.sampled_from([*"a7 \n\t\"'\\{}[](),:=<>é🦉"]), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)
KEYS = st.sampled_from(["a", "file-path", "-n", "7", "True", "a key", "é"])


@settings(max_examples=300)
@given(st.sampled_from(list(TOOL_FORMATS)), st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=2))
def test_what_is_written_is_read_back(form, arguments):
    calls = [(f"tool{index}", each) for index, each in enumerate(arguments)]
    tools = {
        name: {"properties": {key: {"type": type_of(value)} for key, value in each.items()}} for name, each in calls
    }
    _, text, found, _ = read(Markup(form), write_calls(TOOL_FORMATS[form], calls), tools=tools)
    assert (text, [(name, json.loads(each)) for name, each in found]) == ("", calls)


@settings(max_examples=300)
@given(st.sampled_from(CASES), st.data())
def test_any_text_reads_the_same_in_pieces_and_its_blocks_never_interleave(case, data):
    markup, parts = case[0], re.findall(r"<[^<>]*>|\w+|.", case[1], re.DOTALL)
    runs = st.tuples(st.integers(0, len(parts)), st.integers(1, 40))
    text = "".join("".join(parts[start : start + count]) for start, count in data.draw(st.lists(runs, max_size=5)))
    for has_markers in (True, False):
        thought, content, calls, _ = whole = read(markup, text, has_markers, at_once=True)
        assert read(markup, text, has_markers) == whole
        assert calls or markup.thought_format or (thought, content) == ("", text)

    reader = AnswerReader(AnswerPlan(markup, USE, thought_fields=("thought",)), "")
    events = [*(event for character in text for event in reader.push(character)), *reader.push("", "eos_token")]
    assert re.fullmatch("S(OD*C)*E", "".join(type(event).__name__[0] for event in events))
    assert all(
        isinstance(event, Open) or event.block == before.block for before, event in itertools.pairwise(events[1:-1])
    )
    ids = [event.block.id for event in events if isinstance(event, Open) and event.block.kind == "call"]
    assert len(set(ids)) == len(ids) == len(calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"$ref": "#/$defs/count"}]}, "7", 7),
        ({"enum": ["7", "true"]}, "true", "true"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_the_type_of_a_tagged_value(schema, text, value):
    tools = {"f": {"properties": {"v": schema}, "$defs": {"count": {"type": "integer"}}}}
    ((_, arguments),) = read(
        Markup("qwen3_coder"), f"<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>", tools=tools
    )[2]
    assert json.loads(arguments) == {"v": value}
