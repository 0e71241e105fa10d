"""The size limit of the cache folder. An entry is a file or a folder, one level below one of `_AREAS`.

An entry's modification time says when it was last used. Whoever needs it to stay holds a shared lock on it, which ends
with that process.
"""

import contextlib
import fcntl
import logging
import math
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from protocol.errors import LoadError, shorten
from protocol.system.resources import cache_root

logger = logging.getLogger(__name__)

_AREAS = "weights", "kernels", "tokenizers", "gguf", "digests-v1", "environments-1"
_LIMIT_VARIABLE, _USUAL_LIMIT = "ROLLSERVE_CACHE_GB", "50"


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):  # it may be read-only
        os.utime(entry)


def hold(folder: Path) -> int:
    """Make the entry, and keep it from eviction until the descriptor that this returns is closed. Raises OSError."""
    while True:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # weights and packages may be private
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), folder.stat()):  # else it was evicted while we waited
                cleanup.pop_all()
                mark_used(folder)
                return descriptor


class CacheEntry(NamedTuple):
    used_at: float
    path: Path
    size: int


def list_entries() -> list[CacheEntry]:
    """The least recently used first."""
    entries = []
    for entry in (each for area in _AREAS for each in (cache_root() / area).glob("*")):
        with contextlib.suppress(OSError):  # another server may be evicting too
            size = sum(512 * each.lstat().st_blocks for each in (entry, *entry.rglob("*")))
            entries.append(CacheEntry(entry.lstat().st_mtime, entry, size))
    return sorted(entries)


def make_room(size: int = 0) -> None:
    """Evict the least recently used entries that nobody holds, until `size` more bytes fit within the limit."""
    limit, entries = _limit(), list_entries()
    excess = size + sum(entry.size for entry in entries) - limit
    for entry in entries:
        if excess > 0 and evict(entry.path):
            excess -= entry.size


def evict(entry: Path) -> bool:
    """Unless somebody holds it."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor := os.open(entry, os.O_RDONLY | os.O_NOFOLLOW))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), entry.lstat()):
            (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
            logger.debug("Evicted %s from the cache", entry)
            return True
    return False


def _limit() -> float:
    given = os.environ.get(_LIMIT_VARIABLE, "").strip() or _USUAL_LIMIT
    with contextlib.suppress(ValueError):
        if 0 <= float(given) <= math.inf:
            return float(given) * 1e9
    raise LoadError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, not {shorten(given)!r}")
