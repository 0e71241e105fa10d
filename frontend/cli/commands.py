"""The `rollserve` and `djl-serving` commands."""

import argparse
import gc
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn
from urllib.parse import urlsplit

import typer

from frontend.cli import library
from frontend.cli.bench.command import bench
from frontend.cli.chat import chat
from frontend.cli.console import Console, explaining_errors
from frontend.cli.keys import keys_app
from frontend.config.model import ModelSource
from frontend.config.server import API_KEY_VARIABLE, ServerConfig, read_server_config
from frontend.config.startup import sources_from_arguments, sources_from_keys
from protocol import RELEASE
from protocol.config.properties import Entries, Entry
from protocol.errors import LoadError

app = typer.Typer(
    help="Rollserve, a model server.", add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

_API_KEY_HELP = f"Require this key on every route but health. May be repeated. Beats {API_KEY_VARIABLE}."

Models = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL]...", help="Hub ids, folders, archives or URLs. By default the current folder."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="[MODEL:]KEY=VALUE", help="Any key of a model or the server. Beats all else."),
]


@app.command()
def serve(
    models: Models = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="0 picks a free one.", show_default="8080")] = None,
    assignments: Assignments = None,
    api_keys: Annotated[list[str] | None, typer.Option("--api-key", metavar="KEY", help=_API_KEY_HELP)] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Reload a model when its code or properties change.")
    ] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the workers on this Ray cluster.")] = None,
    has_library: Annotated[bool, typer.Option("--library", help="Load any local model that a request names.")] = False,
) -> None:
    """Serve models over HTTP."""
    with explaining_errors() as console:
        overrides = _parse_assignments(assignments) | ({} if ray is None else {"ray_address": Entry(ray, "--ray")})
        overrides |= {"library": Entry("true", "--library")} if has_library else {}
        config = read_server_config(os.environ, overrides=overrides, api_keys=api_keys)
        moved = {} if host is None and port is None else _moved_address(config, host, port)
        config = read_server_config(os.environ, overrides=overrides | moved, api_keys=api_keys)
        _serve(config, sources_from_arguments(models or [], overrides, config), console, reload)


@app.command()
def check(models: Models = None, assignments: Assignments = None) -> None:
    """Show each setting with its source, the handler and the runner, without loading weights."""
    from frontend.cli.check import check as report

    with explaining_errors():
        overrides = _parse_assignments(assignments)
        config = read_server_config(os.environ, overrides=overrides)
        sys.exit(0 if report(config, sources_from_arguments(models or [], overrides, config)) else 1)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"rollserve {RELEASE}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the release.")] = False,
) -> None:
    pass


app.command()(bench)
app.command()(chat)
app.command()(library.pull)
app.command("list")(library.list_models)
app.command("rm")(library.remove)
app.command("ps")(library.list_loaded)
app.add_typer(library.cache_app, name="cache")
app.add_typer(keys_app, name="keys")


def main() -> None:
    app(prog_name="rollserve")


class _DjlArguments(argparse.ArgumentParser):
    """argparse, because `-m` takes several values. Bad arguments exit with 1, as DJL's do."""

    def error(self, message: str) -> NoReturn:
        raise LoadError(f"{message}; see djl-serving --help")


def djl_main() -> None:
    parser = _DjlArguments(prog="djl-serving", description="Rollserve, with DJL Serving's command line.")
    parser.add_argument("-f", "--config-file", type=Path, metavar="FILE", help="a config.properties")
    parser.add_argument("-s", "--model-store", type=Path, metavar="DIR", help="a model's folder, or a folder of models")
    parser.add_argument("-m", "--models", nargs="+", action="extend", metavar="SPEC", help="[name[:version]=]url")
    parser.add_argument("--version", action="version", version=f"rollserve {RELEASE}")
    parser.add_argument("-w", "--workflows", nargs="+", action="extend", metavar="URL", help="a workflow's file")
    parser.add_argument("--api-key", action="append", metavar="KEY", help=_API_KEY_HELP)
    with explaining_errors() as console:
        arguments, flags, environment = parser.parse_args(), {}, dict(os.environ)
        if arguments.model_store:
            flags["model_store"] = Entry(str(arguments.model_store.resolve()), "--model-store")
        if arguments.models:
            flags["load_models"] = Entry(",".join(arguments.models), "--models")
        if arguments.workflows:
            flags["load_workflows"] = Entry(",".join(arguments.workflows), "--workflows")
        if "NO_OMP_NUM_THREADS" not in environment:
            environment.setdefault("OMP_NUM_THREADS", "1")
        config = read_server_config(environment, arguments.config_file, flags, api_keys=arguments.api_key)
        _serve(config, sources_from_keys(config), console)


def _serve(config: ServerConfig, sources: list[ModelSource], console: Console, watches: bool = False) -> NoReturn:
    gc.set_threshold(100_000)  # until the server is up; imports make little garbage
    from frontend.cli.server import run_server  # --help need not wait for this import

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the library's own threads would ignore the CPU budget
    os.environ.pop(API_KEY_VARIABLE, None)  # pip, which builds a model's requirements, inherits our environment
    sys.exit(run_server(config, sources, console, watches))


def _parse_assignments(assignments: list[str] | None) -> Entries:
    entries = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise LoadError(f"--set takes KEY=VALUE, got {assignment!r}")
        entries[key.strip()] = Entry(value, "--set")
    return entries


def _moved_address(config: ServerConfig, host: str | None, port: int | None) -> Entries:
    """The configured address with another host or port. Management moves along if it shared the listener."""
    settings, parts = config.settings, urlsplit(config.settings.inference_address)
    host = host or parts.hostname or "127.0.0.1"
    place = f"[{host}]" if ":" in host else host
    port = (parts.port or 8080) if port is None else port
    address = Entry(f"{'https' if parts.scheme == 'https' else 'http'}://{place}:{port}", "--host and --port")
    is_shared = settings.management_address == settings.inference_address
    return {"inference_address": address} | ({"management_address": address} if is_shared else {})
