"""`rollserve keys`: edit the keys file."""

import contextlib
import fcntl
import os
import secrets
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from frontend.cli.console import explaining_errors
from frontend.cli.library import print_table
from frontend.config.keys import KeyEntry, KeysFile, hash_key
from frontend.config.server import read_server_config
from protocol.errors import InvalidRequest, LoadError

keys_app = typer.Typer(help="Edit the API keys. Send the server SIGHUP afterwards.", no_args_is_help=True)


class RoleName(StrEnum):
    inference = "inference"
    metrics = "metrics"
    admin = "admin"


File = Annotated[Path | None, typer.Option(help="The keys file.", show_default="the server key keys_file")]
RoleFlag = Annotated[RoleName | None, typer.Option("--role", show_default="inference")]
Models = Annotated[list[str] | None, typer.Option("--model", help="A name or a pattern. May be repeated.")]
Limit = Annotated[int | None, typer.Option(min=0, help="0 is no limit.")]


@keys_app.command()
def add(
    name: str,
    file: File = None,
    role: RoleFlag = None,
    models: Models = None,
    max_concurrent: Limit = None,
    tokens_per_minute: Limit = None,
) -> None:
    """Make a key, and print it. It cannot be shown again."""
    key = f"rs-{secrets.token_urlsafe(32)}"
    with _editing(file, may_create=True) as entries:
        if name in entries:
            raise LoadError(f"There is a key {name} already")
        fields = {"name": name, "sha256": hash_key(key.encode())}
        entries[name] = _change(fields, role, models, max_concurrent, tokens_per_minute)
    print(key)


@keys_app.command("set")
def change(
    name: str,
    file: File = None,
    role: RoleFlag = None,
    models: Models = None,
    max_concurrent: Limit = None,
    tokens_per_minute: Limit = None,
) -> None:
    """Change a key's rights or limits."""
    with _editing(file) as entries:
        entries[name] = _change(_find(entries, name).model_dump(), role, models, max_concurrent, tokens_per_minute)


@keys_app.command("rm")
def remove(name: str, file: File = None) -> None:
    """Remove a key."""
    with _editing(file) as entries:
        del entries[_find(entries, name).name]


@keys_app.command("list")
def list_keys(file: File = None) -> None:
    """List the keys' names, rights and limits."""
    with explaining_errors():
        rows = [
            (each.name, each.role, ",".join(each.models), each.max_concurrent or "-", each.tokens_per_minute or "-")
            for each in KeysFile.read(_locate(file)).keys
        ]
        print_table(("NAME", "ROLE", "MODELS", "CONCURRENT", "TOKENS A MINUTE"), rows)


def _change(
    fields: dict[str, Any], role: str | None, models: list[str] | None, concurrent: int | None, tokens: int | None
) -> KeyEntry:
    given = {"role": role and str(role), "models": models, "max_concurrent": concurrent, "tokens_per_minute": tokens}
    try:
        return KeyEntry.model_validate(
            fields | {name: each or None for name, each in given.items() if each is not None}
        )
    except ValidationError as error:
        raise LoadError(str(InvalidRequest.from_validation(error))) from None


def _find(entries: dict[str, KeyEntry], name: str) -> KeyEntry:
    if name not in entries:
        raise LoadError(f"There is no key {name!r}")
    return entries[name]


def _locate(file: Path | None) -> Path:
    config = read_server_config(os.environ)
    if not (path := file or (config.settings.keys_file and config.path(config.settings.keys_file))):
        raise LoadError("Name the keys file with --file, or with the server key keys_file")
    return path


@contextlib.contextmanager
def _editing(file: Path | None, may_create: bool = False) -> Iterator[dict[str, KeyEntry]]:
    """Its folder is locked meanwhile, so that of two edits at once neither is lost."""
    with explaining_errors(), contextlib.ExitStack() as cleanup:
        (path := _locate(file)).parent.mkdir(parents=True, exist_ok=True)
        cleanup.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_EX)
        entries = {each.name: each for each in ([] if may_create and not path.exists() else KeysFile.read(path).keys)}
        yield entries
        KeysFile(format_version=1, keys=list(entries.values())).write(path)
        print(f"Saved {path}. A running server reads it on SIGHUP.", file=sys.stderr)
