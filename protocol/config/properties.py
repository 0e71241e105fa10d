"""Settings as people write them: in a Java properties file, or in `OPTION_*` variables."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import javaproperties

from protocol.errors import LoadError

OPTION = "option."

_SPELLED_SPECIALLY = {
    "entrypoint": "option.entryPoint",
    "entry_point": "option.entryPoint",
    "pythonexecutable": "option.pythonExecutable",
    "engine": "engine",
}


class Entry(NamedTuple):
    value: str
    source: str


Entries = dict[str, Entry]


def read_properties(path: Path) -> Entries:
    """Empty if there is no such file."""
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        if "\0" in text:
            raise UnicodeError  # UTF-16 with no byte order mark
        return {key: Entry(value, str(path)) for key, value in javaproperties.loads(text).items()}
    except UnicodeError:
        raise LoadError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None


def with_prefix(environment: Mapping[str, str], prefix: str) -> Entries:
    """Variables that begin with `prefix`, by the rest of their names, in lower case unless the case is mixed."""
    names = {variable: variable.removeprefix(prefix) for variable in environment if variable.startswith(prefix)}
    return {
        name.lower() if name == name.upper() else name: Entry(environment[variable], variable)
        for variable, name in names.items()
        if environment[variable]
    }


def options_from_environment(environment: Mapping[str, str]) -> Entries:
    found = with_prefix(environment, "OPTION_")
    return {_SPELLED_SPECIALLY.get(name, OPTION + name): entry for name, entry in found.items()}


def without_prefix(entries: Entries) -> dict[str, str]:
    """Keys as a handler sees them. Where dropping `option.` makes two alike, the option wins."""
    ordered = sorted(entries.items(), key=lambda item: item[0].startswith(OPTION))
    return {key.removeprefix(OPTION): entry.value for key, entry in ordered}
