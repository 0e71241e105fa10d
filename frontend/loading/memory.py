"""Refuse a load that cannot fit in memory, before the kernel kills a worker for it, perhaps another model's.

The status is 507, the only one on which SageMaker unloads another model and tries again.
"""

import asyncio
import contextlib
import json
import os
from pathlib import Path
from typing import Any

from frontend.config.model import ModelConfig
from frontend.config.server import ServerConfig
from frontend.config.urls import is_gguf
from protocol.config.gguf_names import parts_of
from protocol.errors import LoadError
from protocol.system.resources import free_memory

_WORKER_MB = 200  # an interpreter with our libraries
# A folder often holds the same weights in several formats, of which a load reads one.
_FORMATS_BY_PREFERENCE = ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".joblib", ".pkl"

_claimed_mb: dict[object, int] = {}  # by the task of each load in progress, whose memory does not show as used yet


async def claim_memory(config: ModelConfig, model_id: str, server: ServerConfig) -> None:
    """The claim lasts until the calling task, which is the load, ends."""
    settings, stated = config.settings, config.settings.model_fields_set
    if "required_memory_mb" not in stated and server.settings.multi_model and not server.cluster:
        need = await asyncio.to_thread(estimate_mb, config, model_id)
        needs = f"the {need} MB that this model's files suggest (required_memory_mb overrides that)"
    elif {"required_memory_mb", "reserved_memory_mb"} & stated:
        need, needs = settings.required_memory_mb, f"required_memory_mb={settings.required_memory_mb}"
    else:
        return
    free = max(0, (free_memory() >> 20) - sum(_claimed_mb.values()))
    if need + settings.reserved_memory_mb > free:
        reserve = f"reserved_memory_mb={settings.reserved_memory_mb}"
        raise LoadError(f"{free} MB of memory are free, too little for {needs} and {reserve}", 507)
    if load := asyncio.current_task():
        _claimed_mb[load] = need
        load.add_done_callback(_claimed_mb.pop)


def estimate_mb(config: ModelConfig, model_id: str) -> int:
    """It errs low, since a model that is wrongly refused can never be served. Weights on the Hub count as nothing."""
    workers = max(1, config.settings.min_workers)
    if config.devices.groups:  # the weights go to GPUs, whose workers answer 507 themselves
        return _WORKER_MB * workers * len(config.devices.groups)
    checkpoint = config.folder / Path(model_id).expanduser()
    options, described = config.options, _read_config(checkpoint)
    is_built_in = not (options.entry_point or (config.folder / "model.py").exists())
    is_generator = "ForCausalLM" in str(described.get("architectures")) and options.rolling_batch != "disable"
    if is_gguf(checkpoint):
        return _WORKER_MB * workers + (_weight_bytes(checkpoint) >> 20)
    copies: float = workers
    if is_generator:  # all workers map one packed copy
        copies = (options.rounded_bits or 16) / 16 if "quantization_config" not in described else 1
    elif is_built_in and (described.get("dtype") or described.get("torch_dtype")) in ("float16", "bfloat16"):
        copies *= 2  # pipelines and encoders compute in float32
    return _WORKER_MB * workers + (int(_weight_bytes(checkpoint) * copies) >> 20)


def _read_config(checkpoint: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):  # the worker names the fault
        return dict(json.loads((checkpoint / "config.json").read_bytes()))
    return {}


def _weight_bytes(checkpoint: Path) -> int:
    """Of the first folder that has weights. Others hold exports, adapters or earlier checkpoints."""
    if checkpoint.is_file():
        parts = (checkpoint.with_name(name) for name in parts_of(checkpoint.name))
        return sum(part.stat().st_size for part in parts if part.is_file())
    for folder, children, names in os.walk(checkpoint):
        children.sort()
        for suffix in _FORMATS_BY_PREFERENCE:
            files = [file for name in names if name.endswith(suffix) and (file := Path(folder, name)).is_file()]
            # Mistral ships consolidated.safetensors beside the shards that transformers reads.
            if files := [file for file in files if file.name.startswith(("model", "pytorch_model"))] or files:
                return sum(file.stat().st_size for file in files)
    return 0
