"""LMI's reply formats. A formatter is called after each token, and returns the text to append to the body."""

import json
from collections.abc import Callable
from typing import Any

from djl_python.request_io import TextGenerationOutput

Formatter = Callable[[TextGenerationOutput], str]


def _json_output_formatter(request_output: TextGenerationOutput) -> str:
    return _dump(_summary(request_output, lists_tokens=True)) if request_output.finished else ""


def _jsonlines_output_formatter(request_output: TextGenerationOutput) -> str:
    token, _, _, is_last = request_output.sequences[request_output.best_sequence_index].get_next_token()
    if token is None:
        return ""
    return _dump({"token": token.as_dict()} | (_summary(request_output, lists_tokens=False) if is_last else {})) + "\n"


def sse_response_formatter(request_output: TextGenerationOutput) -> str:
    line = _jsonlines_output_formatter(request_output)
    return line and f"data: {line}\n"


# By name: the formatter and its content type.
FORMATS: dict[str, tuple[Formatter, str]] = {
    "json": (_json_output_formatter, "application/json"),
    "jsonlines": (_jsonlines_output_formatter, "application/jsonlines"),
    "sse": (sse_response_formatter, "text/event-stream"),
}

# Some clients split lines at these, so they are escaped although other non-ASCII text is kept.
_LINE_BREAKS = {ord(character): json.dumps(character).strip('"') for character in "\x85\u2028\u2029"}


def _dump(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isascii() else text.translate(_LINE_BREAKS)


def _summary(output: TextGenerationOutput, lists_tokens: bool) -> dict[str, Any]:
    parameters = output.input.parameters
    details = _describe(output, output.best_sequence_index, lists_tokens)
    summary = {"generated_text": details.pop("generated_text")}
    if not (parameters.get("details") or output.other_sequences_indices):
        return summary
    details["inputs"] = output.input.input_text
    if parameters.get("decoder_input_details"):
        details["prefill"] = output.get_prompt_tokens_as_dict()
    if output.other_sequences_indices:
        details["best_of_sequences"] = [_describe(output, index, True) for index in output.other_sequences_indices]
    return summary | {"details": details}


def _describe(output: TextGenerationOutput, index: int, lists_tokens: bool) -> dict[str, Any]:
    sequence, parameters = output.sequences[index], output.input.parameters
    prompt = output.input.input_text if parameters.get("return_full_text") else ""
    description = {
        "generated_text": prompt + "".join(token.text for token in sequence.tokens),
        "finish_reason": sequence.finish_reason,
        "generated_tokens": len(sequence.tokens),
    }
    if lists_tokens:
        description["tokens"] = output.get_tokens_as_dict(index)
    if parameters.get("top_n_tokens"):
        description["top_tokens"] = output.get_top_tokens_as_dict(index)
    return description
