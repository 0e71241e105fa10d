"""What the client and the load generator share: the address of a server, and the framing of its streams."""

from urllib.parse import urlsplit

from protocol.errors import InvalidRequest


def read_target(url: str, api_key: str | None) -> tuple[str, str | None]:
    """Its root and its key. Users of OpenAI's clients are used to ending the URL with /v1."""
    root, key = url.strip().rstrip("/").removesuffix("/v1"), (api_key or "").strip()
    try:
        parts = urlsplit(root)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidRequest("url", "must be like http://127.0.0.1:8080, or the same with https")
    if not key.isprintable():
        raise InvalidRequest("api_key", "must not hold line breaks or other control characters")
    if key and "@" in parts.netloc:
        raise InvalidRequest("api_key", "cannot be combined with a user and password in the URL")
    return root, key or None


def split_events(received: bytes) -> tuple[list[bytes], bytes]:
    """The data of each server-sent event, and the unfinished line that follows them."""
    *lines, rest = received.split(b"\n")
    return [line[5:].strip() for line in lines if line.startswith(b"data:")], rest
