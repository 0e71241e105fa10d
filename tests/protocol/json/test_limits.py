"""The scan that precedes parsing, against a walk over the parsed value."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.config.settings import JsonLimits
from protocol.errors import InvalidRequest
from protocol.json import limits as json_shape
from protocol.json.schema import parse_json_object

texts = st.text('"\\[]{},é', max_size=6)
values = st.recursive(texts | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner))


def measure(value):
    if not isinstance(value, dict | list):
        return 0, 1
    parts = [measure(part) for part in (value.values() if isinstance(value, dict) else value)] or [(0, 1)]
    return 1 + max(depth for depth, _ in parts), 1 + sum(count for _, count in parts)


@given(values, st.sampled_from([1, 2, 3, 7, 2**16]))
def test_the_limits_hold_exactly_wherever_the_strides_end(value, stride):
    body, (depth, count) = json.dumps({"a": [value]}).encode(), measure({"a": [value]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_shape, "_STRIDE", stride)
        assert parse_json_object(body, JsonLimits(max_json_depth=depth, max_json_values=count)) == {"a": [value]}
        for key, limit in (("max_json_depth", depth - 1), ("max_json_values", count - 1)):
            with pytest.raises(InvalidRequest, match=key):
                parse_json_object(body, JsonLimits(**{key: limit}))


@given(st.text('"\\[]{},:1a ').map(str.encode) | st.binary())
def test_any_bytes_parse_or_are_refused(body):
    with contextlib.suppress(InvalidRequest):
        assert parse_json_object(body, JsonLimits(max_json_depth=3, max_json_values=5)) == json.loads(body)
