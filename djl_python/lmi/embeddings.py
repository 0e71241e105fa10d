"""Calls to an encoder: typed ones from the frontend's dialects, and LMI's bodies on DJL's routes."""

from typing import Any

import numpy as np
from pydantic_core import to_json

from djl_python.input_parser import describe_parse_error, parse_request
from djl_python.inputs import Input
from djl_python.lmi.answers import join_answers
from djl_python.outputs import Output
from djl_python.text.encoder import Encoder
from protocol.encoding import MAX_INPUTS, EncodingRequest
from protocol.errors import InvalidRequest
from protocol.schema import as_list, parse_json

_NOT_FINITE = "The model's output is not finite"


def answer_typed(encoder: Encoder, inputs: Input) -> Output:
    matrices = encoder.encode([EncodingRequest.decode(packed) for packed in inputs.content.values])
    output = Output()
    for matrix in matrices:
        is_sound = np.isfinite(matrix).all()
        output.add(matrix.astype("<f4").tobytes() if is_sound else _NOT_FINITE, "data" if is_sound else "error")
    return output


def answer_with_vectors(encoder: Encoder, inputs: Input, format_args: dict[str, Any]) -> Output:
    answers: dict[int, Output] = {}
    requests: dict[int, EncodingRequest] = {}
    for position, item in enumerate(inputs.get_batches()):
        try:
            requests[position] = _read_request(encoder, _read_texts(item, inputs.properties, format_args))
        except Exception as error:
            answers[position] = Output().error(describe_parse_error(error))
    for position, matrix in zip(requests, encoder.encode(list(requests.values())), strict=True):
        vectors = Output().add_property("Content-Type", "application/json").add(to_json(matrix.tolist()))
        answers[position] = vectors if np.isfinite(matrix).all() else Output().error(_NOT_FINITE)
    return join_answers([answers[position] for position in sorted(answers)], inputs.is_batch())


def _read_texts(item: Input, call_properties: dict[str, Any], format_args: dict[str, Any]) -> Any:
    """Besides `{"inputs": ...}`, DJL takes plain text and a bare array."""
    if not (format_args["configs"].input_formatter or call_properties.get("input_formatter")):
        if (item.get_property("Content-Type") or "").lower().startswith("text/plain"):
            return item.get_as_string()
        if item.get_as_bytes()[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            return parse_json(item.get_as_bytes(), format_args["configs"])
    return parse_request(item, call_properties, format_args).input_text


def _read_request(encoder: Encoder, given: Any) -> EncodingRequest:
    texts = as_list(given)
    if not (isinstance(texts, list) and 0 < len(texts) <= MAX_INPUTS and all(isinstance(text, str) for text in texts)):
        raise InvalidRequest("inputs", f"must be a string, or a list of 1 to {MAX_INPUTS} strings")
    inputs = [encoder.info.tokenize(encoder.tokenizer, "inputs", text, encoder.info.cut()) for text in texts]
    return EncodingRequest(inputs=inputs, normalize=encoder.options.normalize)
