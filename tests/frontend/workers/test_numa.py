"""Workers on a machine whose first two CPUs pass for NUMA nodes."""

import os
import sys

import pytest

from tests.support import Server, wait_until

CPUS = sorted(os.sched_getaffinity(0))[:2]
WITH_NODES = f"""
from frontend.workers import launcher
launcher.numa_nodes = lambda: [{{cpu}} for cpu in {CPUS}]
import frontend.__main__
"""


@pytest.mark.skipif(len(CPUS) < 2, reason="this machine has one CPU")
def test_each_node_gets_a_worker_with_its_own_weights_and_keeps_one(tiny_folder):
    def places():
        wait_until(lambda: server.log.count(" serves ") >= started)
        return {
            frozenset().union(*(os.sched_getaffinity(thread.id) for thread in worker.threads())): next(
                each.path for each in worker.memory_maps() if "/weights/" in each.path
            )
            for worker in server.workers
        }

    command, started = (sys.executable, "-c", WITH_NODES, "serve", "--port", "0"), 2
    with Server(tiny_folder, command=command, settings={"minWorkers": 2}) as server:
        first = places()
        assert (set(first), len(set(first.values()))) == ({frozenset([cpu]) for cpu in CPUS}, 2)
        server.workers[0].kill()
        started += 1
        assert places() == first
