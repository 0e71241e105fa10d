"""Where a model's workers run. `cluster/launcher.py` has the other kind."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple, Protocol

from frontend.config.devices import Devices
from frontend.loading.launch import Launch
from frontend.workers.link import WorkerLink
from frontend.workers.process import ChildProcess, Process
from protocol.system.resources import CPU_SHARE_VARIABLE, GPUS_VARIABLE, core_budget, cpu_budget
from protocol.system.topology import PIN_VARIABLE, numa_nodes
from protocol.wire.messages import FilesChanged


class LaunchedWorker(NamedTuple):
    """A worker that has yet to greet us."""

    process: Process
    link: WorkerLink
    folder: Path  # the model's, as it finds it
    gpus: str = ""  # which of this machine's it has
    is_remote: bool = False  # the model's workers may be on several machines


class Launcher(Protocol):
    copies: int  # `minWorkers` and `maxWorkers` count for each
    shares_cpus: bool  # the workers compute on the frontend's cores

    def start(self, launch: Launch, most_workers: int) -> contextlib.AbstractAsyncContextManager[LaunchedWorker]:
        """Raises LoadError. The caller kills the process."""

    def pin(self, checkpoint: Path) -> dict[str, str]:
        """The properties with which later workers load what the first one found at this path."""


class LocalLauncher:
    shares_cpus = True

    def __init__(self, devices: Devices) -> None:
        self.copies = max(1, len(devices.groups))
        # By a value for CUDA's variable. An empty one hides every GPU.
        self._workers_on = Counter(dict.fromkeys([""] if devices.hides_gpus else map(",".join, devices.groups), 0))
        # The same for the CPUs of each NUMA node.
        self._workers_in = Counter(dict.fromkeys((" ".join(map(str, sorted(node))) for node in numa_nodes()), 0))
        self._has_gpus = bool(devices.groups)
        self._pinned: Path | None = None

    @contextlib.asynccontextmanager
    async def start(self, launch: Launch, most_workers: int) -> AsyncIterator[LaunchedWorker]:
        if self._pinned and not (self._pinned.exists() and launch.config.folder.is_dir()):
            raise FilesChanged("The folder that the model was loaded from is gone")
        environment, gpus = launch.environment, ""
        if most_workers > 1:
            threads, cores = (str(max(1, budget // most_workers)) for budget in (cpu_budget(), core_budget()))
            environment = {"OMP_NUM_THREADS": threads, CPU_SHARE_VARIABLE: cores} | environment
        with contextlib.ExitStack() as cleanup:
            if self._workers_on:
                environment = environment | {GPUS_VARIABLE: (gpus := _take_emptiest(self._workers_on, cleanup))}
            # With fewer workers, a node's cores would stay idle.
            if 1 < len(self._workers_in) <= launch.config.settings.min_workers and not self._has_gpus:
                environment = environment | {PIN_VARIABLE: _take_emptiest(self._workers_in, cleanup)}
            # Only our user can enter a temporary folder, and so reach the socket.
            private = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rollserve-"))
            link, folder = cleanup.enter_context(WorkerLink(f"ipc://{private}/worker")), launch.config.folder
            yield LaunchedWorker(
                await ChildProcess.start(launch.python, link.endpoint, folder, environment), link, folder, gpus
            )

    def pin(self, checkpoint: Path) -> dict[str, str]:
        self._pinned = checkpoint
        return {"model_id": str(checkpoint)}


def _take_emptiest(workers: Counter[str], until: contextlib.ExitStack) -> str:
    place = min(workers, key=workers.__getitem__)
    workers[place] += 1
    until.callback(workers.subtract, [place])
    return place
