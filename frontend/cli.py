"""The `rollserve` command."""

import os
from typing import Annotated

import typer

from frontend.config import read_model_config
from frontend.console import Console
from protocol.errors import LoadError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """Rollserve, a model server."""


@app.command()
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Hugging Face Hub ids or folders. By default the current folder."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")] = 8080,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any serving.properties key. Beats the file and environment."),
    ] = None,
) -> None:
    """Serve models over HTTP."""
    from frontend.server import run_server  # --help need not wait for this import

    console = Console()
    try:
        configs = [read_model_config(model, _parse_assignments(assignments), os.environ) for model in models or ["."]]
        run_server(configs, host, port, console)
    except LoadError as error:
        console.show_error(str(error))
        raise typer.Exit(1) from None


def _parse_assignments(assignments: list[str] | None) -> dict[str, str]:
    for assignment in assignments or []:
        if "=" not in assignment:
            raise LoadError(f"--set takes KEY=VALUE, got {assignment!r}")
    return {key.strip(): value for key, value in (assignment.split("=", 1) for assignment in assignments or [])}


def main() -> None:
    app(prog_name="rollserve")
