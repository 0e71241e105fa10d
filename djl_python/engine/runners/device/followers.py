"""The ranks after the first. Rank 0 starts them, and passes them its calls over sockets that no other process has.

Ranks wait for one another in every layer, so none can go on alone. When one fails, rank 0 ends its own process, and
whoever supervises that starts a new group.
"""

import datetime
import logging
import os
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch
import torch.distributed as distributed

from djl_python.engine.errors import Unsupported
from djl_python.engine.runners.device.placement import Placement
from djl_python.engine.runners.device.rank import Rank
from djl_python.engine.runners.transformers.batching_check import BatchingCheck
from protocol.config.settings import Options
from protocol.system.logs import configure_logging
from protocol.system.resources import keep_ranks_on_loopback

logger = logging.getLogger(__name__)

# Collections during the imports would take seconds.
_PROGRAM = f"import gc; gc.disable(); from {__name__} import main; gc.freeze(); gc.enable(); main()"


class Followers:
    def __init__(self, placement: Placement, ranks: int) -> None:
        self._connections: list[Connection] = []
        self._is_closed = False
        # The handler's options may hold its functions, which no other process can import.
        options = Options.parse(placement.options.model_dump(include={"runner", "trust_remote_code", "max_model_len"}))
        described = placement.checkpoint, options, placement.own, placement.device.type == "cuda"
        # The ranks meet in a file with no name. A store on TCP would let in anyone.
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        command, store = (sys.executable, "-P", "-c", _PROGRAM), self._store.fileno()
        for rank in range(1, ranks):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=[store])
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()
            ours.send(((*described, rank), ranks, store, torch.get_num_threads()))
            self._connections.append(ours)
        _join(placement, ranks, store)

    def tell(self, method: str, *arguments: Any) -> None:
        """Have each call a method of its `Rank`."""
        for connection in self._connections:
            connection.send((method, arguments))

    def abort(self, cause: str) -> NoReturn:
        logger.error("%s, so all ranks stop", cause)
        os._exit(1)

    def close(self) -> None:
        self._is_closed = True
        for connection in self._connections:
            connection.close()
        if distributed.get_backend() == "nccl":  # an orderly end needs the other ranks
            distributed.distributed_c10d._abort_process_group()
        else:
            distributed.destroy_process_group()
        self._store.close()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._is_closed:
            self.abort(f"Rank {rank} ended with status {status}")


def _join(placement: Placement, ranks: int, store: int) -> None:
    keep_ranks_on_loopback()
    timeout, on_gpu = datetime.timedelta(hours=1), placement.device.type == "cuda"  # the frontend has the timeouts
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=distributed.FileStore(f"/dev/fd/{store}"),  # type: ignore[attr-defined]
        rank=placement.rank,
        world_size=ranks,
        timeout=timeout,
        device_id=placement.device if on_gpu else None,
    )


def _follow(leader: Connection) -> None:
    described, ranks, store, threads = leader.recv()
    torch.set_num_threads(threads)
    placement = Placement(*described)
    _join(placement, ranks, store)
    try:
        model = placement.settle(placement.read(), ranks)
        rank = Rank(placement, model, BatchingCheck(model), ranks)  # rank 0 needs our part of the check's passes
    except Unsupported:
        leader.recv()  # rank 0 finds the same, and dismisses us
        return
    while True:
        method, arguments = leader.recv()
        with torch.inference_mode():
            getattr(rank, method)(*arguments)


def main() -> NoReturn:
    configure_logging()
    try:
        _follow(Connection(0))
    except (EOFError, ConnectionResetError):
        pass
    except Exception:
        logger.exception("A rank has failed")
        os._exit(1)
    os._exit(0)  # a clean exit would wait for the other ranks
