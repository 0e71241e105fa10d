"""The commands for the models on this machine: pull, list, rm, ps and cache."""

import asyncio
import datetime
import json
import os
import time
from collections.abc import Iterable
from typing import Annotated

import typer

from frontend.cli.console import explaining_errors
from frontend.cli.remote import ApiKey, ServerUrl, ask_server
from frontend.loading import hub_cache
from protocol.system.disk_cache import evict, list_entries
from protocol.system.resources import cache_root

Names = Annotated[list[str], typer.Argument(metavar="MODEL...", help="Hub ids, as owner/repo or owner/repo:Q4_K_M.")]

cache_app = typer.Typer(help="Show or prune what Rollserve has built, such as packed weights.")


def pull(names: Names) -> None:
    """Download models into the Hugging Face Hub's cache."""
    with explaining_errors():
        for name in names:
            asyncio.run(_pull(name))
            print(f"Pulled {name}")


async def _pull(name: str) -> None:
    from rich import progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, progress.TimeRemainingColumn(), transient=True) as bar:
        task = bar.add_task(name, total=None)
        async for news in hub_cache.pull(name, os.environ):
            bar.update(task, total=news.get("total"), completed=news.get("completed"))


def list_models() -> None:
    """List the models on this machine."""
    rows = [(each.name, spell_size(each.size), _spell_day(each.modified)) for each in hub_cache.list_local()]
    print_table(("NAME", "SIZE", "PULLED"), rows)


def remove(names: Names) -> None:
    """Delete models from the Hub's cache. Without a tag, all of the repository's files go."""
    with explaining_errors():
        for name in names:
            print(f"Removed {name}, {spell_size(hub_cache.remove_local(name))}")
        print("Their packed copies stay until `rollserve cache prune`.")


def list_loaded(url: ServerUrl = "http://127.0.0.1:8080", api_key: ApiKey = None) -> None:
    """List the models that a server has loaded."""
    with explaining_errors():
        with ask_server(url, api_key, "/api/ps") as reply:
            models = json.load(reply)["models"]
        rows = [
            (each["name"], spell_size(each["size"]), each["context_length"] or "-", _spell_expiry(each))
            for each in models
        ]
        print_table(("NAME", "SIZE", "CONTEXT", "LEAVES"), rows)


@cache_app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    if not context.invoked_subcommand:
        show()


@cache_app.command()
def show() -> None:
    """Show what fills the disk."""
    entries = list_entries()
    rows = []
    for area in sorted({entry.path.parent for entry in entries}):
        own = [entry for entry in entries if entry.path.parent == area]
        rows.append((area.name, len(own), spell_size(sum(each.size for each in own)), _spell_day(own[-1].used_at)))
    print_table(("KIND", "ENTRIES", "SIZE", "LAST USED"), rows)
    print(f"{spell_size(sum(entry.size for entry in entries))} in {cache_root()}, all of which can be rebuilt")
    print(f"{spell_size(sum(each.size for each in hub_cache.list_local()))} of downloaded models; see `rollserve list`")


@cache_app.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Keep what was used in this many days.")] = 0,
    everything: Annotated[bool, typer.Option("--all", help="Compiled kernels and tokenizers too.")] = False,
) -> None:
    """Remove packed weights and models' environments that no running server uses."""
    old = [entry for entry in list_entries() if time.time() - entry.used_at >= days * 24 * 3600]
    chosen = [each for each in old if everything or each.path.parent.name.startswith(("weights", "environments"))]
    removed = [entry.size for entry in chosen if evict(entry.path)]
    print(f"Freed {spell_size(sum(removed))}. {len(chosen) - len(removed)} entries are in use.")


def print_table(titles: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> None:
    cells = [[repr(str(cell))[1:-1] for cell in row] for row in (titles, *rows)]  # no control character gets out
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def spell_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _spell_day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))


def _spell_expiry(model: dict[str, str]) -> str:
    left = datetime.datetime.fromisoformat(model["expires_at"]).timestamp() - time.time()
    return "never" if left > 1e9 else f"in {max(0, left):.0f} s"
