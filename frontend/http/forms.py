"""A request's body as the content entries of a call."""

from typing import Any
from urllib.parse import unquote_to_bytes

import python_multipart
from python_multipart.multipart import parse_options_header

from frontend.failures import ClientError
from protocol.wire.messages import Content

MAX_FIELDS = 1000

_STRIDE = 2**16  # decoding makes an object for each escape


def is_form(content_type: str, body: bytes) -> bool:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "application/x-www-form-urlencoded":
        # `curl -d` gives this type to any body, and neither JSON nor a file of media is a form.
        start = body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")
        return not start.startswith((b"{", b"[", b'"')) and b"\0" not in start and b"=" in body
    return media_type == "multipart/form-data"


def read_form(content_type: str, body: bytes) -> Content:
    try:
        if content_type.lower().startswith("multipart/"):
            return _read_multipart(content_type, body, [])
        if len(fields := body.split(b"&", MAX_FIELDS)) > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        pairs = (field.partition(b"=") for field in fields if field)
        return [(_unquote(name).decode(), _unquote(value)) for name, _, value in pairs]
    except ValueError as error:
        raise ClientError(f"The form cannot be read: {error}") from None


def read_upload(content_type: str, body: bytes) -> tuple[Content, str]:
    """With the name of its first file."""
    filenames: list[bytes] = []
    try:
        return _read_multipart(content_type, body, filenames), b"".join(filenames[:1]).decode(errors="replace")
    except ValueError as error:
        raise ClientError(f"The body must be a form of the type multipart/form-data: {error}") from None


def _unquote(text: bytes) -> bytes:
    pieces, start = [], 0
    while start < len(text):
        end = start + _STRIDE
        if (cut_escape := text.rfind(b"%", end - 2, end)) >= 0:
            end = cut_escape
        pieces.append(unquote_to_bytes(text[start:end].replace(b"+", b" ")))
        start = end
    return b"".join(pieces)


def _read_multipart(content_type: str, body: bytes, filenames: list[bytes]) -> Content:
    content: Content = []

    def add(name: bytes | None, value: bytes | None) -> None:
        if len(content) == MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        content.append(((name or b"").decode(), value or b""))

    def add_file(file: Any) -> None:
        filenames.append(file.file_name or b"")
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    # The parser would drop an unfinished last field without a word.
    if b"--%s--" % parse_options_header(content_type)[1].get(b"boundary", b"") not in body:
        raise ValueError("it ends before its closing boundary")
    # The body is in memory anyway, so no file goes to the disk.
    parser = python_multipart.create_form_parser(
        {"Content-Type": content_type.encode("latin-1")},
        lambda field: add(field.field_name, field.value),
        add_file,
        {"MAX_MEMORY_FILE_SIZE": len(body)},
    )
    parser.write(body)
    parser.finalize()
    return content or [("data", b"")]  # a call with no content would pass for the warm-up
