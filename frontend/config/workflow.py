"""A workflow's file: its models, and the calls by which a request passes through them."""

import graphlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from frontend.config.model import ModelSource
from protocol.config.properties import OPTION, Entry
from protocol.errors import InvalidRequest, LoadError, shorten
from protocol.json.schema import Schema

INPUT, OUTPUT, IDENTITY, _ADAPTER = "in", "out", "id", "adapter"

_SUFFIXES = ".json", ".yml", ".yaml"
_MAX_BYTES, _MAX_CALLS = 2**20, 256
_KEYS = {
    "engineName": "engine",
    "batchSize": "batch_size",
    "queueSize": "job_queue_size",
    **dict.fromkeys(("maxBatchDelayMillis", "maxBatchDelay"), "max_batch_delay"),
    **dict.fromkeys(("maxIdleSeconds", "maxIdleTime"), "max_idle_time"),
    **{key: key for key in ("engine", "minWorkers", "maxWorkers")},
}

Name = Annotated[str, Field(max_length=256, pattern=r"^[\w.-]+$")]


class AdapterUse(Schema):
    model: str
    name: Name
    src: str = Field(validation_alias=AliasChoices("src", "url"))


class WorkflowStep(NamedTuple):
    function: str  # a model, or IDENTITY
    arguments: list[str]  # the names of values
    adapter: AdapterUse | None = None


class _Member(Schema):
    model_config = ConfigDict(extra="allow")

    url: str = Field(validation_alias=AliasChoices("modelUrl", "modelUrls", "url"))
    options: dict[str, Any] = Field(default_factory=dict)
    arguments: dict[str, Any] = Field(default_factory=dict)


class _Configs(Schema):
    adapters: dict[str, AdapterUse] = Field(default_factory=dict)


class _Definition(Schema):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    name: Name | None = None
    version: Name | None = None
    models: dict[Name, Annotated[_Member, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]]
    workflow: dict[Name, list[Any]] | None = None
    functions: dict[str, Any] | None = None
    configs: _Configs = _Configs()


@dataclass(frozen=True)
class Workflow:
    source: ModelSource  # of the workflow itself
    models: dict[str, ModelSource]  # by the names that its steps use
    steps: dict[str, WorkflowStep]  # by the value that each makes. Each follows those it needs, and OUTPUT is last.


def find_definition(path: Path) -> Path | None:
    """The file itself, or the one in a folder that is not also a model."""
    if path.suffix.lower() in _SUFFIXES and not path.is_dir():
        return path
    is_model = any((path / name).exists() for name in ("serving.properties", "model.py", "config.json"))
    files = (path / f"workflow{suffix}" for suffix in _SUFFIXES)
    return None if is_model else next(filter(Path.is_file, files), None)


def read_workflow(path: Path, source: ModelSource, keeps_name: bool = False) -> Workflow:
    """The file's own name and version beat those of `source`, unless `keeps_name`."""
    try:
        definition = _Definition.parse(_read_file(path))
        steps = _read_steps(definition)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        status = 404 if isinstance(error, FileNotFoundError) else 400
        raise LoadError(f"The workflow {path} cannot be read: {' '.join(str(error).split())}", status) from None
    name = source.name if keeps_name else definition.name or source.name
    version, models = source.version or definition.version, {}
    for key, member in definition.models.items():
        keys = {_KEYS[each]: value for part in (definition, member) for each, value in part if each in _KEYS}
        keys |= member.arguments | {OPTION + each: value for each, value in member.options.items()}
        entries = {each: Entry(_spell(value), str(path)) for each, value in keys.items()} | source.overrides
        url = _locate(member.url, path.parent)
        models[key] = ModelSource(url, f"{name}.{key}", version, entries, origin=source.origin, workflow=name)
    for adapter in definition.configs.adapters.values():
        adapter.src = _locate(adapter.src, path.parent)
    return Workflow(ModelSource(source.url, name, version, origin=source.origin), models, steps)


def _locate(url: str, folder: Path) -> str:
    url = url.replace("{model_dir}", str(folder))
    return url if re.match(r"\w+://|file:|~", url) else str(folder / url)


def _read_file(path: Path) -> Any:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
    text = path.read_text("utf-8-sig")
    # Values stay as they were written, or the version 1.10 would become 1.1.
    return json.loads(text, parse_float=str) if path.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)


def _read_steps(definition: _Definition) -> dict[str, WorkflowStep]:
    if definition.functions:
        raise InvalidRequest("functions", "are Java classes. Write each as a Python model, and list it under models")
    calls = definition.workflow or ({OUTPUT: [*definition.models, INPUT]} if len(definition.models) == 1 else {})
    if OUTPUT not in calls or INPUT in calls:
        raise InvalidRequest("workflow", f"must define {OUTPUT}, and not {INPUT}")
    steps: dict[str, WorkflowStep] = {}
    for name, call in calls.items():
        for value, step in _flatten(name, call):
            if len(steps) == _MAX_CALLS:
                raise InvalidRequest("workflow", f"has more than {_MAX_CALLS} calls")
            if step.function == _ADAPTER and _ADAPTER not in definition.models:
                step = _through_adapter(f"workflow.{name}", step, definition.configs)
            if step.function not in definition.models and (step.function != IDENTITY or len(step.arguments) > 1):
                raise InvalidRequest(f"workflow.{name}", f"{shorten(step.function)!r} is not one of its models")
            steps[value] = step
    needs, pending = {}, [OUTPUT]
    while pending:
        if (name := pending.pop()) != INPUT and name not in needs:
            if name not in steps:
                raise InvalidRequest("workflow", f"uses {shorten(name)!r}, which it does not define")
            needs[name] = steps[name].arguments
            pending += needs[name]
    try:
        return {name: steps[name] for name in graphlib.TopologicalSorter(needs).static_order() if name != INPUT}
    except graphlib.CycleError as error:
        raise InvalidRequest("workflow", f"has a cycle: {', '.join(error.args[1])}") from None


def _through_adapter(field: str, step: WorkflowStep, configs: _Configs) -> WorkflowStep:
    if len(step.arguments) < 2 or not (adapter := configs.adapters.get(step.arguments[0])):
        raise InvalidRequest(field, f"{_ADAPTER} takes a name from configs.adapters, and then a value")
    return WorkflowStep(adapter.model, step.arguments[1:], adapter)


def _flatten(name: str, call: list[Any]) -> Iterator[tuple[str, WorkflowStep]]:
    """A call inside another makes a value of its own, named by its place."""
    if len(call) < 2 or not isinstance(call[0], str) or not all(isinstance(each, str | list) for each in call):
        raise InvalidRequest(f"workflow.{shorten(name)}", "must be a list: a model, and then its arguments")
    names = [each if isinstance(each, str) else f"{name}:{place}" for place, each in enumerate(call[1:], 1)]
    yield name, WorkflowStep(call[0], names)
    for inner, argument in zip(names, call[1:], strict=True):
        if isinstance(argument, list):
            yield from _flatten(inner, argument)


def _spell(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise LoadError(f"A key of a workflow's model must be a string or a number, not a {type(value).__name__}", 400)
    return str(value).lower() if isinstance(value, bool) else str(value)
