"""The reader and the writer of large JSON, against the standard library's, with runs and parts of a few bytes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.config.settings import JsonLimits
from protocol.errors import InvalidRequest
from protocol.json import reader as json_reader
from protocol.json import writer as json_writer
from protocol.json.schema import parse_json
from protocol.json.writer import WrittenArray, write_in_parts

texts = st.lists(st.sampled_from([*'a"\\[]{},:é鬱🦉\n ', "ud83d", "\ud83d", "\udd89"]), max_size=30).map("".join)
scalars = texts | st.integers(-(2**40), 2**40) | st.sampled_from([None, True, 1.5e-7])
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=20)


def mended(value):
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return list(map(mended, value)) if isinstance(value, list) else value


def read(text, run_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_BYTES_AT_ONCE", run_bytes)
        return json_reader.read_json(text)


@settings(max_examples=300)
@given(values, st.sampled_from([None, 20]), st.booleans(), st.sampled_from([16, 17, 23, 64, 2**20]))
def test_runs_give_the_value_of_the_whole_text(value, indent, is_ascii, run_bytes):
    text = json.dumps(value if is_ascii else mended(value), indent=indent, ensure_ascii=is_ascii).encode()
    assert read(text, run_bytes) == mended(value)


@settings(max_examples=500)
@given(values, st.data())
def test_runs_accept_a_damaged_text_only_if_the_whole_is_accepted(value, data):
    text = bytearray(json.dumps([mended(value), 0, {"a": 1, "b": 2}], ensure_ascii=False).encode())
    at = data.draw(st.integers(0, len(text)))
    text[at : at + data.draw(st.integers(0, 2))] = data.draw(
        st.sampled_from([b"", *b', " ] } : \\ \x80 ,, \t'.split(b" ")])
    )

    def outcome(run_bytes):
        try:
            return read(text, run_bytes)
        except ValueError:
            return "refused"

    assert outcome(24) == outcome(2**20)


@pytest.mark.parametrize("text", ["[1,,2,3]", "[,1]", "[1, ,2]", "[1,2,]", '{"a":1,}', '{,"a":1}', "[1]2", "[NaN]"])
def test_stray_commas_and_their_kin(text):
    with pytest.raises(ValueError, match="byte"):
        read(text.encode() + b" " * 16, 16)


def test_the_limits_on_one_object_and_one_string():
    keys = dict.fromkeys(map(str, range(json_reader.MAX_KEYS)), 0)
    assert parse_json(json.dumps(keys).encode(), JsonLimits()) == keys
    for value, cause in ((keys | {"a": 0}, "262144 keys"), ("é" + "a" * 2**24, "16777216 characters")):
        with pytest.raises(InvalidRequest, match=cause):
            parse_json(json.dumps(value).encode(), JsonLimits())


@given(values, st.sampled_from([json.JSONEncoder(), json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))]))
def test_parts_join_to_the_encoders_text(value, encoder):
    start = WrittenArray(encoder)
    start.append(value)
    start.append(1)
    written = WrittenArray(encoder, start)
    written.append(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_writer, "_CHARACTERS_IN_A_PART", 3)
        patch.setattr(json_writer, "_ITEMS_IN_A_PART", 2)
        text = "".join(write_in_parts({"a": iter([value, iter([])]), "b": written}, encoder))
    assert text == encoder.encode({"a": [value, []], "b": [value, 1, 2]})
