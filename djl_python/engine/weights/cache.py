"""Packed weights in files. Mapping them spares a start the packing, and gives all of a model's workers one copy."""

import contextlib
import fcntl
import hashlib
import logging
import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import KERNELS_VERSION
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import allocate, prefer_huge_pages, round_up
from protocol.system.disk_cache import hold, make_room
from protocol.system.resources import cache_root
from protocol.system.topology import pinned_cpus

logger = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]

_PAGE = 4096
_DIGEST_BYTES = 16  # they end a file
_DISK_LEFT_FREE = 2**30


class WeightCache:
    """A folder for one checkpoint in one format. Its name is `{what}-{version}`, and `source` links to the former."""

    def __init__(self, sources: Iterable[Path], form: str, version: str) -> None:
        self._sources = sorted({path.resolve() for path in sources})
        # A copy can keep a file's size and modification time, but not its change time.
        states = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, self._sources)]
        # A file's pages lie on the NUMA node that first read them, so each node's workers have a file of their own.
        self._what = _name(self._sources, form, LANES, *pinned_cpus())
        self._folder = cache_root() / "weights" / f"{self._what}-{_name(states, KERNELS_VERSION, version)}"
        self._has_warned = False

    def get(self, identity: object, size: int, fill: Callable[[Bytes], None]) -> Bytes:
        """Read-only bytes. Unless a sound file has them, `fill` writes them over zeros."""
        try:
            with contextlib.ExitStack() as held:
                held.callback(os.close, hold(self._folder))
                data = self._find_or_write(self._folder / _name(identity), size, fill)
                weakref.finalize(data, held.pop_all().close)  # so that later workers share this copy
        except OSError as error:
            if not self._has_warned:
                logger.warning("Weights will be packed at every start, and workers cannot share them: %s", error)
            self._has_warned = True
            fill(data := allocate(size, dtype=np.uint8))
        data.flags.writeable = False
        return data[:size]

    def _find_or_write(self, path: Path, size: int, fill: Callable[[Bytes], None]) -> Bytes:
        if (data := _read(path, padded := round_up(size, _PAGE))) is not None:
            return data
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (source := self._folder / "source").is_symlink():
                source.symlink_to(self._sources[0])
                self._remove_outdated()
            if (data := _read(path, padded)) is not None:  # another worker was faster
                return data
            make_room(padded)
            return _write(path, padded, lambda whole: fill(whole[:size]))

    def _remove_outdated(self) -> None:
        """Workers that still map these files keep their pages."""
        for other in set(self._folder.parent.iterdir()) - {self._folder}:
            with contextlib.suppress(OSError):  # it may be another user's
                source = other / "source"
                if other.name.startswith(self._what) or (source.is_symlink() and not source.exists()):
                    shutil.rmtree(other)


def _name(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _digest(path: Path, data: Bytes) -> bytes:
    """XXH3 is as fast as memory is read. The names are hashed too, so that no file can pass for another."""
    digest = xxhash.xxh3_128(f"{path.parent.name}/{path.name}".encode())
    digest.update(data.data)
    return digest.digest()


def _map(descriptor: int, size: int, access: int) -> Bytes:
    return np.frombuffer(prefer_huge_pages(mmap.mmap(descriptor, size, access=access)), np.uint8)


def _read(path: Path, size: int) -> Bytes | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if path.stat().st_size == size + _DIGEST_BYTES:
            data = _map(file.fileno(), size, mmap.ACCESS_READ)
            return data if _digest(path, data) == os.pread(file.fileno(), _DIGEST_BYTES, size) else None
    return None


def _write(path: Path, size: int, fill: Callable[[Bytes], None]) -> Bytes:
    if shutil.disk_usage(path.parent).free < size + _DISK_LEFT_FREE:
        raise OSError(f"the disk of {path.parent} is nearly full")
    with (partial := path.with_suffix(".partial")).open("w+b") as file, contextlib.ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # or a disk that fills up meanwhile is a crash
        fill(data := _map(file.fileno(), size, mmap.ACCESS_WRITE))
        os.pwrite(file.fileno(), _digest(path, data), size)
        partial.replace(path)
        return _map(file.fileno(), size, mmap.ACCESS_READ)
