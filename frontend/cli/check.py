"""`rollserve check`: what a start would do, without loading weights or running the handler."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from frontend.config.keys import KeysFile
from frontend.config.model import ModelSettings, ModelSource
from frontend.config.server import ServerConfig, ServerSettings
from frontend.loading.launch import resolve
from frontend.loading.memory import estimate_mb
from frontend.loading.workflows import expand
from protocol.compatibility import Finding
from protocol.config.properties import OPTION, Entries, Entry
from protocol.config.settings import Options, Settings
from protocol.errors import LoadError
from protocol.system.resources import GPUS_VARIABLE, free_memory, memory_budget

_SECRET_WORDS = {"pass", "password", "secret", "token", "key"}


def check(server: ServerConfig, sources: list[ModelSource]) -> bool:
    """Print the report, and return whether every model is expected to start."""
    _print_settings(
        "Server", {key: server.entries[key] for key in server.entries if key in ServerSettings.model_fields}
    )
    for level, text in server.near_misses():
        print(f"{level}: {text}")
    sources, workflows = expand(sources)
    sources += (source for workflow in workflows for source in workflow.models.values())
    if server.settings.keys_file:
        KeysFile.read(server.path(server.settings.keys_file))
    return all([_check_model(server, source) for source in sources])  # noqa: C419 (each model is reported)


def _check_model(server: ServerConfig, source: ModelSource) -> bool:
    with tempfile.TemporaryDirectory(prefix="rollserve-") as scratch:
        config = resolve(source, server, Path(scratch), lambda text: None)
        # Only the worker's packages know the engine, and the frontend does not import them.
        question = json.dumps({"model_dir": str(config.folder), "properties": config.handler_properties()})
        command = sys.executable, "-P", "-m", "djl_python.builtin.preview"
        gpus = ",".join(config.devices.groups[0]) if config.devices.groups else ""
        environment = {**server.environment, **config.environment, GPUS_VARIABLE: gpus}
        answer = subprocess.run(
            command, input=question, stdout=subprocess.PIPE, text=True, cwd=config.folder, env=environment
        )
    if answer.returncode:
        raise LoadError(f"The model {source.name} could not be examined")
    preview = json.loads(answer.stdout)

    defaults = _defaults(ModelSettings(), "", config.entries) | _defaults(Options(), OPTION, config.entries)
    _print_settings(f"Model {source.name}", config.entries | defaults)
    print(f"Handler: {preview['handler']}\nRunner: {preview['runner']}")
    findings = [*config.findings, *(Finding(*finding) for finding in preview["findings"])]
    if weights := preview.get("weights"):
        need, has = estimate_mb(config, weights), memory_budget() >> 20
        print(f"Memory: about {need} MB, and the KV cache as it fills; {free_memory() >> 20} of {has} MB are free")
        if need > has and not server.settings.ray_address:
            findings.append(
                Finding("error", f"The model needs about {need} MB of memory, and this machine has {has} MB")
            )
    elif config.options.model_id:
        print("Memory: known once the weights are here, as after `rollserve pull`")
    for level, text in findings:
        print(f"{level}: {text}")
    return all(finding.level != "error" for finding in findings)


def _defaults(defaults: Settings, prefix: str, entries: Entries) -> Entries:
    return {
        prefix + min(keys, key=lambda key: key.startswith("cpu.")): Entry(_spell(value), "default")
        for name, keys in defaults.spellings().items()
        if (value := getattr(defaults, name)) is not None
        and not any(key in entries or prefix + key in entries for key in keys)
    }


def _spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _print_settings(title: str, entries: Entries) -> None:
    if not entries:
        return
    lines = {key: f"{key}={_shown(key, entry.value)}" for key, entry in entries.items()}
    width = min(60, max(map(len, lines.values())))
    print(title)
    for key in sorted(entries, key=lambda key: (entries[key].source == "default", key)):
        print(f"  {lines[key]:{width}}  {entries[key].source}")


def _shown(key: str, value: str) -> str:
    """People paste this report into tickets."""
    is_secret = key.lower().replace(".", "_").split("_")[-1] in _SECRET_WORDS and not key.endswith("header_key")
    return "(hidden)" if is_secret or key == "option.env" else repr(value.strip())[1:-1]
