"""DJL has had three signatures for an output formatter, and two for an input formatter. This tells them apart."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict

from djl_python.lmi.async_formats import as_openai
from djl_python.lmi.chat_formats import chat_completion, is_streamed_out, next_chat_chunks
from djl_python.request_io import TextGenerationOutput

Formatter = Callable[[TextGenerationOutput], str]

_LEGACY_ARGUMENTS = 5  # of six; the oldest formatters take no `id`


def takes_payload(input_formatter: Callable[..., Any], async_mode: bool) -> bool:
    """Whether it maps one decoded body to another, as in DJL's async mode, rather than an Input to a RequestInput."""
    name, annotation = _first_parameter(input_formatter)
    if "Input" in annotation or name == "input_item":
        return False
    return async_mode or "dict" in annotation.lower() or name == "decoded_payload"


def adapt_output_formatter(function: Callable[..., Any]) -> tuple[Formatter, bool]:
    """Give any output formatter the current signature. Also says whether it is one of async mode's."""
    name, annotation = _first_parameter(function)
    if "RequestOutput" in annotation or "TextGenerationOutput" in annotation:
        return function, False
    parameters = inspect.signature(function).parameters.values()
    count = sum(6 if each.kind == each.VAR_POSITIONAL else each.kind != each.VAR_KEYWORD for each in parameters)
    if count >= _LEGACY_ARGUMENTS:
        return partial(_call_per_token, function, count), False
    return (function, False) if name == "request_output" else (partial(_call_with_response, function), True)


def _first_parameter(function: Callable[..., Any]) -> tuple[str, str]:
    for parameter in inspect.signature(function).parameters.values():
        return parameter.name, "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    return "", ""


def _call_per_token(function: Callable[..., Any], argument_count: int, output: TextGenerationOutput) -> Any:
    sequence, request = output.sequences[output.best_sequence_index], output.input
    token, index, is_first, is_last = sequence.get_next_token()
    if token is None:
        return ""
    details, text = {}, ""
    if request.parameters.get("details"):
        details = {
            "finish_reason": sequence.finish_reason if is_last else None,
            "tokens": output.get_tokens_as_dict(output.best_sequence_index)[: index + 1],
            "generated_tokens": index + 1,
            "inputs": request.input_text,
            "parameters": request.parameters,
            "prompt_tokens": output.count_prompt_tokens(),
        }
    if is_last:
        text = (request.input_text if request.parameters.get("return_full_text") else "") + sequence.text
    return function(*(token, is_first, is_last, details, text, output.request_id)[:argument_count])


def _call_with_response(function: Callable[..., Any], output: TextGenerationOutput) -> str:
    """Async mode's: it gets an OpenAI-style response object, or each raw event of a stream."""
    if output.input.parameters.get("stream"):
        events = [json.dumps(as_openai(output, chunk)) for chunk in next_chat_chunks(output)]
        events += ["[DONE]"] * (bool(events) and is_streamed_out(output))
        results = [function(f"data: {event}\n\n") for event in events]
    else:
        results = [function(_as_object(as_openai(output, chat_completion(output))))] if output.finished else []
    values = [result.model_dump() if isinstance(result, BaseModel) else result for result in results if result]
    return "".join(
        (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)) + "\n" for value in values
    )


class _Response(BaseModel):
    model_config = ConfigDict(extra="allow")


def _as_object(value: Any) -> Any:
    if isinstance(value, dict):
        return _Response(**{key: _as_object(item) for key, item in value.items()})
    return list(map(_as_object, value)) if isinstance(value, list) else value
