"""A turn's grammar takes what models write, and whatever it takes reads as valid calls."""

import functools
import itertools
import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers

from djl_python.serving.text.grammars import Grammars
from protocol.chat.formats.calls import TOOL_FORMATS
from protocol.chat.formats.turn_reader import Markup
from protocol.errors import InvalidRequest
from protocol.wire.grammar import Grammar
from tests.chat_formats import CASES, EOS, TOOLS, read_answer, real_tokenizer, with_markers
from tests.schemas import AGE, SCHEMAS, WORD, record

OK = record(ok={"type": "boolean"})


@functools.cache
def byte_tokenizer(has_markers):
    """So few tokens that a random walk soon meets the one that closes a string."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return with_markers(backend, has_markers)


@functools.cache
def grammars_for(tokenizer):
    return Grammars(tokenizer, tokenizer.vocab_size, frozenset([tokenizer.id_of(EOS)]))


def begin(tokenizer, markup, tools, **fields):
    calls = tuple((name, json.dumps({"type": "object"} | schema)) for name, schema in tools.items())
    formats = {key: value for key, value in markup._asdict().items() if value and key != "tokens"}
    return grammars_for(tokenizer).compile(Grammar(field="tools", calls=calls, **formats, **fields), 1).copy()


def allowed(matcher, drafts=()):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.allowed(drafts), np.uint8), bitorder="little")).tolist()


def takes(matcher, ids):
    for token in ids:
        if not matcher.allowed()[token // 8] >> token % 8 & 1:
            return False
        matcher.advance(token)
    return True


def accepts(markup, text, has_markers=True, tools=TOOLS, **fields):
    tokenizer = byte_tokenizer(has_markers)
    return takes(begin(tokenizer, markup, tools, **fields), tokenizer.encode(text + EOS))


def walk(matcher, tokenizer, draw, ids=()):
    ids, ending = list(ids), tokenizer.id_of(EOS)
    favourites = {*tokenizer.encode("\"'\n}])<"), *tokenizer.special_ids}
    phrases = [tokenizer.encode(each) for each in ("```<｜tool▁call▁end｜><｜tool▁calls▁end｜>", "", "", "")]
    for _ in range(3000):
        options = allowed(matcher)
        assert options, (matcher.error, tokenizer.decode(ids))
        if ending in options and draw.random() < 0.7:
            return ids
        # Byte by byte, it would never spell a long ending.
        if (phrase := draw.choice(phrases)) and matcher.count_allowed(phrase) == len(phrase) and takes(matcher, phrase):
            ids += phrase
            continue
        options = [each for each in options if each != ending] or options
        token = draw.choice([each for each in options if each in favourites and draw.random() < 0.3] or options)
        if token != ending:
            matcher.advance(token)
            ids.append(token)
    pytest.fail(f"It does not end: {tokenizer.decode(ids)!r}")


@pytest.mark.parametrize("has_markers", [True, False])
def test_it_takes_what_models_write(has_markers):
    for markup, text, (_, content, calls) in CASES:
        tokenizer = real_tokenizer(has_markers)
        assert takes(begin(tokenizer, markup, TOOLS, allows_text=True), tokenizer.encode(text + EOS)), text
        assert accepts(markup, text, has_markers) == bool(calls and not content), text


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_every_call_that_it_takes_fits_its_schema(form):
    tools = {f"t{at}": record(v=each) | {"$defs": each.get("$defs", {})} for at, each in enumerate(SCHEMAS)}
    tools |= {f"u{at}": each for at, each in enumerate(SCHEMAS) if "properties" in each}
    draw, markup = random.Random(form), Markup(form)
    for has_markers, (name, schema) in itertools.product((True, False), tools.items()):
        tokenizer = byte_tokenizer(has_markers)
        ids = walk(begin(tokenizer, markup, {name: schema}), tokenizer, draw)
        _, text, calls, reason = read_answer(tokenizer, ids, markup, {name: schema}, is_bound=True)
        assert (text, reason) == ("", "tool_calls"), tokenizer.decode(ids)
        for _, arguments in calls:
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments)), tokenizer.decode(ids)


def test_with_auto_a_call_that_has_begun_can_only_become_a_valid_one():
    tools = {"edit": record(text=WORD, line=AGE), "edit_all": record()}
    for (markup, text, (_, _, expected)), has_markers in itertools.product(CASES, (True, False)):
        tokenizer, draw = byte_tokenizer(has_markers), random.Random(text)
        if expected and not markup.thought_format:
            matcher, start = begin(tokenizer, markup, tools, allows_text=True), text[: text.index("edit")]
            assert takes(matcher, tokenizer.encode(start))
            ids = walk(matcher, tokenizer, draw, tokenizer.encode(start))
            calls = read_answer(tokenizer, ids, markup, tools)[2]
            assert calls or not any(marker in start for marker in TOOL_FORMATS[markup.tool_format].markers)
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), tools[name])


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=edit>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("has_markers", [True, False])
def test_what_it_rules_out(has_markers):
    coder, opened = Markup("qwen3_coder"), Markup("qwen3_coder", "think", True)
    auto = functools.partial(accepts, has_markers=has_markers, allows_text=True)
    assert auto(coder, xml(line=1, text="a"))
    for text in (xml(line=1), xml(text="a", line="one"), xml(text="a", other=1), xml(text="a").replace("edit", "cut")):
        assert not auto(coder, text)
        assert not auto(opened, f"Hm.{text}")
        assert auto(opened, f"Hm.{text}</think>No.")
    assert not auto(coder, xml(text="a") * 2, allows_several_calls=False)
    assert not accepts(coder, " " * 20 + xml(text="a"), has_markers)


@pytest.mark.parametrize("has_markers", [True, False])
def test_a_schema_binds_only_what_follows_the_thought(has_markers):
    bound = functools.partial(accepts, has_markers=has_markers, tools={}, json_schema=json.dumps(OK))
    may, opened, harmony = Markup("", "think"), Markup("", "think", True), Markup("", "harmony")
    assert bound(may, '{"ok": true}')
    assert bound(may, '<think>Any {text</think>\n\n{"ok": true}')
    assert bound(opened, '{"ok": 1}\n</think>{"ok": true}')
    assert bound(
        harmony, '<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>{"ok": true}'
    )
    assert not bound(opened, '{"ok": true}')
    assert not bound(opened, "Hm.</think>Yes")
    for text in ('{"ok": true}', '{"name": "edit_all", "parameters": {}}'):  # they begin alike
        assert bound(Markup("llama3_json"), text, tools=TOOLS)


def test_masks_after_drafts_are_those_of_plain_decoding():
    tokenizer = real_tokenizer(True)
    answers = [(*case[:2], {"allows_text": True}) for case in CASES if case[0].thought_format == "think"]
    for markup, text, fields in [
        *answers,
        (Markup("hermes", "think"), '<think>a</think>{"ok": true}', {"json_schema": json.dumps(OK)}),
    ]:
        ids, plain, ahead = tokenizer.encode(text), *(begin(tokenizer, markup, TOOLS, **fields) for _ in range(2))
        for start in range(0, len(ids), 4):
            drafts = ids[start : start + 4]
            assert ahead.count_allowed([*drafts, tokenizer.id_of(EOS)]) == len(drafts)
            for count, token in enumerate(drafts, start=1):
                plain.advance(token)
                assert ahead.allowed(tuple(drafts[:count])) == plain.allowed()
            assert takes(ahead, drafts)
    matcher = begin(tokenizer, Markup("", "think", True), {}, json_schema=json.dumps(OK))
    assert matcher.count_allowed(tokenizer.encode("a</think>Yes")) == 2


@pytest.mark.parametrize(("form", "opening"), [("think", "<think>"), ("harmony", "<|channel|>analysis<|message|>")])
@pytest.mark.parametrize("has_markers", [True, False])
def test_a_budget_closes_the_thought_between_characters(form, opening, has_markers):
    tokenizer, markup = byte_tokenizer(has_markers), Markup("", form)
    for budget, kept in ((0, ""), (3, "ab🦉"), (7, "ab🦉c")):
        matcher, ids = begin(tokenizer, markup, {}, allows_text=True, thought_budget=budget), []
        for token in tokenizer.encode(f"{opening}ab🦉cdefghij"):
            if token not in allowed(matcher):
                break
            matcher.advance(token), ids.append(token)
        while len(options := allowed(matcher)) == 1:
            assert not matcher.count_allowed(options)
            matcher.advance(options[0]), ids.append(options[0])
        assert takes(matcher, answer := tokenizer.encode("Yes"))
        assert read_answer(tokenizer, ids + answer, markup, {})[:2] == (kept, "Yes")


UNENFORCEABLE = [
    {"type": "array", "uniqueItems": True},
    {"not": {"const": 1}},
    {"type": "string", "format": "colour"},
    {"type": "string", "pattern": "(?=a)a"},
    {"oneOf": [{"type": "string"}, {"minLength": 1}]},
    {"$ref": "file:///nowhere.json"},
    {"$ref": "#/properties/v"},
    {"type": "str", "maxLength": "many", "required": 7, "enum": {}},
    {"type": "array", "minItems": "few", "items": []},
    {"type": "integer", "minimum": 2, "maximum": 1},
]


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder", "gemma4", "lfm2"])
def test_no_keyword_refuses_a_tool_that_is_not_strict_or_loosens_another(form):
    tokenizer, draw = byte_tokenizer(True), random.Random(0)
    tools = {f"odd{at}": record(v=each) for at, each in enumerate(UNENFORCEABLE)} | {"sound": OK}
    matcher = functools.partial(begin, tokenizer, Markup(form), tools, lenient_tools=tuple(tools))
    head = TOOL_FORMATS[form].layouts[0].first_heads[0].replace("~", "").replace("$name", "sound")
    sound, ids = matcher(allows_several_calls=False), tokenizer.encode(head)
    assert takes(sound, ids)
    ((_, arguments),) = read_answer(tokenizer, walk(sound, tokenizer, draw, ids), Markup(form), tools)[2]
    jsonschema.validate(json.loads(arguments), OK)
    with pytest.raises(InvalidRequest, match=r"^tools: cannot be compiled"):
        begin(tokenizer, Markup(form), {"strict": record(v=UNENFORCEABLE[3])})
