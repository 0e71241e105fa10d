"""The worker's main loop: load the handler, then answer each call until a reply is marked last."""

import asyncio
import contextlib
import gc
import inspect
from collections.abc import Generator, Iterator
from pathlib import Path

from djl_python.errors import explain_failed_load, status_of
from djl_python.outputs import Output, to_bytes
from djl_python.progress import set_progress_listener
from djl_python.serving.model_files import following
from djl_python.worker.async_serving import first_output, serve_concurrently
from djl_python.worker.conversion import finalize, to_failure, to_input, to_reply
from djl_python.worker.handler import Handler, load_handler
from djl_python.worker.link import FrontendLink
from djl_python.worker.ranks import OtherRanks, count_ranks
from protocol.config.settings import Options
from protocol.errors import LoadError, ProtocolError
from protocol.system.resources import release_freed_memory
from protocol.wire.messages import Call, FilesChanged, Hello, Load, Progress, Ready, Reply


def serve(link: FrontendLink) -> None:
    link.send(Hello())
    if not isinstance(load := link.receive(), Load):
        raise ProtocolError(f"expected a load, got a {load.type}")
    # An async handler's warm-up may create objects that are bound to its event loop, so one loop serves throughout.
    with asyncio.Runner() as runner:
        with _sparing_collections():
            with _reporting_progress(link, load.id):
                handler, answer = _load(link, load, runner)
            link.send(answer)
        if handler and handler.is_async:
            runner.run(serve_concurrently(link, handler))
        while True:
            if isinstance(call := link.receive(), Call) and handler:
                with _reporting_progress(link, call.id):
                    _answer(link, handler, call)


@contextlib.contextmanager
def _reporting_progress(link: FrontendLink, call_id: int) -> Iterator[None]:
    set_progress_listener(lambda text: link.send(Progress(id=call_id, text=text)), lambda: link.is_abandoned(call_id))
    try:
        yield
    finally:
        set_progress_listener(lambda text: None)


@contextlib.contextmanager
def _sparing_collections() -> Iterator[None]:
    """Imports make objects that last. Collections would walk them again and again, now and in the middle of steps."""
    usual = gc.get_threshold()
    gc.set_threshold(sparing := 100_001)
    yield
    gc.collect()
    gc.freeze()
    release_freed_memory()
    if gc.get_threshold()[0] == sparing:  # else the handler has its own wishes
        gc.set_threshold(*usual)


def _load(link: FrontendLink, load: Load, runner: asyncio.Runner) -> tuple[Handler | None, Ready | Reply]:
    try:
        options = Options.parse(load.properties, "option.")
        others = OtherRanks(link, load, options, ranks) if (ranks := count_ranks(load, options)) > 1 else None
        with following(load.files) as model_files:
            handler = load_handler(Path(load.model_dir), options)
            output = handler(to_input(load.properties, []))
            if inspect.isawaitable(output) or inspect.isasyncgen(output):
                output = runner.run(first_output(output))
        reply = to_reply(load.id, output)
        if reply.code >= 300:
            raise LoadError(f"The handler's warm-up call answered {reply.code}: {reply.body.decode(errors='replace')}")
        files = model_files.finish(load.needs_digests)
        if others:
            others.finish_loading()
    except Exception as error:
        code = error.status if isinstance(error, FilesChanged) else status_of(error)
        return None, Reply(id=load.id, code=code, message=explain_failed_load(error))
    ready = Ready(
        id=load.id, capabilities=handler.capabilities, properties=reply.properties, content=reply.content, files=files
    )
    return handler, ready


def _answer(link: FrontendLink, handler: Handler, call: Call) -> None:
    output = None
    try:
        output = handler(to_input(call.properties, call.content, as_bytearrays=handler.has_users_code))
        reply = to_reply(call.id, output)
        if output is not None and output.stream_content is not None:
            link.send(reply.model_copy(update={"last": False, "content": []}))
            _stream(link, call.id, output)
            reply = Reply(id=call.id)
    except Exception as error:
        reply = to_failure(call.id, error)
    link.send(reply)
    finalize(output)


def _stream(link: FrontendLink, call_id: int, output: Output) -> None:
    items, formatter = output.stream_content or (), output.stream_output_formatter
    for item in items:
        link.send(Reply(id=call_id, last=False, content=[("data", to_bytes(formatter(item) if formatter else item))]))
        if link.is_abandoned(call_id):
            break
    if isinstance(items, Generator):
        items.close()
