"""The actor that is a worker's parent on its node. No request passes through it, or through Ray."""

import os
import sys
import tempfile
from pathlib import Path

import ray
import zmq

from frontend.cluster.folder_archive import FolderArchive
from frontend.workers.process import ChildProcess
from protocol.wire.messages import CURVE_VARIABLE


class Host:
    def __init__(self) -> None:
        self._keys = zmq.curve_keypair()  # made here, so that the secret one never travels
        self._scratch = tempfile.TemporaryDirectory(prefix="rollserve-")

    async def public_key(self) -> bytes:
        return self._keys[0]

    async def start(
        self,
        archive: FolderArchive,
        python: str | None,
        endpoint: str,
        frontend_key: bytes,
        environment: dict[str, str],
    ) -> tuple[str, Path]:
        """Returns the worker's name and the model's folder."""
        folder, keys = archive.unpack(Path(self._scratch.name)), b" ".join([frontend_key, *self._keys]).decode()
        environment = os.environ | environment | {CURVE_VARIABLE: keys}
        self._process = await ChildProcess.start(python or sys.executable, endpoint, folder, environment)
        return f"{self._process.name} on {ray.util.get_node_ip_address()}", folder

    async def read(self) -> bytes:
        return await self._process.read()

    async def wait(self) -> int:
        return await self._process.wait()

    async def kill(self) -> None:
        await self._process.kill()
        self._scratch.cleanup()
