"""Describe what `CONTRIBUTING.md` calls public. At a release, save the output beside this file as COMMIT.json."""

import enum
import fnmatch
import importlib
import inspect
import json
import re
import subprocess
import sys
import typing
from dataclasses import fields
from pathlib import Path

import typer

import protocol
from frontend.api.app import route_table
from frontend.cli import commands
from frontend.cli.bench.summary import Spread, Summary
from frontend.config import model, server, variables
from protocol.config.settings import keys_of
from protocol.wire import batch, messages
from protocol.wire.encoding import EncodingRequest
from protocol.wire.generation import GenerationRequest, Sampling, TokenEvent

ROOT = Path(protocol.__file__).parents[1]


def describe():
    """Each value is a list. Those under `python` are parameters, and the rest are names in no order."""
    return {
        "python": dict(python_names()),
        "flags": dict(flags()),
        "routes": dict(routes()),
        "keys": dict(keys()),
        "variables": dict(environment_variables()),
        "wire": dict(wire()),
        "bench": {kind.__name__: [field.name for field in fields(kind)] for kind in (Summary, Spread)},
    }


def python_names():
    for module, name in listed_names():
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", parameters(value)
        for member in members(value) if inspect.isclass(value) else ():
            yield f"{module.__name__}.{name}.{member}", parameters(getattr(value, member, None))


def listed_names():
    table = (ROOT / "docs/handlers.md").read_text().partition("## The public API")[2]
    for row in re.findall(r"^\| (`.*) \|$", table, re.MULTILINE):
        paths, patterns = (re.findall(r"`(.+?)`", cell) for cell in row.split(" | "))
        if "the same three for adapters" in row:
            patterns.append("*_adapter")
        for path in paths:
            module = importlib.import_module(path, "djl_python")
            names = [name for pattern in patterns for name in fnmatch.filter(dir(module), pattern)]
            if len(paths) > 1 and path.startswith("."):  # a row of several modules, which import from each other
                names = [name for name in names if inspect.getmodule(getattr(module, name)) is module]
            yield from ((module, name) for name in names)
    for module in map(importlib.import_module, ("djl_python.client", "djl_python.pipeline")):
        yield from ((module, name) for name in module.__all__)


def members(kind):
    """Without what a base class from a library or from `protocol` brings."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("djl_python")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def parameters(value):
    """Each as `name` or `name=default`. One that only a keyword can give begins with `*`, as `*args` does."""
    if not callable(value) or isinstance(value, enum.EnumType):
        return []
    try:
        listed = inspect.signature(value).parameters.values()
    except ValueError:  # an exception with the built-in constructor
        return []
    shown = [(each.kind, str(each.replace(annotation=each.empty))) for each in listed]
    return ["*" * (kind is inspect.Parameter.KEYWORD_ONLY) + re.sub(r"<.*>", "...", text) for kind, text in shown]


def flags():
    for name, command in typer.main.get_command(commands.app).commands.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        yield f"rollserve {name}", [flag for each in options for flag in (*each.opts, *each.secondary_opts)]
    usage = subprocess.check_output(
        [sys.executable, "-c", f"from {commands.__name__} import *; djl_main()", "-h"], cwd=ROOT
    )
    yield "djl-serving", sorted(set(re.findall(r"(?<= )--?[a-z][a-z-]*", usage.decode())))


def routes():
    table = [route for route in route_table() if not route.path.startswith("/ui/")]
    for path in dict.fromkeys(route.path for route in table):
        yield path, sorted({method for route in table if route.path == path for method in route.listed_methods})


def keys():
    yield "server", sorted(keys_of(server.ServerSettings) | set(server.MODEL_DEFAULTS))
    yield "model", sorted(keys_of(model.ModelSettings, *model.ModelSettings.__subclasses__()))
    yield "option", sorted(keys_of(*model._OPTION_KINDS))


def environment_variables():
    """With the keys that each one sets."""
    readers = variables.model_fallbacks, variables.hub_fallbacks, variables.model_overrides, variables.server_overrides
    environment = dict.fromkeys(re.findall(r'"([A-Z]+_[A-Z_]+)"', inspect.getsource(variables)), "1")
    for name in environment:
        alone = {name: "1", "HF_MODEL_ID": "1"}
        yield name, sorted(key for read in readers for key, entry in read(alone).items() if entry.source == name)


def wire():
    for kind in typing.get_args(messages.Message):
        yield kind.model_fields["type"].default, list(kind.model_fields)
    for name, kind in {"generation": GenerationRequest, "sampling": Sampling, "encoding": EncodingRequest}.items():
        yield name, [key for key, field in kind.model_fields.items() if not field.exclude]
    yield "event", [f"{index} {name}" for index, name in enumerate(TokenEvent._fields)]
    constants = [value for module in (batch, messages) for name, value in vars(module).items() if name.isupper()]
    yield "words", sorted(value for value in constants if isinstance(value, str))


if __name__ == "__main__":
    sections = {
        section: ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        for section, entries in describe().items()
    }
    print("{\n" + ",\n".join(f' "{section}": {{\n{lines}\n }}' for section, lines in sections.items()) + "\n}")
