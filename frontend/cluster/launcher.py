"""Each worker gets a placement group that reserves its cores and GPUs, and a `Host` in it."""

import asyncio
import contextlib
import math
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from frontend.cluster.environment import HUB_TOKEN, carried
from frontend.cluster.folder_archive import FolderArchive
from frontend.cluster.host import Host
from frontend.cluster.secure_link import SecureLink
from frontend.config.server import Cluster
from frontend.loading.launch import Launch
from frontend.workers.launcher import LaunchedWorker
from protocol.errors import LoadError
from protocol.system.resources import CPU_BUDGET_VARIABLE, GPUS_VARIABLE

_SECONDS_TO_KILL = 1
_HOST = ray.remote(Host)


class RayLauncher:
    copies = 1
    shares_cpus = False

    def __init__(self, launch: Launch, cluster: Cluster) -> None:
        config, options = launch.config, launch.config.options
        gpus = len(config.devices.groups[0]) if config.devices.groups else 0
        wanted = {"CPU": options.threads or gpus or cluster.cpus, "GPU": gpus} | (options.ray_resources or {})
        self._resources = {name: amount for name, amount in wanted.items() if amount}
        if not self._resources:
            raise LoadError("option.ray_resources: must reserve something")
        cores = str(max(1, math.floor(wanted["CPU"])))
        own = {} if wanted["GPU"] else {CPU_BUDGET_VARIABLE: cores, "OMP_NUM_THREADS": cores, GPUS_VARIABLE: ""}
        model_id = launch.properties.get("model_id", "").strip()
        secrets = [] if (config.folder / model_id).exists() else [HUB_TOKEN]
        self._environment = carried(launch.environment, *secrets) | own | config.environment
        self._archive = FolderArchive.pack(config.folder)

    @contextlib.asynccontextmanager
    async def start(self, launch: Launch, most_workers: int) -> AsyncIterator[LaunchedWorker]:
        timeout = launch.config.options.model_loading_timeout
        python = None if launch.python == sys.executable else launch.python  # None: the node's own
        async with contextlib.AsyncExitStack() as cleanup:
            try:
                group = await asyncio.to_thread(ray.util.placement_group, [self._resources])
                cleanup.push_async_callback(_remove, group)  # and the host with it
                host = await asyncio.to_thread(self._make_host, group)
                async with asyncio.timeout(timeout):
                    link = cleanup.enter_context(
                        SecureLink(ray.util.get_node_ip_address(), await host.public_key.remote())
                    )
                    name, folder = await host.start.remote(
                        self._archive, python, link.endpoint, link.public_key, self._environment
                    )
            except TimeoutError:
                raise LoadError(
                    f"No node had {self._resources} free within {timeout:g} s (option.ray_resources)"
                ) from None
            except (RayError, ValueError) as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                raise LoadError(f"Cannot start a worker on Ray: {cause}") from None
            yield LaunchedWorker(_RemoteProcess(name, host), link, folder, is_remote=True)

    def pin(self, checkpoint: Path) -> dict[str, str]:
        """Each node has its own cache of the Hub, where a snapshot is named by its commit."""
        snapshots = (path for path in (checkpoint, *checkpoint.parents[:2]) if path.parent.name == "snapshots")
        return next(({"revision": snapshot.name} for snapshot in snapshots), {})

    def _make_host(self, group: Any) -> Any:
        others = dict(self._resources)
        cpus, gpus, memory = (others.pop(name, 0) for name in ("CPU", "GPU", "memory"))
        strategy = PlacementGroupSchedulingStrategy(group)
        return _HOST.options(
            num_cpus=cpus, num_gpus=gpus, memory=memory or None, resources=others, scheduling_strategy=strategy
        ).remote()


class _RemoteProcess:
    """A worker ends with its host, so a host that is gone counts as a kill."""

    def __init__(self, name: str, host: Any) -> None:
        self.name, self._host, self._is_gone = name, host, asyncio.get_running_loop().create_future()

    async def read(self) -> bytes:
        return bytes(await self._ask(self._host.read.remote(), b""))

    async def wait(self) -> int:
        return int(await self._ask(self._host.wait.remote(), -signal.SIGKILL))

    async def kill(self) -> None:
        try:
            await asyncio.wait_for(self._host.kill.remote(), _SECONDS_TO_KILL)
        except (RayError, TimeoutError):
            self._is_gone.set_result(None)

    async def _ask(self, call: Any, otherwise: object) -> Any:
        answer = asyncio.wrap_future(call.future())
        try:
            await asyncio.wait([answer, self._is_gone], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() and not answer.exception() else otherwise
        finally:
            answer.cancel()


async def _remove(group: Any) -> None:
    with contextlib.suppress(RayError):
        await asyncio.to_thread(ray.util.remove_placement_group, group)
