"""One worker process, from its start to its end."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from frontend.config import ModelConfig
from frontend.failures import WorkerLost
from frontend.link import Link, OpenCall
from protocol.errors import LoadError
from protocol.messages import VERSION, Call, Content, Hello, Load, Ready, Reply


class Worker:
    """A worker that has loaded its handler."""

    def __init__(self, pid: int, link: Link, ready: Ready) -> None:
        self.pid = pid
        self.ready = ready
        self.lost = link.lost
        self._link = link

    def start_call(self, properties: dict[str, str], content: Content) -> OpenCall:
        call = self._link.open_call()
        self._link.send(Call.model_construct(id=call.id, properties=properties, content=content))
        return call

    async def call(self, properties: dict[str, str], content: Content, timeout: float) -> Reply:
        """Make a call that has a single reply."""
        with self.start_call(properties, content) as call:
            reply = await call.next_reply(timeout)
            if not reply.last:
                call.abandon()
            return reply


@contextlib.asynccontextmanager
async def run_worker(config: ModelConfig, on_progress: Callable[[str], None]) -> AsyncIterator[Worker]:
    """Start a worker and load its handler, or raise LoadError. The process ends with the block."""
    # Only our user can enter a temporary folder, and so reach the socket.
    with tempfile.TemporaryDirectory(prefix="rollserve-") as private, contextlib.ExitStack() as cleanup:
        model_dir = config.folder or Path(tempfile.mkdtemp(dir=private))
        link = Link(endpoint := f"ipc://{private}/worker")
        cleanup.callback(link.close, WorkerLost("The worker was stopped"))
        # -P keeps the model folder off the import path until our own packages are loaded. In a session of its
        # own, the worker does not see the terminal's Ctrl-C: the frontend decides when it ends.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-u", "-m", "djl_python.worker", endpoint),
            stdin=asyncio.subprocess.PIPE,
            cwd=model_dir,
            start_new_session=True,
        )
        watcher = asyncio.create_task(_watch(process, link))
        try:
            yield Worker(process.pid, link, await _load(link, config, model_dir, on_progress))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever the handler started
            await watcher


async def _watch(process: asyncio.subprocess.Process, link: Link) -> None:
    status = await process.wait()
    cause = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    link.close(WorkerLost(f"The worker {cause}"))


async def _load(link: Link, config: ModelConfig, model_dir: Path, on_progress: Callable[[str], None]) -> Ready:
    timeout = config.options.model_loading_timeout
    try:
        with link.greeting as greeting, link.open_call() as call:
            if (hello := await greeting.next_message(timeout)) != Hello():
                raise LoadError(f"The worker greeted with {hello}, but this server speaks protocol version {VERSION}")
            link.send(Load(id=call.id, model_dir=str(model_dir), properties=config.handler_properties))
            answer = await call.next_message(timeout, on_progress)
    except TimeoutError:
        raise LoadError(f"The load made no progress for {timeout:g} s (option.model_loading_timeout)") from None
    except WorkerLost as lost:
        raise LoadError(f"{lost.message} while it loaded the model") from None
    if not isinstance(answer, Ready):
        raise LoadError(answer.message if isinstance(answer, Reply) else f"The worker sent a stray {answer.type}")
    return answer


def error_text(reply: Reply) -> str:
    """The cause in a failed reply, which `Output.error` puts in a JSON body."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        return str(json.loads(reply.body)["error"])
    return reply.body.decode(errors="replace") or f"The handler answered {reply.code} {reply.message}"
