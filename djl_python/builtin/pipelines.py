"""Whole requests through a transformers pipeline: any task, singly or in dynamic batches."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from djl_python.builtin.pipeline_requests.screening import screened
from djl_python.builtin.pipeline_requests.tasks import task_of
from djl_python.builtin.pipeline_requests.work import ModelBounds, read_limits
from djl_python.builtin.question_answering import QuestionAnswering
from djl_python.builtin.tasks import GENERATION, QUESTIONS, SEQUENCE_TO_SEQUENCE, SUMMARIZATION, TRANSLATION
from djl_python.builtin.text_to_text import TextToText
from djl_python.encode_decode import encode
from djl_python.engine.runners.choice import device_for_others
from djl_python.engine.weights.mapped import detach_from_files
from djl_python.errors import explain, status_of
from djl_python.input_parser import ParsedInput
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.properties_manager.properties import Properties
from djl_python.request import Request
from djl_python.serving.replies import Item, failed_item
from djl_python.streaming_utils import StreamingUtils
from djl_python.utils import join_answers
from protocol.errors import InvalidRequest, LoadError, shorten
from protocol.system.resources import cpu_budget

logger = logging.getLogger(__name__)

_ENCODED_TYPES = "text/csv", "tensor/npz", "tensor/ndlist"


def load_pipeline(folder: Path, task: str, configs: Properties) -> Any:
    if configs.enable_streaming != "false" and configs.batch_size > 1:
        raise LoadError("option.enable_streaming cannot be combined with a batch_size above 1")
    read_limits(configs)  # so that a bad one fails the load
    if configs.threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(configs.threads or cpu_budget())
    transformers.logging.disable_progress_bar()
    trust, device = {"trust_remote_code": configs.trust_remote_code}, device_for_others(configs)
    try:
        if task in (SEQUENCE_TO_SEQUENCE, SUMMARIZATION) or task.startswith(TRANSLATION):
            pipeline: Any = TextToText(folder, task, device, **trust)
        elif task == QUESTIONS:
            pipeline = QuestionAnswering(folder, device, **trust)
        else:
            factory: Any = transformers.pipeline
            pipeline = factory(task, model=str(folder), dtype=torch.float32, device=device, **trust)
    except (KeyError, OSError, ValueError) as error:
        raise LoadError(f"Cannot load {folder} for option.task={task}: {str(error).splitlines()[0]}") from None
    _check_weights(folder, pipeline.model)
    detach_from_files(pipeline.model)
    if task == GENERATION:
        pipeline.tokenizer.padding_side = "left"
        pipeline.tokenizer.pad_token = pipeline.tokenizer.pad_token or pipeline.tokenizer.eos_token
    return pipeline


def _check_weights(folder: Path, model: torch.nn.Module) -> None:
    """No one input suits every task, so the weights themselves are read. A buffer may use infinity as a bound."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
            largest = tensor.detach().max()  # NaN if any is
            if largest.isnan() or (largest.isposinf() and isinstance(tensor, torch.nn.Parameter)):
                raise LoadError(f"Cannot load {folder}: its weights are not finite; {name} holds NaN or infinity")


def answer_with_pipeline(pipeline: Any, configs: Properties, parsed: ParsedInput, is_batch: bool) -> Output:
    positions = [position for position in range(len(parsed.batch)) if position not in parsed.errors]
    requests = dict(zip(positions, parsed.requests, strict=True))
    bounds = ModelBounds(pipeline, read_limits(configs), configs.max_model_len)
    if configs.enable_streaming != "false" and requests:
        return _stream(pipeline, bounds, parsed.requests[0])

    results = _run_grouped(pipeline, configs, bounds, requests)
    answers = [
        Output().error(parsed.errors[position]) if position in parsed.errors else _encode(results[position], item)
        for position, item in enumerate(parsed.batch)
    ]
    return join_answers(answers, is_batch)


