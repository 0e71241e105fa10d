"""Cores and NUMA nodes, as Linux describes them."""

import pytest

from protocol.system import resources, topology


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two nodes of eight cores, whose second threads are numbered from 16. A third node has only memory."""
    files = {f"cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 16},{cpu % 16 + 16}" for cpu in range(32)}
    files |= {"node/node0/cpulist": "0-7,16-23", "node/node1/cpulist": "8-15,24-31", "node/node2/cpulist": ""}
    for name, text in files.items():
        (path := tmp_path / "sys/devices/system" / name).parent.mkdir(parents=True)
        path.write_text(text + "\n")
    monkeypatch.delenv(resources.CPU_BUDGET_VARIABLE, raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "threads", "nodes"),
    [(range(32), 16, [16, 16]), (range(4, 12), 8, [4, 4]), ([0, 1, 16, 17], 4, [4]), (range(40, 46), 6, [])],
)
def test_a_model_gets_a_thread_for_each_core_unless_they_are_few(machine, monkeypatch, allowed, threads, nodes):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    assert (resources.core_budget(machine), list(map(len, topology.numa_nodes(machine)))) == (threads, nodes)
