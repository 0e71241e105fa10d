import os
from types import SimpleNamespace

import psutil
import pytest

from protocol.system.resources import cpu_budget, free_memory, memory_budget


def machine(root, cgroup, files):
    for name, text in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{key}": files[key] for key in files}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_cpu_budget_is_the_lower_of_affinity_and_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert cpu_budget(machine(tmp_path, cgroup, files)) == expected


@pytest.mark.parametrize(("cgroup", "name"), [("0::/", "memory.max"), ("9:memory:/", "memory/memory.limit_in_bytes")])
def test_the_memory_budget_follows_the_cgroup(tmp_path, cgroup, name):
    assert memory_budget(machine(tmp_path, cgroup, {name: "1000000"})) == 1_000_000


V2 = {"memory.max": "1000", "memory.current": "900"}
V2 |= {"memory.stat": "anon 300\nfile 600\nshmem 100\nfile_mapped 150\ninactive_file 400\nactive_file 100"}
V1 = {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "900"}
V1 |= {"memory/memory.stat": "active_file 1\ntotal_mapped_file 150\ntotal_inactive_file 400\ntotal_active_file 100"}


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", V2, 450),
        ("9:memory:/", V1, 450),
        ("0::/a", V2 | {"a/memory.max": "800", "a/memory.current": "10"}, 450),
        ("0::/a", V2 | {"a/memory.max": "800", "a/memory.current": "700"}, 100),
        ("0::/", {"memory.max": "1000", "memory.current": "1001"}, 0),
        ("0::/", V2 | {"memory.max": "max"}, 5000 - 2048),
    ],
)
def test_free_memory_counts_usage_and_mapped_files_but_no_other_cache(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    (machine(tmp_path, cgroup, files) / "proc/meminfo").write_text("Mapped:   2 kB\nShmemPmdMapped:   9 kB\n")
    assert free_memory(tmp_path) == expected
