"""`rollserve chat`: a conversation in the terminal."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from frontend.cli.console import explaining_errors
from frontend.cli.remote import ApiKey, ask_server
from protocol.errors import LoadError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


def chat(
    model: Annotated[str, typer.Argument(help="As for serve. With --url, a name on that server.")],
    url: Annotated[str | None, typer.Option(help="Use this server, and start none.")] = None,
    api_key: ApiKey = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2, help="0 is greedy.")] = None,
) -> None:
    """Chat with a model. /clear forgets the conversation, Ctrl+C stops an answer, and Ctrl+D or /bye ends it."""
    start = [{"role": "system", "content": system}] if system else []
    with explaining_errors(), contextlib.nullcontext(url) if url else _own_server(model) as address:
        messages = list(start)
        for line in _read_lines():
            if line == "/clear":
                messages = list(start)
                continue
            asked = [*messages, {"role": "user", "content": line}]
            body = {"model": model if url else None, "messages": asked, "options": {"temperature": temperature}}
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(address, api_key, body)}]
            except LoadError as error:
                if error.status != 400:
                    raise
                print(f"error: {error}. /clear starts anew.", file=sys.stderr)


def _read_lines() -> Iterator[str]:
    import readline  # noqa: F401 (gives `input` editing and a history)

    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input(">>> " * sys.stdin.isatty()).strip()) != "/bye":
            if line:
                yield line


def _answer(url: str, api_key: str | None, body: dict[str, Any]) -> str:
    said = ""
    with contextlib.suppress(KeyboardInterrupt), ask_server(url, api_key, "/api/chat", body) as reply:
        for line in map(json.loads, reply):
            if "error" in line:
                raise LoadError(line["error"])
            if thought := line["message"].get("thinking"):
                typer.secho(_CONTROL.sub("", thought), nl=False, dim=True, err=True)
            said += line["message"]["content"]
            print(_CONTROL.sub("", line["message"]["content"]), end="", flush=True)
    print()
    return said


@contextlib.contextmanager
def _own_server(model: str) -> Iterator[str]:
    """In a session of its own, so that Ctrl+C stops only an answer. Its log shows until it is ready."""
    command = [sys.executable, "-P", "-m", "frontend", "serve", "--host", "127.0.0.1", "--port", "0", "--", model]
    environment = os.environ | {"SERVING_REQUEST_LOG": "off"}
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as server:
        try:
            if not (ready := re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline() if server.stdout else "")):
                raise LoadError(f"{model} could not be served")
            yield ready[0]
        finally:
            server.terminate()
