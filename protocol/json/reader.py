"""Parse JSON without holding the GIL for long, which one call of the parser on a large text would.

A large text is cut into runs of whole values, and long strings into runs of whole characters. The parser gets those.
"""

import re
from functools import reduce
from typing import Any

import pydantic_core

MAX_KEYS = 2**18  # in one object. That is enough for a `logit_bias` on the largest vocabularies.
MAX_WIDE_CHARACTERS = 2**24  # in one string that is not ASCII, where a character can take four bytes of memory

_BYTES_AT_ONCE = 2**19

_PAIR = rb"\\u[dD][89abAB]..\\u[dD][c-fC-F].."
_LONE_SURROGATE = re.compile(rb"(\\\\|%s)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}" % _PAIR)
_SPACE = re.compile(rb"[ \t\r\n]*+")
_SCALAR = re.compile(rb"[\w.+-]*+")
_FLAT = rb'[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+"'
# Members that nest up to eight deep, each with its comma. Whether brackets match is left to the parser.
_MEMBERS = re.compile(
    rb"(?:(?:%s)++,)*+" % reduce(lambda inner, _: rb"%s|[\[{](?:,|%s)*+[\]}]" % (_FLAT, inner), range(8), _FLAT)
)
# A run ends neither inside a character of UTF-8, nor after a high surrogate unless it is plain that no low one follows.
_CHARACTERS = re.compile(
    rb'(?:[^"\\]+(?=[^\x80-\xbf])|%s|\\u(?![dD][89abAB])....|\\u....(?=[^\\]|\\[^u]|\\u....)|\\[^u])*+' % _PAIR
)


class JsonTooLarge(ValueError):
    """The text may be valid, but is past one of the limits above."""


def read_json(text: bytes | bytearray) -> Any:
    """Raises ValueError, also for NaN. Half of a surrogate pair, as JavaScript leaves of a cut emoji, becomes U+FFFD.

    The caller bounds the depth.
    """
    if len(text) <= _BYTES_AT_ONCE:
        return _parse(text)
    reader = _Reader(text)
    try:
        value = reader.read_value()
        reader.expect(b"")
    except JsonTooLarge:
        raise
    except ValueError as error:
        raise ValueError(f"{str(error).partition(' at line')[0]}, at or after byte {reader.at}") from None
    return value


def _parse(text: bytes | bytearray) -> Any:
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        return pydantic_core.from_json(_LONE_SURROGATE.sub(_mend, text), allow_inf_nan=False)


def _mend(match: re.Match[bytes]) -> bytes:
    return match[1] or rb"\ufffd"


class _Reader:
    def __init__(self, text: bytes | bytearray) -> None:
        self._text = text
        self.at = 0

    def read_value(self) -> Any:
        match self._peek():
            case b"[":
                return self._read_array()
            case b"{":
                return self._read_object()
            case b'"':
                return self._read_string()
        return _parse(self._take(_SCALAR) or self._peek())

    def expect(self, *symbols: bytes) -> bytes:
        """An empty symbol is the end of the text."""
        if (symbol := self._peek()) not in symbols:
            raise ValueError(f"expected {' or '.join(each.decode() or 'the end' for each in symbols)}")
        self.at += 1
        return symbol

    def _read_array(self) -> list[Any]:
        items: list[Any] = []
        has_more = self._open(b"]")
        while has_more:
            if run := self._take_members():
                items += _parse(b"[%s]" % run)
            else:
                items.append(self.read_value())
                has_more = self.expect(b",", b"]") == b","
        return items

    def _read_object(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        has_more = self._open(b"}")
        while has_more:
            if run := self._take_members():
                members |= _parse(b"{%s}" % run)
            else:
                key = self._read_string()
                self.expect(b":")
                members[key] = self.read_value()
                has_more = self.expect(b",", b"}") == b","
            if len(members) > MAX_KEYS:
                raise JsonTooLarge(f"an object with more than {MAX_KEYS} keys")
        return members

    def _read_string(self) -> str:
        self.expect(b'"')
        pieces: list[str] = []
        while run := self._take(_CHARACTERS):
            pieces.append(_parse(b'"%s"' % run))
        if self._text[self.at : self.at + 1] != b'"':
            raise ValueError("a string does not end, or holds a bad escape or bytes that are not UTF-8")
        self.at += 1
        if sum(map(len, pieces)) > MAX_WIDE_CHARACTERS and not all(map(str.isascii, pieces)):
            raise JsonTooLarge(f"a string of more than {MAX_WIDE_CHARACTERS} characters that is not ASCII")
        return "".join(pieces)

    def _open(self, closing: bytes) -> bool:
        """Step into an array or object. False if it is empty, and then past it."""
        self.at += 1
        is_empty = self._peek() == closing
        self.at += is_empty
        return not is_empty

    def _take_members(self) -> bytes:
        """Without the last comma."""
        self._peek()  # or mere space could pass for a member
        return self._take(_MEMBERS)[:-1]

    def _peek(self) -> bytes:
        while self._take(_SPACE):
            pass
        return bytes(self._text[self.at : self.at + 1])

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        match = pattern.match(self._text, self.at, self.at + _BYTES_AT_ONCE)
        assert match  # each pattern matches the empty text
        self.at = match.end()
        return bytes(match[0])