def answer_as_item(pipeline: Any, configs: Properties, parsed: ParsedInput) -> Item:
    """For one request that came in a rolling batch."""
    output = answer_with_pipeline(pipeline, configs, parsed, is_batch=False)
    if output.code != 200:
        return failed_item(json.loads(output.content.value_at(0))["error"], output.code)
    return {"data": output.content.value_at(0), "last": True, "headers": output.properties}


def _run_grouped(
    pipeline: Any, configs: Properties, bounds: ModelBounds, requests: dict[int, Request]
) -> dict[int, Any]:
    """Requests with equal parameters share a pass. If it fails each runs alone, so a bad one fails only itself."""
    groups: dict[str, list[int]] = {}
    takes_text = task_of(pipeline).kind == "text" and not task_of(pipeline).chats_have_media
    for position, request in requests.items():
        can_share = takes_text and isinstance(request.input_text, str) and "seed" not in request.parameters
        groups.setdefault(repr(sorted(request.parameters.items()) if can_share else position), []).append(position)

    results: dict[int, Any] = {}
    for group in groups.values():
        if len(group) > 1:
            prompts = [requests[position].input_text for position in group]
            shared = _try(
                pipeline, configs, bounds, prompts, requests[group[0]].parameters | {"batch_size": len(group)}
            )
            if isinstance(shared, list) and len(shared) == len(group):
                results |= {at: _as_if_alone(pipeline, result) for at, result in zip(group, shared, strict=True)}
                continue
        for at in group:
            results[at] = _try(pipeline, configs, bounds, requests[at].input_text, requests[at].parameters)
    return results


def _as_if_alone(pipeline: Any, result: Any) -> Any:
    """A pipeline wraps the result for a lone prompt in a list, which it leaves out in a batch."""
    return [result] if isinstance(result, dict) and pipeline.task != "zero-shot-classification" else result


def _try(pipeline: Any, configs: Properties, bounds: ModelBounds, inputs: Any, parameters: dict[str, Any]) -> Any:
    try:
        with screened(pipeline, bounds, inputs, parameters) as arguments:
            return arguments.media.restore(_call(pipeline, configs, arguments.inputs, arguments.parameters))
    except InvalidRequest as error:
        return error
    except Exception as error:
        logger.warning("The pipeline failed: %s", shorten(repr(error), 1000))
        return error


def _call(pipeline: Any, configs: Properties, prompts: Any, parameters: dict[str, Any]) -> Any:
    if "seed" in parameters:
        torch.manual_seed(parameters.pop("seed"))
    if pipeline.task != GENERATION:
        return pipeline(prompts, **parameters)
    if stops := parameters.pop("stop_sequences", configs.stop_sequence):
        parameters |= {"stop_strings": stops, "tokenizer": pipeline.tokenizer}
    # The pipeline would sample by default. As in the rolling batch, only a request can ask for that.
    results = pipeline(prompts, **{"do_sample": bool(parameters.get("temperature"))} | parameters)
    is_flat = isinstance(prompts, list) and "batch_size" not in parameters
    return [generation for each in results for generation in each] if is_flat else results


def _encode(result: Any, item: Input) -> Output:
    accept, output = item.get_property("Accept"), Output()
    try:
        if isinstance(result, Exception):
            raise result
        encode(output, result, accept if accept in _ENCODED_TYPES else None)
    except Exception as error:
        return Output().error(explain(error), status_of(error))
    return output


def _stream(pipeline: Any, bounds: ModelBounds, request: Request) -> Output:
    def steps() -> Iterator[list[str]]:
        prompts = [request.input_text] if isinstance(request.input_text, str) else request.input_text
        with screened(pipeline, bounds, prompts, request.parameters) as arguments:
            yield from StreamingUtils.use_hf_default_streamer(
                pipeline.model, pipeline.tokenizer, arguments.inputs, str(pipeline.model.device), **arguments.parameters
            )

    return Output().add_property("Content-Type", "application/jsonlines").add_stream_content(steps())
