import contextlib
import json
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.errors import ProtocolError
from protocol.wire import messages
from protocol.wire.batch import Item, decode_item, decode_map, encode_map
from protocol.wire.generation import Alternative, GenerationRequest, Sampling, TokenEvent, decode_events, encode_events


def legacy(data, last=True):
    return json.dumps({"data": data, "last": last}).encode()


def test_the_map_encoding_byte_for_byte():
    assert encode_map({"data": "é", "last": True}) == b"\0\2\0\0\0\4data\0\0\0\2\xc3\xa9\0\0\0\4last\0\0\0\4True"


@given(st.dictionaries(st.text(), st.binary()))
def test_maps_round_trip(pairs):
    assert decode_map(encode_map(pairs)) == pairs


@given(st.binary(max_size=20) | st.just(b"\0\0\0\4last\0\0\0\5False"))
def test_the_short_cut_for_common_items_agrees_with_the_general_decoder(data):
    assert decode_item(encode_map({"data": data, "last": False})) == decode_item(
        encode_map({"last": False, "data": data})
    )


@pytest.mark.parametrize(
    ("raw", "item"),
    [
        (encode_map({"data": "a", "last": "tRuE", "content_type": "x"}), Item(b"a", True, tokens=1)),
        (encode_map({"data": "", "last": False}), Item()),
        (encode_map({"data": "a", "last": True, "code": 400, "error": "no"}), Item(b"", True, 400, "no")),
        (encode_map({"data": "a", "code": 200}), Item(b"a", tokens=1)),
        (encode_map({"data": "", "tokens": 3}), Item(tokens=3)),
        (legacy("a", False), Item(b"a", tokens=1)),
        (legacy('{"code": 424, "error": "no"}'), Item(b"", True, 424, "no")),
        (legacy('{"code": 404}'), Item(b'{"code": 404}', True, tokens=1)),
        (legacy('{"code": 404, "error": "x"}', False), Item(b'{"code": 404, "error": "x"}', tokens=1)),
        (legacy('{"code": 404, "error": "x", "a": 1}'), Item(b'{"code": 404, "error": "x", "a": 1}', True, tokens=1)),
    ],
)
def test_reply_items(raw, item):
    assert decode_item(raw) == item


@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b'{"data": 1}', b'{"a":' * 9999, encode_map({"last": True}), encode_map({"data": "", "code": "x"})],
    ids=["empty", "bad JSON", "data of a wrong type", "deep", "no data", "non-numeric code"],
)
def test_malformed_items(raw):
    with pytest.raises(ProtocolError):
        decode_item(raw)


@given(st.integers(0, 200), st.binary(max_size=4), st.integers(0, 4))
def test_damaged_bytes_decode_or_raise_a_protocol_error(at, junk, removed):
    reply = bytes(messages.encode(messages.Reply(id=1, properties={"a": "b"}, content=[("data", b"x")])))
    for decode, raw in ((messages.decode, reply), (decode_item, encode_map({"data": "x", "code": 400, "last": True}))):
        cut = at % len(raw)
        with contextlib.suppress(ProtocolError):
            assert isinstance(decode(raw[:cut] + junk + raw[cut + removed :]), Item | messages.Message)


properties, content = st.dictionaries(st.text(), st.text()), st.lists(st.tuples(st.text(), st.binary()))
ids = st.integers(0, 2**63)
packable = st.recursive(
    st.none()
    | st.booleans()
    | ids
    | st.floats()
    | st.binary()
    | st.text()
    | st.builds(msgpack.ExtType, st.just(1), st.binary()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text() | ids, inner, max_size=3),
)


@given(
    st.builds(messages.Call, id=ids, properties=properties, content=content)
    | st.builds(messages.Reply, id=ids, last=st.booleans(), code=st.integers(200, 599), content=content)
    | st.builds(messages.Progress, id=ids, text=st.text()),
    st.data(),
)
def test_a_frame_round_trips_and_no_part_of_it_passes_for_a_whole(message, data):
    frame = bytes(messages.encode(message))
    assert messages.decode(frame) == message
    for damaged in (frame[: data.draw(st.integers(0, len(frame) - 1))], frame + b"\0"):
        with pytest.raises(ProtocolError):
            messages.decode(damaged)


@given(st.sampled_from(["type", "id", "last", "code", "properties", "content"]), packable, st.binary())
def test_any_frame_decodes_or_raises_a_protocol_error(key, value, junk):
    for frame in (msgpack.packb({"type": "reply", "id": 1, key: value}), msgpack.packb(value), junk, b"\x91" * 9999):
        with contextlib.suppress(ProtocolError):
            assert isinstance(messages.decode(frame), messages.Message)


def test_a_message_is_a_plain_msgpack_map_whose_unknown_keys_are_ignored():
    frame = msgpack.packb({"type": "reply", "id": 3, "content": [["data", b"x"]], "added_later": 1})
    assert messages.decode(frame) == messages.Reply(id=3, last=True, code=200, content=[("data", b"x")])


def test_typed_requests_and_events_round_trip():
    request = GenerationRequest(prompt_ids=[1], max_new_tokens=2, sampling=Sampling(logit_bias={5: 1}, seed=2**64 - 1))
    events = [TokenEvent(0, 5, "é", "é", -0.1234567890123, (Alternative(6, "x", -2.0),), "length")]
    assert GenerationRequest.decode(request.encode()) == request
    assert decode_events(encode_events(events)) == events


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("djl_python", {"numpy", "numba", "torch", "zmq"}),
        ("djl_python.huggingface", {"torch", "transformers"}),
        ("frontend.cli.server", {"torch", "numba"}),
    ],
)
def test_imports_stay_light(module, heavy):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert not heavy & set(loaded.split())
