"""Gather a model's settings from the command line, its `serving.properties` and the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import javaproperties

from protocol.errors import LoadError
from protocol.settings import BadSetting, ModelSettings, Options

_OPTION = "option."


class Entry(NamedTuple):
    value: str
    source: str


@dataclass(frozen=True)
class ModelConfig:
    name: str
    folder: Path | None  # None for a Hub id
    entries: dict[str, Entry]
    settings: ModelSettings
    options: Options

    @property
    def handler_properties(self) -> dict[str, str]:
        """Every key, without `option.`. Where that makes two keys alike, the option wins."""
        ordered = sorted(self.entries.items(), key=lambda item: item[0].startswith(_OPTION))
        return {key.removeprefix(_OPTION): entry.value for key, entry in ordered}


def read_model_config(model: str, overrides: Mapping[str, str], environment: Mapping[str, str]) -> ModelConfig:
    entries = _from_environment(environment)
    folder = Path(model).expanduser().resolve()
    if folder.is_dir():
        entries |= read_properties(folder / "serving.properties")
    elif model.startswith((".", "/", "~")) or folder.exists():
        raise LoadError(f"There is no folder {model}")
    else:
        entries["option.model_id"] = Entry(model, "the command line")
    entries |= {key: Entry(value, "--set") for key, value in overrides.items()}

    values = {key: entry.value for key, entry in entries.items()}
    options = {key.removeprefix(_OPTION): value for key, value in values.items() if key.startswith(_OPTION)}
    try:
        return ModelConfig(
            name=re.sub(r"\W", "_", folder.name if folder.is_dir() else model),
            folder=folder if folder.is_dir() else None,
            entries=entries,
            settings=ModelSettings.parse(values),
            options=Options.parse(options, _OPTION),
        )
    except BadSetting as error:
        raise LoadError(f"{error} (from {entries[error.key].source})") from None


def read_properties(path: Path) -> dict[str, Entry]:
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        return {key: Entry(value, str(path)) for key, value in javaproperties.loads(text).items()}
    except UnicodeDecodeError:
        raise LoadError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None


def _from_environment(environment: Mapping[str, str]) -> dict[str, Entry]:
    entries = {}
    for variable, value in environment.items():
        if variable.startswith("OPTION_") and value:
            name = variable.removeprefix("OPTION_")
            name = name.lower() if name == name.upper() else name
            entries[{"entrypoint": "option.entryPoint", "engine": "engine"}.get(name, _OPTION + name)] = Entry(
                value, variable
            )
    return entries
