"""The worker's part of `rollserve check`: the handler and runner that a load would choose, with nothing loaded.

It reads `{"model_dir", "properties"}` as JSON on standard input, and writes `{"handler", "runner", "findings"}`.
"""

import ast
import json
import os
import sys
from pathlib import Path
from typing import Any

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.encoders import bert_family
from djl_python.engine.runners.base import Unsupported
from djl_python.engine.runners.llama_family import read_architecture
from djl_python.engine.runners.vision_language import decoder_config
from djl_python.hub import locate_model
from djl_python.lmi.tasks import EMBEDDING, choose_task, uses_engine
from djl_python.worker.handler import MODEL_PY, choose_entry_point
from protocol.compatibility import (
    ASYNC_HANDLER,
    BUILT_IN_HANDLER,
    INT8_WITHOUT_ENGINE,
    LORA_WITHOUT_ENGINE,
    Finding,
    review_options,
)
from protocol.errors import LoadError
from protocol.gpus import visible_gpus
from protocol.images import ImageLimits
from protocol.settings import AdapterOptions, DeviceOptions, Options

_GENERATORS = {"packed": ", packed", "own_cache": ", own cache", "device": ", packed, in torch"}


def preview(model_dir: Path, properties: dict[str, str]) -> dict[str, Any]:
    options = Options.parse(properties)
    report: dict[str, Any] = {"handler": "unknown", "runner": "unknown", "findings": []}
    try:
        entry_point = choose_entry_point(options, _names_in(model_dir / MODEL_PY))
        report |= {"handler": f"{entry_point}:{options.handler}", "runner": "the handler's own"}
        if entry_point in (BUILT_IN_HANDLER, ASYNC_HANDLER):
            report |= {"runner": "unknown", "findings": list(review_options(properties))}
            ImageLimits.parse(properties, "option.")
            has_adapters = AdapterOptions.parse(properties, "option.").enable_lora
            report["runner"] = _expected_runner(
                model_dir, options, DeviceOptions.parse(properties, "option."), has_adapters
            )
        elif entry_point.endswith(".py") and "://" not in entry_point and not (model_dir / entry_point).is_file():
            raise LoadError(f"option.entryPoint: there is no file {model_dir / entry_point}")
    except (LoadError, SyntaxError) as error:
        report["findings"].append(Finding("error", str(error)))
    return report


def _names_in(path: Path) -> set[str]:
    """The names that a module binds, found without running it."""
    if not path.is_file():
        return set()
    names, pending = {"__name__"}, list(ast.iter_child_nodes(ast.parse(path.read_bytes(), path)))
    while pending:
        match node := pending.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name)
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
            case _:
                pending += ast.iter_child_nodes(node)
    return names


def _expected_runner(model_dir: Path, options: Options, for_device: DeviceOptions, has_adapters: bool) -> str:
    if (options.model_id or "").startswith("s3://"):
        return "known once the model is downloaded"
    checkpoint = Checkpoint(locate_model(model_dir, options, with_weights=False))
    task = choose_task(options, checkpoint)
    if options.is_int8 and not uses_engine(options, checkpoint):
        raise LoadError(INT8_WITHOUT_ENGINE)
    if has_adapters and not uses_engine(options, checkpoint):
        raise LoadError(LORA_WITHOUT_ENGINE)
    if task != EMBEDDING and not uses_engine(options, checkpoint):
        return f"transformers pipeline for {task}"
    fallback = "transformers" + ("" if task == EMBEDDING else _GENERATORS.get(options.runner, ", packed if it can be"))
    if task != EMBEDDING and not options.needs_kernels:
        ranks = for_device.tensor_parallel_degree
        split = f", as {ranks} ranks if it can be split" if ranks > 1 else ""
        if gpus := visible_gpus(os.environ):
            return f"{fallback}, on GPU {', '.join(gpus)}{split}"
        if split:
            return f"{fallback}, on the CPU{split}"
    if not options.allows_kernels:
        return fallback
    try:
        (bert_family.read_architecture if task == EMBEDDING else read_architecture)(decoder_config(checkpoint.config))
    except Unsupported as reason:
        options.forgo_kernels(reason)
        return f"{fallback}, since {reason}"
    return "CPU kernels"


if __name__ == "__main__":
    question = json.load(sys.stdin)
    json.dump(preview(Path(question["model_dir"]), question["properties"]), sys.stdout)
