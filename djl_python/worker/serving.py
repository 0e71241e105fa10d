"""The worker's main loop: one call at a time, each answered until a reply is marked last."""

import contextlib
import logging
import traceback
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from djl_python.inputs import Input
from djl_python.outputs import Output, to_bytes
from djl_python.pair_list import PairList
from djl_python.progress import set_progress_listener
from djl_python.worker.handler import Handler, load_handler
from djl_python.worker.link import Link
from protocol.errors import LoadError, ProtocolError
from protocol.messages import Call, Content, Hello, Load, Progress, Ready, Reply
from protocol.settings import Options

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY_TYPES = "MemoryError", "OutOfMemoryError"
_OUT_OF_MEMORY_TEXTS = "CUDA error: out of memory", "No available memory for the cache blocks"


def serve(link: Link) -> None:
    link.send(Hello())
    handler = None
    while True:
        match link.receive():
            case Load() as load:
                with _reporting_progress(link, load.id):
                    handler, answer = _load(load)
                link.send(answer)
            case Call() as call:
                if not handler:
                    raise ProtocolError("a call came before the handler was loaded")
                with _reporting_progress(link, call.id):
                    _answer(link, handler, call)


@contextlib.contextmanager
def _reporting_progress(link: Link, call_id: int) -> Iterator[None]:
    set_progress_listener(lambda text: link.send(Progress(id=call_id, text=text)))
    try:
        yield
    finally:
        set_progress_listener(lambda text: None)


def _load(load: Load) -> tuple[Handler | None, Ready | Reply]:
    try:
        handler = load_handler(Path(load.model_dir), Options.parse(load.properties, "option."))
        reply = _to_reply(load.id, handler(_to_input(load.properties, [])))
        if reply.code >= 300:
            raise LoadError(f"The handler's warm-up call answered {reply.code}: {reply.body.decode(errors='replace')}")
    except Exception as error:
        cause = (
            str(error) if isinstance(error, LoadError) else f"The handler failed to load.\n{_users_traceback(error)}"
        )
        return None, Reply(id=load.id, code=_status_of(error), message=cause)
    ready = Ready(id=load.id, capabilities=handler.capabilities, properties=reply.properties, content=reply.content)
    return handler, ready


def _answer(link: Link, handler: Handler, call: Call) -> None:
    try:
        output = handler(_to_input(call.properties, call.content))
        reply = _to_reply(call.id, output)
        if output is not None and output.stream_content is not None:
            link.send(reply.model_copy(update={"last": False, "content": []}))
            _stream(link, call.id, output)
            reply = Reply(id=call.id)
    except Exception as error:
        logger.error("The handler failed.\n%s", _users_traceback(error))
        reply = _to_reply(call.id, Output().error(str(error) or type(error).__name__, _status_of(error)))
    link.send(reply)


def _stream(link: Link, call_id: int, output: Output) -> None:
    items, formatter = output.stream_content or (), output.stream_output_formatter
    for item in items:
        link.send(Reply(id=call_id, last=False, content=[("data", to_bytes(formatter(item) if formatter else item))]))
        if link.is_abandoned(call_id):
            break
    if isinstance(items, Generator):
        items.close()


def _to_input(properties: dict[str, str], content: Content) -> Input:
    inputs = Input()
    inputs.properties = dict(properties)
    inputs.content = PairList([key for key, _ in content], [bytearray(value) for _, value in content])
    return inputs


def _to_reply(call_id: int, output: Any) -> Reply:
    if output is None:
        return Reply(id=call_id, code=204, message="No Content")
    if not isinstance(output, Output):
        raise TypeError(f"The handler must return an Output or None, not {type(output).__name__}")
    return Reply(
        id=call_id,
        code=output.code,
        message=str(output.message),
        properties={str(key): str(value) for key, value in output.properties.items()},
        content=[(key or "", to_bytes(value)) for key, value in output.content],
    )


def _status_of(error: Exception) -> int:
    is_memory = type(error).__name__ in _OUT_OF_MEMORY_TYPES or any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
    return 507 if is_memory else 424


def _users_traceback(error: Exception) -> str:
    """The traceback without the frames that lead from this loop into the handler."""
    report = traceback.TracebackException.from_exception(error)
    plumbing = str(Path(__file__).parent), "<frozen importlib"
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(plumbing)]
    return "".join(report.format()).rstrip()
