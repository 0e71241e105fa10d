"""Everything that starting a worker for a model takes, prepared once."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from frontend.config.model import MODEL_ID, ModelConfig, ModelSource, read_model_config
from frontend.config.server import ServerConfig
from frontend.loading.artifacts import Report, fetch, fetch_folder, new_folder
from frontend.loading.memory import claim_memory
from frontend.loading.requirements import prepare_interpreter
from protocol.config.properties import Entry
from protocol.config.settings import JsonLimits
from protocol.errors import LoadError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Launch:
    config: ModelConfig
    python: str
    properties: dict[str, str]  # of the warm-up call, with downloads replaced by their local paths
    environment: dict[str, str]


def resolve(source: ModelSource, server: ServerConfig, scratch: Path, report: Report) -> ModelConfig:
    if (folder := fetch_folder(source.url, scratch, report)).is_file():  # what lies beside it is not the model's
        named = {MODEL_ID: Entry(str(folder), "the model's name")}
        source, folder = replace(source, overrides=named | source.overrides), new_folder(scratch)
    return read_model_config(source, folder, server)


async def prepare(config: ModelConfig, server: ServerConfig, scratch: Path, report: Report) -> Launch:
    json_limits = server.settings.model_dump(include=set(JsonLimits.model_fields), exclude_unset=True)
    properties = config.handler_properties() | {key: str(value) for key, value in json_limits.items()}
    entry_point = config.options.entry_point or ""
    for key in ("model_id", "speculative_draft_model"):
        if "://" in (url := properties.get(key, "").strip()) or url.startswith("file:"):
            properties[key] = str(await in_thread(partial(fetch_folder, url, scratch), report))
    if "://" in entry_point:
        properties["entryPoint"] = str(await in_thread(lambda tell: fetch(entry_point, scratch, tell), report))
    await claim_memory(config, properties.get("model_id", "").strip(), server)
    offline = server.environment.get("DJL_OFFLINE", "").lower() == "true"
    python = await prepare_interpreter(config, offline, report)
    return Launch(config, python, properties, {**server.environment, **config.environment})


async def in_thread(work: Callable[[Report], Result], report: Report) -> Result:
    """Run blocking work that reports its progress. Once the caller is cancelled, the next report stops it."""
    is_cancelled = threading.Event()

    def report_or_stop(text: str) -> None:
        if is_cancelled.is_set():
            raise LoadError("The load was cancelled")
        report(text)

    try:
        return await asyncio.to_thread(work, report_or_stop)
    finally:
        is_cancelled.set()
