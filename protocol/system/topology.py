"""Which of this process's CPUs share a core, and which share a NUMA node's memory."""

import os
from pathlib import Path

PIN_VARIABLE = "ROLLSERVE_WORKER_CPUS"  # the frontend sets it for a worker that is to stay on one node

_ROOT = Path("/")


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def count_cores(cpus: set[int], root: Path = _ROOT) -> int:
    """Physical ones. A CPU that Linux says nothing of counts as one."""
    paths = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus}
    return len({min(_read_list(path), default=cpu) for cpu, path in paths.items()})


def numa_nodes(root: Path = _ROOT) -> list[frozenset[int]]:
    """The allowed CPUs of each node that has any."""
    lists = (allowed_cpus() & _read_list(path) for path in root.glob("sys/devices/system/node/node*/cpulist"))
    return sorted(map(frozenset, filter(None, lists)), key=min)


def pinned_cpus() -> list[int]:
    return [int(cpu) for cpu in os.environ.get(PIN_VARIABLE, "").split()]


def _read_list(path: Path) -> set[int]:
    """As in `0-3,8`."""
    runs = (run.split("-") for run in (path.read_text() if path.is_file() else "").strip().split(",") if run)
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}
