"""The worker's part of `rollserve check`: the handler and runner that a load would choose, with nothing loaded.

It reads `{"model_dir", "properties"}` as JSON on standard input, and writes `{"handler", "runner", "findings"}`,
with `"weights"` if they are on this machine.
"""

import ast
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from djl_python.builtin.tasks import EMBEDDING, RERANKING, choose_task, refuse_engine_options, uses_engine
from djl_python.engine.encoders.models import describe_encoder
from djl_python.engine.encoders.refusals import tensor_names
from djl_python.engine.errors import Unsupported
from djl_python.engine.models.families import describe
from djl_python.engine.program.packed_model import find_misshapen
from djl_python.engine.runners.choice import ONE_RANK, choose_runner, fit_to_checkpoint, kernel_obstacle
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.serving.hub import NotDownloaded, locate_model
from djl_python.serving.loading import find_draft, read_chat_template
from djl_python.worker.handler import MODEL_PY, choose_entry_point
from protocol.compatibility import ASYNC_HANDLER, BUILT_IN_HANDLER, Finding, review_options
from protocol.config.media import ImageLimits
from protocol.config.settings import AdapterOptions, DeviceOptions, Options
from protocol.errors import LoadError
from protocol.system.resources import visible_gpus
from protocol.tokenizer.folder import read_tokenizer


def preview(model_dir: Path, properties: dict[str, str]) -> dict[str, Any]:
    options = Options.parse(properties)
    report: dict[str, Any] = {"handler": "unknown", "runner": "unknown", "findings": []}
    try:
        entry_point = choose_entry_point(options, _names_in(model_dir / MODEL_PY))
        report |= {"handler": f"{entry_point}:{options.handler}", "runner": "the handler's own"}
        if entry_point in (BUILT_IN_HANDLER, ASYNC_HANDLER):
            report |= {"runner": "unknown", "findings": list(review_options(properties))}
            report["runner"] = _expected_runner(model_dir, options, properties, report)
            if "weights" not in report and (folder := model_dir / (options.model_id or ".")).is_dir():
                raise LoadError(f"{folder} has no weights")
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


def _expected_runner(model_dir: Path, options: Options, properties: dict[str, str], report: dict[str, Any]) -> str:
    findings: list[Finding] = report["findings"]
    ImageLimits.parse(properties, "option.")
    has_adapters = AdapterOptions.parse(properties, "option.").enable_lora
    own = DeviceOptions.parse(properties, "option.")
    if (options.model_id or "").startswith("s3://"):
        return "known once the model is downloaded"
    try:
        checkpoint = Checkpoint(locate_model(model_dir, options, with_weights=False))
    except NotDownloaded as file:
        return f"CPU kernels, if they cover what {file} holds"
    if (
        checkpoint.gguf_parts
        or checkpoint.onnx_file
        or tensor_names(checkpoint)
        or any(checkpoint.folder.glob("*.bin"))
    ):
        report["weights"] = str(checkpoint.source)
    if uses_engine(options, checkpoint, model_dir):
        options = fit_to_checkpoint(options, checkpoint.config, (model_dir / "requirements.txt").is_file())
        gpus = [] if options.needs_kernels else visible_gpus(os.environ)
        choice = choose_runner(checkpoint.config, options, own.ranks, len(gpus))
        findings += [Finding("warning", ONE_RANK % (own.degrees, choice.why_one_rank))] * bool(choice.why_one_rank)
        if "weights" in report and not (model_dir / "requirements.txt").is_file():
            findings += (Finding("error", text) for text in _find_faults(checkpoint, options, choice.kernels))
        return choice.describe(options, gpus)
    refuse_engine_options(options, checkpoint, has_adapters)
    if (task := choose_task(options, checkpoint)) in (EMBEDDING, RERANKING) and checkpoint.onnx_file:
        return "ONNX Runtime"
    if task != EMBEDDING:
        return f"transformers pipeline for {task}"
    if not options.allows_kernels:
        return "transformers"
    obstacle = kernel_obstacle(lambda stored: describe_encoder(stored, options), checkpoint.config, options)
    return f"transformers, since {obstacle}" if obstacle else "CPU kernels"


def _find_faults(checkpoint: Checkpoint, options: Options, has_kernels: bool) -> Iterator[str]:
    """Those of a generator's files that show without reading its weights."""
    try:
        read_chat_template(checkpoint.folder, options)
        if not options.trust_remote_code:  # a check runs none of the model's code
            read_tokenizer(checkpoint.folder)
        find_draft(checkpoint.folder, options, with_weights=False)
        if has_kernels:
            described = describe(checkpoint.config, options)
            if (options.max_model_len or 0) > (context := described[0].context_length):
                yield f"option.max_model_len is {options.max_model_len}, but the model's context is {context} tokens"
            yield from filter(None, [find_misshapen(checkpoint, described)])
    except (LoadError, Unsupported) as error:
        yield str(error)


if __name__ == "__main__":
    question = json.load(sys.stdin)
    json.dump(preview(Path(question["model_dir"]), question["properties"]), sys.stdout)
