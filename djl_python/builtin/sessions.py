"""SageMaker's stateful sessions, as the built-in handler opens, checks and closes them."""

import datetime
import json

from djl_python.inputs import Input
from djl_python.serving.replies import Item
from djl_python.session_manager import SessionManager
from protocol.config.settings import JsonLimits
from protocol.errors import InvalidRequest
from protocol.json.schema import parse_json_object

_HEADER = "X-Amzn-SageMaker-Session-Id"
_CLOSED_HEADER = "X-Amzn-SageMaker-Closed-Session-Id"
_TYPE_KEY, _BYTES_AT_ONCE = b'"requestType"', 2**19


def answer_session_request(manager: SessionManager, item: Input, limits: JsonLimits) -> Item | None:
    """None if the item is an ordinary request, in a live session or in none."""
    body, session_id = item.get_as_bytes(), item.get_property(_HEADER)
    match parse_json_object(body, limits).get("requestType") if _may_have_type(body) else None:
        case "NEW_SESSION":
            session = manager.create_session()
            expires = datetime.datetime.fromtimestamp(session.expiration_ts, datetime.UTC)
            return _answer(session.session_id, "created", {_HEADER: f"{session.session_id}; Expires={expires:%FT%TZ}"})
        case "CLOSE":
            manager.close_session(session_id)
            return _answer(session_id, "closed", {_CLOSED_HEADER: session_id})
        case None:
            if session_id and session_id != "NEW_SESSION" and not manager.get_session(session_id):
                raise InvalidRequest(_HEADER, "the session has expired")
            return None
    raise InvalidRequest("requestType", "must be NEW_SESSION or CLOSE")


def _may_have_type(body: bytes) -> bool:
    """In pieces, since one search of a large body would hold the GIL, and so every stream."""
    starts = range(0, len(body), _BYTES_AT_ONCE)
    return any(body.find(_TYPE_KEY, start, start + _BYTES_AT_ONCE + len(_TYPE_KEY)) >= 0 for start in starts)


def _answer(session_id: str, event: str, headers: dict[str, str]) -> Item:
    data = json.dumps({"result": f"Session {session_id} {event}"})
    return {"data": data, "last": True, "content_type": "application/json", "headers": headers}
