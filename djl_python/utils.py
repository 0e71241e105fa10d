"""Build the reply to a batch, rolling or dynamic, from each request's own."""

import inspect
from collections.abc import Iterable
from typing import Any

from djl_python.input_parser import ParsedInput
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.request import Request
from djl_python.rolling_batch.rolling_batch import ParsedParameters, RollingBatch, arguments_of
from djl_python.serving.replies import failed_item
from protocol.wire.batch import reply_header_key


def rolling_batch_inference(
    parsed_input: ParsedInput, inputs: Input, outputs: Output, rolling_batch: RollingBatch
) -> Output:
    """Step the backend, and put the errors of requests that never reached it back at their positions."""
    items = list(_step(rolling_batch, parsed_input.requests))
    for position, error in sorted(parsed_input.errors.items()):
        items.insert(position, failed_item(error))
    return add_items(outputs, items)


def _step(backend: Any, new_requests: list[Request]) -> Any:
    parameters = arguments_of(backend.inference)
    if "parameters" not in parameters or parameters["parameters"].default is not inspect.Parameter.empty:
        return backend.inference(new_requests)
    requests = [*backend.active_requests, *new_requests]
    adapters = {"adapters": [each.adapter for each in requests]} if "adapters" in parameters else {}
    return backend.inference([each.input_text for each in requests], list(map(ParsedParameters, requests)), **adapters)


def add_items(outputs: Output, items: Iterable[dict[str, Any]]) -> Output:
    for position, item in enumerate(items):
        for name, value in take_headers(item).items():
            outputs.add_property(reply_header_key(position, name), value)
        outputs.add(Output.binary_encode(item), "data", position)
    return outputs


def take_headers(item: dict[str, Any]) -> dict[str, Any]:
    headers, content_type = item.pop("headers", {}), item.pop("content_type", None)
    return {**headers, "Content-Type": content_type} if content_type else {**headers}


def join_answers(answers: list[Output], is_batch: bool) -> Output:
    if not is_batch:
        return answers[0]
    output = Output()
    for position, answer in enumerate(answers):
        output.add(answer.content.value_at(0), "data", position)
        for name, value in (answer.properties | {"status": answer.code}).items():
            output.add_property(reply_header_key(position, name), value)
    return output
