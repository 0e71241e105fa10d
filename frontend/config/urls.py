"""What a model's URL names: a Hub id, a path or an archive."""

import re
import urllib.request
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from protocol.errors import LoadError, shorten

HUB_SCHEME = "hf://"
_HUB_URL = re.compile(r"(?:hf://|djl://ai\.djl\.huggingface\.\w+/)(.+)", re.DOTALL)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)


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


def strip_archive_suffix(name: str) -> str:
    return _ARCHIVE_SUFFIX.sub("", name)
