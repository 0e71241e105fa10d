"""A process for each rank of a user's handler, as DJL's MPI mode gives.

The other ranks are ordinary workers, to which rank 0 plays the frontend. Only its own replies reach the client.
"""

import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from djl_python.worker.handler import MODEL_PY, RANK_VARIABLE
from djl_python.worker.link import FrontendLink
from protocol.config.settings import DeviceOptions, HandlerRankOptions, Options
from protocol.system.resources import keep_ranks_on_loopback
from protocol.wire import messages
from protocol.wire.messages import Call, Load, Ready, Reply

logger = logging.getLogger(__name__)

_OLD_ENGINES = "deepspeed", "fastertransformer"  # from before DJL's passive workers
_KNOWS_RANKS = re.compile(rb"init_process_group|init_distributed|init_inference|OMPI_COMM_WORLD|LOCAL_RANK|WORLD_SIZE")
_SECONDS_BETWEEN_LOOKS = 0.05


def count_ranks(load: Load, options: Options) -> int:
    """A handler that knows nothing of ranks would only load the model several times, so it stays one process."""
    engine, path = (options.engine or "").lower(), Path(load.model_dir, options.entry_point or MODEL_PY)
    path = path if path.suffix == ".py" else path.with_name(f"{path.name}.py")
    if RANK_VARIABLE in os.environ or not path.is_file():
        return 1
    if (is_wanted := HandlerRankOptions.parse(load.properties, "option.").rank_processes) is None:
        is_mpi = engine in ("mpi", *_OLD_ENGINES) or load.properties.get("mpi_mode", "").strip().lower() == "true"
        is_wanted = is_mpi and bool(_KNOWS_RANKS.search(path.read_bytes()))
    degrees = {key: value for key, value in load.properties.items() if key.endswith("_parallel_degree")}
    return DeviceOptions.parse(degrees, "option.").ranks if is_wanted else 1


class OtherRanks:
    def __init__(self, link: FrontendLink, load: Load, options: Options, ranks: int) -> None:
        """Sets this process's variables, so it comes before the handler is imported."""
        are_passive = HandlerRankOptions.parse(load.properties, "option.").use_passive_workers
        self._are_active = (options.engine or "").lower() in _OLD_ENGINES if are_passive is None else not are_passive
        self._link, self._load, self._is_loading = link, load, True
        self._lock, self._ready = threading.Lock(), threading.Semaphore(0)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(spare.getsockname()[1]))
        keep_ranks_on_loopback()
        os.environ.update(_describe(0, ranks))
        self._sockets = [self._start(rank, ranks) for rank in range(1, ranks)]
        if self._are_active:
            link.repeat = self._repeat
        logger.info(
            "The handler has %d ranks, and %s every call", ranks, "each gets" if self._are_active else "rank 0 gets"
        )

    def finish_loading(self) -> None:
        """A passive rank may never return from its warm-up call."""
        for _ in self._sockets if self._are_active else ():
            self._ready.acquire()
        with self._lock:
            self._is_loading = False

    def _start(self, rank: int, ranks: int) -> "zmq.Socket[bytes]":
        ours: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        ours.hwm = 0  # no rank may wait for us to read what we only drop
        private = tempfile.TemporaryDirectory(prefix="rollserve-")  # only our user can enter it
        ours.bind(endpoint := f"ipc://{private.name}/rank")
        command = sys.executable, "-P", "-u", "-m", "djl_python.worker", endpoint
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | _describe(rank, ranks))
        threading.Thread(target=self._watch, args=(rank, process, ours, private.cleanup), daemon=True).start()
        return ours

    def _repeat(self, call: Call) -> None:
        frame = messages.encode(call)
        with self._lock:
            for each in self._sockets:
                each.send(frame)

    def _watch(
        self, rank: int, process: subprocess.Popen[bytes], ours: "zmq.Socket[bytes]", unlink: Callable[[], None]
    ) -> None:
        cause = None
        while not cause:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with self._lock:
                cause = self._read(ours, unlink)
            if not cause and process.poll() is not None:
                cause = f"It ended with status {process.returncode}"
        # Ranks wait for one another, so none can go on alone. The frontend ends a worker whose load has failed.
        with self._lock:
            if self._is_loading:
                self._link.send(Reply(id=self._load.id, code=424, message=f"Rank {rank}: {cause}"))
                return
        logger.error("Rank %d has failed, so all ranks stop. %s", rank, cause)
        os._exit(1)

    def _read(self, ours: "zmq.Socket[bytes]", unlink: Callable[[], None]) -> str | None:
        """Why the rank's load failed, if it has."""
        while ours.poll(0):
            match messages.decode(ours.recv()):
                case messages.Hello():
                    unlink()  # it has connected, and a killed process could not clean up later
                    ours.send(messages.encode(self._load.model_copy(update={"needs_digests": False})))
                case Ready():
                    self._ready.release()
                case Reply(id=self._load.id, message=cause):
                    return cause
        return None


def _describe(rank: int, ranks: int) -> dict[str, str]:
    """As Open MPI and torchrun do."""
    places = RANK_VARIABLE, "RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"
    sizes = "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    return dict.fromkeys(places, str(rank)) | dict.fromkeys(sizes, str(ranks))
