"""What a model's URL names: a Hub id, a path or an archive."""

import contextlib
import re
import urllib.request
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from protocol.errors import LoadError, shorten

HUB_SCHEME = "hf://"
DEFAULT_TAG = ":latest"  # Ollama's
_HUB_URL = re.compile(r"(?:hf://|djl://ai\.djl\.huggingface\.\w+/)(.+)", re.DOTALL)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)
_GGUF_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


class NoSuchModel(LoadError):
    status = 404


def hub_id(url: str) -> str | None:
    return match[1] if (match := _HUB_URL.fullmatch(url)) else None


def local_path(url: str) -> Path | None:
    """The absolute path that a URL names, with links resolved, or None if it is remote."""
    if "://" in url and not url.startswith("file:"):
        return None
    try:
        path = Path(urllib.request.url2pathname(split_url(url).path) if url.startswith("file:") else url)
        path.exists()  # raises for a name that is too long
        return path.expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise NoSuchModel(f"{shorten(url)!r} is not a usable path: {getattr(error, 'strerror', error)}") from None


def split_url(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError as error:
        raise NoSuchModel(f"{shorten(url)!r} is not a valid URL: {error}") from None


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(name))


def is_gguf(path: Path) -> bool:
    """By its name or its first bytes, since Ollama's files have no suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    return False


def strip_suffix(name: str) -> str:
    return _GGUF_SUFFIX.sub("", _ARCHIVE_SUFFIX.sub("", name))
