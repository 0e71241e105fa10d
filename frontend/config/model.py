"""A model's keys, gathered from every source in order of strength."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from frontend.config import variables
from frontend.config.devices import Devices, choose_devices
from frontend.config.entries import layer, parse_entries
from frontend.config.near_misses import find_meant
from frontend.config.server import MODEL_DEFAULTS, ServerConfig, ServerSettings
from frontend.config.urls import hub_id
from protocol.compatibility import FOREIGN_OPTIONS, Finding
from protocol.config import properties
from protocol.config.media import PipelineLimits
from protocol.config.properties import OPTION, Entries, Entry
from protocol.config.settings import (
    JVM_ENGINES,
    MAX_POSITIONS,
    AdapterOptions,
    DeviceOptions,
    EncoderOptions,
    HandlerRankOptions,
    Options,
    Seconds,
    Settings,
    TabularOptions,
    keys_of,
)
from protocol.errors import LoadError
from protocol.system.resources import visible_gpus

MAX_WORKERS = 256
MAX_UNREAD_BYTES = 16 * 2**20
PAUSE_AT_UNREAD_BYTES = 256 * 2**10
MODEL_ID = "option.model_id"

_PYTHON_ENGINES = "Python", "MPI", "DeepSpeed", "FasterTransformer"
_ROLLING_BATCH_NAMES = "auto", "disable", "vllm", "trtllm", "lmi-dist", "scheduler", "deepspeed", "tnx"

_OPTION_KINDS = (
    Options,
    AdapterOptions,
    DeviceOptions,
    EncoderOptions,
    HandlerRankOptions,
    PipelineLimits,
    TabularOptions,
)

WorkerCount = Annotated[int, Field(ge=0, le=MAX_WORKERS)]


class ModelSettings(Settings):
    """Keys with no prefix."""

    engine: str = "Python"
    job_queue_size: NonNegativeInt = 1000
    batch_size: int = Field(
        1, ge=1, le=MAX_POSITIONS, validation_alias=AliasChoices("batch_size", "max_dynamic_batch_size")
    )
    max_batch_delay: NonNegativeFloat = 100  # milliseconds
    min_workers: WorkerCount = Field(1, validation_alias=AliasChoices("cpu.minWorkers", "minWorkers"))
    max_workers: WorkerCount | None = Field(None, validation_alias=AliasChoices("cpu.maxWorkers", "maxWorkers"))
    max_idle_time: Seconds = 60
    max_unread_size: int = Field(MAX_UNREAD_BYTES, ge=2 * PAUSE_AT_UNREAD_BYTES)
    retry_threshold: NonNegativeInt | None = None
    required_memory_mb: NonNegativeInt = 0
    reserved_memory_mb: NonNegativeInt = 500
    metric_dimension: str | None = None
    log_request_metric: bool = False
    metrics_aggregation: PositiveInt = 1000


class _GpuModelSettings(ModelSettings):
    min_workers: WorkerCount = Field(1, validation_alias=AliasChoices("gpu.minWorkers", "minWorkers"))
    max_workers: WorkerCount | None = Field(None, validation_alias=AliasChoices("gpu.maxWorkers", "maxWorkers"))


@dataclass(frozen=True)
class ModelSource:
    """What is known of a model before its folder is read."""

    url: str
    name: str
    version: str | None = None
    overrides: Entries = field(default_factory=dict)  # from the command line or the registration
    fallbacks: Entries = field(default_factory=dict)
    origin: Literal["start", "registration", "request"] = "start"
    workflow: str | None = None  # the name of the one that it is a part of

    @property
    def is_startup(self) -> bool:
        return self.origin == "start"


@dataclass(frozen=True)
class ModelConfig:
    folder: Path
    entries: Entries
    settings: ModelSettings
    options: Options
    environment: dict[str, str]  # from `option.env`
    devices: Devices
    findings: list[Finding]

    def handler_properties(self) -> dict[str, str]:
        """The keys as a handler sees them. A Hub URL becomes the plain id."""
        name = hub_id(self.options.model_id or "")
        return properties.without_prefix(self.entries) | ({"model_id": name} if name else {})


def read_model_config(source: ModelSource, folder: Path, server: ServerConfig) -> ModelConfig:
    environment = server.environment
    file = properties.read_properties(folder / "serving.properties")
    if "option.s3url" in file:
        file.setdefault(MODEL_ID, file["option.s3url"])
    entries = layer(
        [ModelSettings, Options],
        {key: server.entries[key] for key in MODEL_DEFAULTS if key in server.entries},
        variables.model_fallbacks(environment) | source.fallbacks,
        properties.with_prefix(environment, "ARGS_") | properties.options_from_environment(environment),
        {key: entry for key, entry in file.items() if entry.value.strip() or key != MODEL_ID},
        variables.model_overrides(environment),
        {MODEL_ID: Entry(named, "the model's name")} if (named := hub_id(source.url)) else {},
        {key: entry for key, entry in source.overrides.items() if key not in ServerSettings.model_fields},
    )
    added, has_checkpoint = _read_env_option(entries), MODEL_ID in entries or (folder / "config.json").is_file()
    gpus = _offered_gpus(parse_entries(Options, entries), folder, server, added)
    devices = choose_devices(entries, gpus, has_checkpoint)
    own = {key: entries[key] for key in entries if not key.startswith(OPTION)}
    settings = parse_entries(_GpuModelSettings if devices.groups else ModelSettings, own)
    entries |= devices.implied
    if settings.batch_size > 1 and has_checkpoint:
        entries["option.rolling_batch"] = Entry("disable", "batch_size above 1")
    if settings.engine.lower() not in map(str.lower, engines := (*_PYTHON_ENGINES, *JVM_ENGINES)):
        raise LoadError(f"engine={settings.engine!r} is not one of {', '.join(engines)}; any other needs a JVM")
    options, findings = parse_entries(Options, entries), [*_near_misses(entries), *_explain_model_id(entries, source)]
    if options.rolling_batch not in (None, *_ROLLING_BATCH_NAMES):
        text = f"option.rolling_batch={options.rolling_batch!r} counts as auto; only disable turns it off"
        findings.append(Finding("warning", text))
    return ModelConfig(folder, entries, settings, options, added, devices, findings + devices.findings)


def _offered_gpus(options: Options, folder: Path, server: ServerConfig, added: dict[str, str]) -> list[str]:
    """None, where the files show that the built-in handler will compute on the CPU."""
    is_built_in = not (options.entry_point or (folder / "model.py").exists())
    is_embedder = (folder / (options.model_id or ".") / "modules.json").exists()
    is_no_generator = is_embedder or options.has_jvm_engine or options.task not in (None, "text-generation")
    is_no_generator = is_no_generator and options.runner != "device"
    is_built_in_on_cpu = is_built_in and (is_no_generator or options.needs_kernels or _names_gguf(options, folder))
    if options.runner == "kernels" or options.rounded_bits or is_built_in_on_cpu:
        return []
    if server.cluster:
        count = math.ceil((options.ray_resources or {}).get("GPU", server.cluster.gpus))
        return list(map(str, range(min(count, MAX_WORKERS))))
    return visible_gpus({**server.environment, **added})


def _names_gguf(options: Options, folder: Path) -> bool:
    if (path := folder / (options.model_id or ".")).is_dir():
        return any(path.glob("*.gguf")) and not (path / "config.json").exists()
    return path.is_file() or ":" in path.name


def _read_env_option(entries: Entries) -> dict[str, str]:
    value, source = entries.get("option.env", Entry("", ""))
    pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise LoadError(f"option.env: must be like A=1,B=2, got {value!r} (from {source})")
    return {name.strip(): setting.strip() for name, _, setting in pairs}


def _explain_model_id(entries: Entries, source: ModelSource) -> Iterator[Finding]:
    if MODEL_ID in source.fallbacks and not hub_id(source.url):
        winner = entries[MODEL_ID]
        loser = "" if winner is source.fallbacks[MODEL_ID] else ", which beats HF_MODEL_ID"
        yield Finding("info", f"{MODEL_ID} is {winner.value.strip()!r}, from {winner.source}{loser}")


def model_keys() -> set[str]:
    """All that we read, in every spelling."""
    untyped = "s3url", "batch_size", "env", "enable_venv", "sessions_path", "sessions_expiration"
    known = {OPTION + key for key in (*keys_of(*_OPTION_KINDS), *FOREIGN_OPTIONS, *untyped)}
    return known | keys_of(ModelSettings, _GpuModelSettings) | {"load_on_devices"}


def _near_misses(entries: Entries) -> Iterator[Finding]:
    known, of_server, options = model_keys(), keys_of(ServerSettings), keys_of(*_OPTION_KINDS)
    for key, entry in entries.items():
        if key.removeprefix("gpu.") in known or key in options:
            continue
        if key in of_server:
            yield Finding("warning", f"{key} (from {entry.source}) is a server key; it belongs in config.properties")
        elif meant := find_meant(key, known) or (not key.startswith(OPTION) and find_meant(key, of_server)):
            yield Finding("warning", f"{key!r} (from {entry.source}) only reaches the handler; did you mean {meant}?")
