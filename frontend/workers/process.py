"""A worker's process, as seen by its parent."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, Self

from protocol.errors import LoadError

MAX_LINE = 2**16


class Process(Protocol):
    name: str  # for the log

    async def read(self) -> bytes:
        """The next part of its output, and nothing at the end."""

    async def wait(self) -> int:
        """Its exit status, or the signal that ended it, negated."""

    async def kill(self) -> None: ...


class ChildProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.name, self._process = str(process.pid), process

    @classmethod
    async def start(cls, python: str, endpoint: str, folder: Path, environment: Mapping[str, str]) -> Self:
        try:
            # -P keeps the model folder off the import path until our own packages are loaded. In a session of its
            # own, the worker does not see the terminal's Ctrl-C: the frontend decides when it ends.
            process = await asyncio.create_subprocess_exec(
                *(python, "-P", "-u", "-m", "djl_python.worker", endpoint),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                cwd=folder,
                env={"TOKENIZERS_PARALLELISM": "false", **environment},
                start_new_session=True,
            )
        except OSError as error:
            raise LoadError(f"Cannot start a worker in {folder}: {error}") from None
        return cls(process)

    async def read(self) -> bytes:
        return await self._process.stdout.read(MAX_LINE) if self._process.stdout else b""

    async def wait(self) -> int:
        return await self._process.wait()

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the handler started
