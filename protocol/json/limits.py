"""Refuse JSON that is too deep or too crowded, before a parser makes an object of each value."""

import itertools
from collections.abc import Iterator

from protocol.config.settings import JsonLimits
from protocol.errors import InvalidRequest

_STRIDE = 2**16  # no single call on this many bytes holds the GIL for long
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def check_shape(body: bytes | bytearray, limits: JsonLimits) -> None:
    """An empty array or object counts as two values. What is not JSON at all is left to the parser."""
    if len(body) < min(_STRIDE, limits.max_json_values) and _count_openings(body) <= limits.max_json_depth:
        return
    depth, values = 0, 1
    for structure in _outside_strings(body):
        values += structure.count(b",") + _count_openings(structure)
        if values > limits.max_json_values:
            raise InvalidRequest(None, f"The body has more than {limits.max_json_values} values (max_json_values)")
        depths = list(
            itertools.accumulate(map(_DEPTH_CHANGES.__getitem__, structure.replace(b",", b"")), initial=depth)
        )
        if max(depths) > limits.max_json_depth:
            problem = f"it nests deeper than {limits.max_json_depth} levels (max_json_depth)"
            raise InvalidRequest(None, f"The body is not valid JSON for this server: {problem}")
        if (depth := depths[-1]) < 0:
            return


def count_values(text: bytes, most: int) -> int:
    """As `check_shape` counts them. It stops soon after `most`."""
    values = 1
    for structure in _outside_strings(text):
        if (values := values + structure.count(b",") + _count_openings(structure)) > most:
            break
    return values


def count_characters(value: object, most: int) -> int:
    """Of a parsed value: no more than any text that shows all of it would have. It stops soon after `most`."""
    count, pending = 0, [value]
    while pending and count <= most:
        match item := pending.pop():
            case str():
                count += len(item)
            case list() | dict():
                count += len(item)
                pending += [*item, *item.values()] if isinstance(item, dict) else item
            case int():
                count += item.bit_length() // 4
    return count


def _count_openings(text: bytes | bytearray) -> int:
    return text.count(b"[") + text.count(b"{")


def _outside_strings(body: bytes | bytearray) -> Iterator[bytes]:
    """The brackets and commas that no string encloses, a stride at a time."""
    in_string, open_escape = False, b""
    for start in range(0, len(body), _STRIDE):
        text = (open_escape + body[start : start + _STRIDE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(None, _NOT_STRUCTURE).split(b'"')
        yield b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
