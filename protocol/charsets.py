"""Text from clients that do not send UTF-8, such as Apache's HttpClient, whose default is ISO-8859-1."""

import re

_CHARSET = re.compile(r';\s*charset="?(iso-8859-15?|latin1|windows-125\d|utf-16(?:[bl]e)?)\b', re.IGNORECASE)


def as_utf8(body: bytes, content_type: str | None) -> bytes:
    """UTF-8 stays as it is whatever the type says, since many clients name a charset that they do not use."""
    if not (content_type and (named := _CHARSET.search(content_type))):
        return body
    if b"\0" not in body[:4] and _is_utf8(body):  # ASCII in UTF-16 is valid UTF-8 too
        return body
    try:
        return body.decode(named[1]).encode()
    except (LookupError, UnicodeError):
        return body  # its reader will say what is wrong


def _is_utf8(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeError:
        return False
    return True
