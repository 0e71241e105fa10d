"""Blocks as files, in a folder with a size limit that any number of workers share.

A file is a block's bytes, their checksum, and zeros up to a whole page. Nothing is synced, so the checksum is what
tells a file that a crash has cut short. Its modification time says when it was last used. The file `usage` counts the
bytes, and is the lock that a writer holds.
"""

import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from djl_python.engine.kernels.memory import allocate, round_up
from protocol.errors import LoadError

logger = logging.getLogger(__name__)

_FOLDER = "blocks-v1"
_BLOCK_FILE = re.compile("[0-9a-f]{64}")
_CHECKSUM_BYTES, _PAGE = 16, 4096
_SHARE_AFTER_EVICTING = 0.9  # of the limit. Evicting lists the whole folder, so it should be rare.
_DISK_LEFT_FREE = 2**30

Parts = list[NDArray[Any]]  # a block, where it lies in memory


class BlockFiles:
    def __init__(self, parent: Path, most_bytes: int, identity: bytes) -> None:
        """`identity` stands for all that a block's bytes depend on beside its name."""
        self._folder, self._most_bytes, self._identity = parent / _FOLDER, most_bytes, identity
        self._has_counted = self._has_warned = False
        self._copy = allocate(0, dtype=np.uint8)
        try:
            self._make_folder()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise LoadError(f"option.prefix_cache_dir: cannot use {self._folder}: {error.strerror}") from None

    def has(self, name: bytes) -> bool:
        return self._path(name).exists()

    def mark_used(self, name: bytes) -> bool:
        """False if there is no such file."""
        with contextlib.suppress(OSError):
            os.utime(self._path(name), ns=(time.time_ns(),) * 2)  # the file system's own clock is too coarse
            return True
        return False

    def read(self, name: bytes, parts: Parts) -> bool:
        """False if the file is gone or damaged. Then `parts` hold anything."""
        path = self._path(name)
        with contextlib.suppress(OSError), path.open("rb") as file:
            for part in parts:
                file.readinto(part.data)
            if file.read(_CHECKSUM_BYTES) == self._checksum(name, parts):
                return True
            logger.warning("The prefix cache's file %s is damaged, and is removed", path)
            path.unlink()
        return False

    def write(self, name: bytes, parts: Parts, is_unchanged: Callable[[], bool]) -> None:
        """From one thread at a time. Nothing is written unless `parts` are unchanged once they have been copied."""
        size = sum(part.nbytes for part in parts)
        if len(self._copy) < (padded := round_up(size + _CHECKSUM_BYTES, _PAGE)):
            self._copy = allocate(padded, dtype=np.uint8)
        copy, partial = self._copy[:padded], self._folder / "partial"
        np.concatenate([part.reshape(-1).view(np.uint8) for part in parts], out=copy[:size])
        copy.data[size:] = self._checksum(name, [copy[:size]]).ljust(padded - size, b"\0")
        if not is_unchanged():
            return
        try:
            with self._room_for(padded), open(partial, "wb", buffering=0, opener=_open_private) as file:
                # Filling the page cache takes ten times the CPU. Not every file system can do without.
                with contextlib.suppress(OSError, AttributeError):
                    fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                if file.write(copy.data) < padded:
                    raise OSError("the disk is full")
                partial.replace(self._path(name))
                self.mark_used(name)
        except OSError as error:
            if not self._has_warned:
                logger.warning("Some of the prefix cache is not written to %s: %s", self._folder, error)
            self._has_warned = True

    def _path(self, name: bytes) -> Path:
        return self._folder / hashlib.sha256(self._identity + name).hexdigest()

    def _checksum(self, name: bytes, parts: Parts) -> bytes:
        digest = xxhash.xxh3_128(self._identity + name)  # so no file can pass for another
        for part in parts:
            digest.update(part.data)
        return digest.digest()

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (status := self._folder.lstat()).st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(errno.EACCES, "it is a link, or belongs to another user")
        if status.st_mode & 0o077:
            self._folder.chmod(0o700)

    @contextlib.contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        """The bytes are counted first, so a kill leaves the count too high and never too low."""
        self._make_folder()
        if size > self._most_bytes * _SHARE_AFTER_EVICTING:
            raise OSError("a block is larger than option.prefix_cache_dir_gb allows")
        with open(_open_private(self._folder / "usage", os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            used, free = int.from_bytes(usage.read(8), "little"), shutil.disk_usage(self._folder).free - _DISK_LEFT_FREE
            if not (self._has_counted and used) or used + size > self._most_bytes:
                used, self._has_counted = self._evict(size), True
            os.pwrite(usage.fileno(), (used + size * (size <= free)).to_bytes(8, "little"), 0)
            if size > free:
                raise OSError("the disk is nearly full")
            yield

    def _evict(self, size: int) -> int:
        """Make room for so many more bytes. Returns those that remain."""
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # a reader may remove a damaged one
                if _BLOCK_FILE.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(taken for _, taken, _ in files)
        wanted = used if used + size <= self._most_bytes else self._most_bytes * _SHARE_AFTER_EVICTING - size
        for _, taken, path in sorted(files):
            if used > wanted:
                Path(path).unlink(missing_ok=True)
                used -= taken
        return used


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
