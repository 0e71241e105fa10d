"""How much of the machine this process may use. In a container that is less than it can see."""

import contextlib
import ctypes
import itertools
import os
import resource
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import psutil

from protocol.system.topology import allowed_cpus, count_cores

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
CPU_BUDGET_VARIABLE = "ROLLSERVE_CPUS"
CPU_SHARE_VARIABLE = "ROLLSERVE_CPU_SHARE"  # the frontend sets it for each of several workers

_ROOT = Path("/")
_FEW_CORES = 4  # so few cannot keep the memory busy, so their second threads help


def cpu_budget(root: Path = _ROOT) -> int:
    """The lower of CPU affinity and the cgroup quota, rounded down, and at least 1."""
    cores = len(allowed_cpus())
    for folder in _cgroups(root, "cpu"):
        limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if limit and limit[0].isdigit():
            cores = min(cores, int(limit[0]) // int(limit[1]))
    return max(1, min(cores, _count_in(CPU_BUDGET_VARIABLE) or cores))


def core_budget(root: Path = _ROOT) -> int:
    """The threads that compute a model: the CPU budget, but one for each physical core."""
    cores = count_cores(allowed_cpus(), root)
    return min(cpu_budget(root), cores) if cores > _FEW_CORES else cpu_budget(root)


def cpu_share() -> int:
    """This worker's part of those while all of the model's workers are busy."""
    return min(core_budget(), _count_in(CPU_SHARE_VARIABLE) or core_budget())


def memory_budget(root: Path = _ROOT) -> int:
    """Bytes of physical memory, or the cgroup limit if that is lower."""
    total: int = psutil.virtual_memory().total
    return min([total, *(limit for _, limit in _memory_limits(root))])


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that a new process could take. The page cache is free, but for mapped files such as packed weights."""
    free: int = psutil.virtual_memory().available - 1024 * _statistic(root / "proc/meminfo", "Mapped:")
    for folder, limit in _memory_limits(root):
        usage = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes") or ["0"]
        # Version 1 has a second set of names, for the figures that include a cgroup's descendants.
        read = partial(_statistic, folder / "memory.stat")
        cached = read("total_active_file", "active_file") + read("total_inactive_file", "inactive_file")
        free = min(free, limit - int(usage[0]) + max(0, cached - read("total_mapped_file", "file_mapped")))
    return max(0, free)


def release_freed_memory() -> None:
    """glibc keeps what was freed between live blocks. Reading a tokenizer or compiling leaves 100 MB of that."""
    with contextlib.suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def raise_descriptor_limit() -> None:
    """A full queue is a thousand connections, which is all that the usual soft limit allows."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def keep_ranks_on_loopback() -> None:
    """torch's collectives would otherwise listen on the network."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_indextoname(1))


def cache_root() -> Path:
    """Everything under it can be rebuilt."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollserve")
    return Path(os.environ.get("ROLLSERVE_CACHE_DIR") or os.environ.get("DJL_CACHE_DIR") or default).expanduser()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, any of which may set a limit. Version 2 lists no controllers."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2) if line.count(":") >= 2 else ("", "?", "")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / folder for folder in (group, *group.parents))


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        yield from ((folder, int(word)) for word in limit if word.isdigit())


def _statistic(path: Path, *names: str) -> int:
    """The number after the first of these names that the file has."""
    words = _words(path)
    return next((int(words[words.index(name) + 1]) for name in names if name in words), 0)


def _count_in(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """Found without torch. They are named as for `GPUS_VARIABLE`: by numbers, or UUIDs if it gives such."""
    chosen = environment.get(GPUS_VARIABLE)
    present = [index for index, *_ in _query_gpus(environment, "index")]
    if chosen is None or not present:
        return present
    # CUDA stops at the first name that it does not know.
    names = map(str.strip, chosen.split(","))
    return list(itertools.takewhile(lambda name: name in present or name.startswith(("GPU-", "MIG-")), names))


def used_gpu_memory(environment: Mapping[str, str]) -> dict[int, int]:
    """Bytes, by a GPU's place among the visible ones. A GPU that does not tell is left out."""
    rows = [row for row in _query_gpus(environment, "index,uuid,memory.used") if len(row) == 3 and row[2].isdecimal()]
    return {
        place: int(mebibytes) * 2**20
        for place, name in enumerate(visible_gpus(environment))
        for index, uuid, mebibytes in rows
        if name == index or uuid.startswith(name)
    }


def _query_gpus(environment: Mapping[str, str], fields: str) -> list[list[str]]:
    program = shutil.which("nvidia-smi", path=environment.get("PATH"))
    if environment.get(GPUS_VARIABLE) == "" or not program:
        return []
    command = program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"
    listing = subprocess.run(command, capture_output=True, text=True)
    return [] if listing.returncode else [line.strip().split(", ") for line in listing.stdout.strip().splitlines()]
