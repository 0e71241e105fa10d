"""Keys and reply items of a rolling step. Handlers written for DJL Serving see these, so they never change."""

import json
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

from protocol.errors import ProtocolError

BATCH_SIZE = "batch_size"
RESET = "reset_rollingbatch"
# Ours. Each lists positions, as in "0,3". Clients name an item's own keys through headers and query parameters,
# so these stand outside the items, where no client can forge them.
TYPED = "typed_items"
CANCELLED = "cancelled_items"
PAUSED = "paused_items"
CPUS = "cpus"  # how many the worker may use in this step
JOURNALS = "journals"  # in the content; see `journal.py`
# A property of a request, which the frontend alone may set. Requests share cached prefixes only if theirs are equal.
TENANT = "cache_tenant"

# Optional properties of a step's reply, for metrics. All count tokens; all but the first two since the previous reply.
KV_USED, KV_CAPACITY = "kv_tokens_used", "kv_tokens_capacity"
PREFIX_QUERIED, PREFIX_FOUND = "prefix_tokens_queried", "prefix_tokens_found"
DRAFTED, ACCEPTED = "tokens_guessed", "guesses_accepted"

_ITEM_KEY = re.compile(r"batch_([0-9]{3})[._](.*)", re.DOTALL)
_REPLY_KEY = re.compile(r"batch_([0-9]{1,3})[._](.*)", re.DOTALL)
_COUNT, _LENGTH = struct.Struct(">h"), struct.Struct(">I")
_read_length = _LENGTH.unpack_from
_DATA_FIRST, _NOT_LAST = b"\0\2\0\0\0\4data", b"\0\0\0\4last\0\0\0\5False"


def item_key(position: int, name: str) -> str:
    return f"batch_{position:03}.{name}"


def split_item_key(key: str) -> tuple[int, str] | None:
    return (int(match[1]), match[2]) if (match := _ITEM_KEY.fullmatch(key)) else None


def reply_header_key(position: int, name: str) -> str:
    return f"batch_{position}_{name}"


def split_reply_key(key: str) -> tuple[int, str] | None:
    return (int(match[1]), match[2]) if (match := _REPLY_KEY.fullmatch(key)) else None


def join_positions(positions: list[int]) -> str:
    return ",".join(map(str, positions))


def split_positions(text: str | None) -> set[int]:
    return {int(position) for position in text.split(",")} if text else set()


class Item(NamedTuple):
    """What one position got from a step."""

    data: bytes = b""
    last: bool = False
    code: int | None = None  # set only on failure
    error: str = ""
    events: bytes = b""
    tokens: int = 0  # generated in this step
    memo: bytes = b""
    prompt_tokens: int = 0  # if the frontend cannot count them
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    finish_reason: str = ""  # for the log


def encode_map(pairs: Mapping[str, object]) -> bytes:
    parts = [_COUNT.pack(len(pairs))]
    for pair in pairs.items():
        for field in pair:
            raw = field if isinstance(field, bytes) else str(field).encode()
            parts += _LENGTH.pack(len(raw)), raw
    return b"".join(parts)


def decode_map(raw: bytes) -> dict[str, bytes]:
    pairs, end = {}, _COUNT.size
    for _ in range(_COUNT.unpack_from(raw)[0]):
        key_end = end + 4 + _read_length(raw, end)[0]
        value_end = key_end + 4 + _read_length(raw, key_end)[0]
        pairs[raw[end + 4 : key_end].decode()], end = raw[key_end + 4 : value_end], value_end
    if end > len(raw):
        raise ValueError("a length runs past the end")
    return pairs


def decode_item(raw: bytes) -> Item:
    # Nearly every item of a handler written for DJL is just these two pairs, and one is decoded for each token.
    if raw.startswith(_DATA_FIRST) and raw.endswith(_NOT_LAST):
        data = raw[len(_DATA_FIRST) + 4 : -len(_NOT_LAST)]
        if raw.startswith(len(data).to_bytes(4), len(_DATA_FIRST)):
            return Item(data, False, None, "", b"", 1 if data else 0)
    try:
        fields = _decode_legacy(raw) if raw.startswith(b"{") else decode_map(raw)
        code = int(fields.get("code") or 200)
        if not 200 <= code <= 599:
            raise ValueError(f"{code} is no HTTP status")
        last = fields.get("last", b"").lower() == b"true"
        if code >= 300 or fields.get("error"):
            error = fields.get("error", b"").decode(errors="replace")
            return Item(last=last, code=code if code >= 300 else 424, error=error)
        if "data" not in fields:
            raise ValueError("it has no data")
        tokens = int(fields.get("tokens", bool(fields["data"])))  # unless told, a chunk of text is one token
        counts = int(fields.get("prompt_tokens", 0)), int(fields.get("cached_tokens", 0))
        events, memo, reason = fields.get("events", b""), fields.get("memo", b""), fields.get("finish_reason", b"")
        return Item(fields["data"], last, None, "", events, tokens, memo, *counts, reason[:32].decode())
    except (ValueError, RecursionError, struct.error) as error:
        raise ProtocolError(f"malformed reply item: {error}") from None


def _decode_legacy(raw: bytes) -> dict[str, bytes]:
    item = json.loads(raw)
    if not isinstance(item.get("data", ""), str):
        raise ValueError("its data is not a string")
    if item.get("last") is True:
        item |= _legacy_failure(item.get("data", ""))
    return {key: str(value).encode() for key, value in item.items() if value is not None}


def _legacy_failure(data: str) -> dict[str, object]:
    """Old handlers fail by ending with a JSON error as their data. Text that merely has a `code` is no failure."""
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    match body:
        case {"code": int(code), "error": str(error), **rest} if 400 <= code <= 599 and not any(rest.values()):
            return {"code": code, "error": error}
    return {}
