"""Type a set of entries, and name the source of a bad one."""

from typing import TypeVar

from protocol.config.properties import OPTION, Entries, without_prefix
from protocol.config.settings import BadSetting, Settings
from protocol.errors import LoadError

Typed = TypeVar("Typed", bound=Settings)


def parse_entries(kind: type[Typed], entries: Entries) -> Typed:
    try:
        return kind.parse(without_prefix(entries))
    except BadSetting as error:
        prefix = OPTION if OPTION + error.key in entries else ""
        raise LoadError(f"{prefix}{error} (from {entries[prefix + error.key].source})") from None


def layer(kinds: list[type[Settings]], *layers: Entries) -> Entries:
    """Merge sources, weakest first. A stronger source's key also displaces a weaker one's alias of it."""
    aliases = {key: keys for kind in kinds for keys in kind.spellings().values() for key in keys if len(keys) > 1}
    merged: Entries = {}
    for entries in layers:
        for key in entries:
            prefix = OPTION if key.startswith(OPTION) else ""
            for alias in (*aliases.get(key.removeprefix(prefix), ()), f"gpu.{key}"):
                merged.pop(prefix + alias, None)
        merged |= entries
    return merged
