"""One worker process, from its start to its end."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncIterator, Callable

from frontend.failures import WorkerKilled, WorkerLost, error_in
from frontend.loading.launch import Launch
from frontend.workers.launcher import LaunchedWorker
from frontend.workers.link import OpenCall, WorkerLink
from frontend.workers.process import MAX_LINE, Process
from protocol.errors import LoadError
from protocol.wire.messages import VERSION, Call, Content, FilesChanged, FileState, Hello, Load, Ready, Reply

_SECONDS_TO_END = 5


class Worker:
    """A worker that has loaded its handler."""

    def __init__(self, started: LaunchedWorker, ready: Ready) -> None:
        self.name, self.folder, self.gpus = started.process.name, started.folder, started.gpus
        self.ready = ready
        self.lost = started.link.lost
        self._link = started.link

    def give_up(self, cause: WorkerLost) -> None:
        self._link.close(cause)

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
async def run_worker(
    started: LaunchedWorker,
    launch: Launch,
    files: dict[str, FileState],
    on_progress: Callable[[str], None],
    on_log_line: Callable[[str], None],
) -> AsyncIterator[Worker]:
    """Load the handler from these `files`, if any are known, or raise LoadError. The process ends with the block."""
    watcher = asyncio.create_task(_watch(started.process, started.link))
    relay = asyncio.create_task(_relay_log(started.process, on_log_line))
    try:
        yield Worker(started, await _load(started, launch, files, on_progress))
    finally:
        await started.process.kill()
        await asyncio.wait([watcher, relay], timeout=_SECONDS_TO_END)
        relay.cancel()


async def _watch(process: Process, link: WorkerLink) -> None:
    status = await process.wait()
    cause = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    link.close((WorkerKilled if status == -signal.SIGKILL else WorkerLost)(f"The worker {cause}"))


async def _relay_log(process: Process, on_line: Callable[[str], None]) -> None:
    """Copy the worker's output to ours in whole lines, so that no other line lands inside one."""
    unfinished = b""
    while True:
        chunk = await process.read()
        output = unfinished + chunk
        end = max(output.rfind(b"\n"), output.rfind(b"\r")) + 1  # a progress bar ends its lines with \r
        if not chunk or len(output) - end > MAX_LINE:
            end = len(output)
        whole, unfinished = output[:end], output[end:]
        with contextlib.suppress(OSError):  # a closed log must not block the worker
            sys.stderr.buffer.write(whole)
            sys.stderr.buffer.flush()
        for line in whole.splitlines():
            on_line(line.decode(errors="replace"))
        if not chunk:
            return


async def _load(
    started: LaunchedWorker, launch: Launch, files: dict[str, FileState], on_progress: Callable[[str], None]
) -> Ready:
    link, timeout = started.link, launch.config.options.model_loading_timeout
    try:
        with link.greeting as greeting, link.open_call() as call:
            if (hello := await greeting.next_message(timeout)) != Hello():
                raise LoadError(f"The worker greeted with {hello}, but this server speaks protocol version {VERSION}")
            link.send(
                Load(
                    id=call.id,
                    model_dir=str(started.folder),
                    properties=launch.properties,
                    files=files,
                    needs_digests=started.is_remote,
                )
            )
            answer = await call.next_message(timeout, on_progress)
    except TimeoutError:
        raise LoadError(f"The load made no progress for {timeout:g} s (option.model_loading_timeout)") from None
    except WorkerLost as lost:
        raise LoadError(f"{lost.message} while it loaded the model") from None
    if isinstance(answer, Reply) and answer.code == FilesChanged.status:
        raise FilesChanged(answer.message)
    if isinstance(answer, Reply):
        raise LoadError(answer.message, 507 if answer.code == 507 else None)
    if not isinstance(answer, Ready):
        raise LoadError(f"The worker sent a stray {answer.type}")
    return answer


def error_text(reply: Reply) -> str:
    text = reply.body.decode(errors="replace") or f"The handler answered {reply.code} {reply.message}"
    return error_in(reply.body, text)
