"""A real Ray cluster on loopback, in a process of its own. It ends when its standard input closes."""

import contextlib
import inspect
import os
import subprocess
import sys
from unittest import mock

import psutil

from tests.support import ROOT

# The second makes Ray use 127.0.0.1, where it would look up its route to the internet.
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
}


class RayCluster:
    """Each node has one CPU, and one of the resource `node0`, `node1` and so on."""

    def __init__(self, nodes):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(nodes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=os.environ | RAY_ENVIRONMENT,
            text=True,
        )
        self.address, *self._raylets = self._process.stdout.readline().split()
        assert self.address.startswith("127.0.0.1:")

    def processes_on(self, number, title):
        found = []
        for process in psutil.Process(int(self._raylets[number])).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] * (title in " ".join(process.cmdline()))
        return found

    def kill_node(self, number):
        print(number, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline()

    def close(self):
        self._process.communicate(timeout=60)


def main(count):
    import ray
    from ray.cluster_utils import Cluster

    # Ray's API server asks cloud providers where it runs and sends a report, even with usage statistics off.
    with (
        mock.patch.object(ray._private.node.Node, "start_api_server"),
        mock.patch("ray._private.utils.write_ray_address"),
    ):
        has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters  # our lowest Ray has none
        cluster = Cluster(enable_token_auth=False) if has_tokens else Cluster()
        nodes = [
            cluster.add_node(num_cpus=1, resources={f"node{number}": 1}, include_dashboard=False)
            for number in range(count)
        ]
    print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
    for line in sys.stdin:
        cluster.remove_node(nodes[int(line)], allow_graceful=False)
        print("gone", flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]))
