"""Calls to an encoder: typed ones from the frontend's dialects, and LMI's bodies on DJL's routes."""

from typing import Any

import numpy as np
from pydantic_core import to_json

from djl_python.errors import describe_parse_error
from djl_python.input_parser import parse_request
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.serving.encoder import Abandoned, Encoder
from djl_python.utils import join_answers
from protocol.errors import InvalidRequest
from protocol.json.schema import parse_json
from protocol.wire.encoding import TRUNCATED_HEADER, EncodingRequest, is_bare_array, read_texts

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
    truncated: dict[int, int] = {}
    are_flat: dict[int, bool] = {}
    for position, item in enumerate(inputs.get_batches()):
        try:
            given = _read_inputs(item, inputs.properties, format_args)
            are_flat[position] = encoder.info.flattens and isinstance(given, str)
            requests[position], truncated[position] = _read_request(encoder, given)
        except Exception as error:
            answers[position] = Output().error(describe_parse_error(error))
    try:
        matrices = encoder.encode(list(requests.values()))
    except Abandoned:
        return Output().error("The client disconnected", 499)
    for position, matrix in zip(requests, matrices, strict=True):
        body = to_json((matrix[0] if are_flat[position] else matrix).tolist())
        vectors = Output().add_property("Content-Type", "application/json").add(body)
        if truncated[position]:
            vectors.add_property(TRUNCATED_HEADER, truncated[position])
        answers[position] = vectors if np.isfinite(matrix).all() else Output().error(_NOT_FINITE)
    return join_answers([answers[position] for position in sorted(answers)], inputs.is_batch())


def _read_inputs(item: Input, call_properties: dict[str, Any], format_args: dict[str, Any]) -> Any:
    """Besides `{"inputs": ...}`, DJL takes plain text and a bare array."""
    if not (format_args["configs"].input_formatter or call_properties.get("input_formatter")):
        if (item.get_property("Content-Type") or "").lower().startswith("text/plain"):
            return item.get_as_string()
        if is_bare_array(item.get_as_bytes()):
            return parse_json(item.get_as_bytes(), format_args["configs"])
    return parse_request(item, call_properties, format_args).input_text


def _read_request(encoder: Encoder, given: Any) -> tuple[EncodingRequest, int]:
    """With the number of inputs that were cut."""
    if encoder.info.kind != "embedding":
        raise InvalidRequest(None, "A reranker takes text and text_pair, or query and texts")
    tokenized = [
        encoder.info.tokenize(encoder.tokenizer, text, "inputs", encoder.info.cut()) for text in read_texts(given)
    ]
    request = EncodingRequest(inputs=[each for each, _ in tokenized], normalize=encoder.info.normalize)
    return request, sum(is_cut for _, is_cut in tokenized)
