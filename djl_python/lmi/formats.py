"""LMI's reply formats for a prompt: JSON, JSON lines, SSE, and Bedrock's."""

import json
from typing import Any

from djl_python.request_io import TextGenerationOutput
from protocol.json.writer import write_in_parts

_ENCODER = json.JSONEncoder(ensure_ascii=False)
# Some clients split lines at these, so they are escaped although other non-ASCII text is kept.
_LINE_BREAKS = {ord(character): json.dumps(character).strip('"') for character in "\x85\u2028\u2029"}


def dump(value: Any) -> str:
    return _escape_line_breaks(_ENCODER.encode(value))


def dump_long(value: Any) -> str:
    """Other threads get the GIL meanwhile. `write_in_parts` says what the value may hold."""
    return "".join(map(_escape_line_breaks, write_in_parts(value, _ENCODER)))


def _escape_line_breaks(text: str) -> str:
    return text if text.isascii() else text.translate(_LINE_BREAKS)


def format_json(request_output: TextGenerationOutput) -> str:
    if not request_output.finished:
        return ""
    summary = summarize(request_output, lists_tokens=True)
    if error := _error_of(request_output):
        summary = {"generated_text": None, "error": error, "code": 400, "details": {"finish_reason": "error"}}
    return dump_long(iter([summary]) if request_output.input.tgi_compat else summary)


def format_lines(request_output: TextGenerationOutput) -> str:
    token, _, _, is_last = request_output.sequences[request_output.best_sequence_index].get_next_token()
    if token is None:
        return ""
    line = {"token": token.as_tgi_dict() if request_output.input.tgi_compat else token.as_dict()}
    return (dump_long(line | summarize(request_output, lists_tokens=False)) if is_last else dump(line)) + "\n"


def format_sse(request_output: TextGenerationOutput) -> str:
    return (line := format_lines(request_output)) and f"data: {line}\n"


def format_bedrock(request_output: TextGenerationOutput) -> str:
    if not request_output.finished:
        return ""
    sequence = request_output.sequences[request_output.best_sequence_index]
    text = _echoed(request_output) + sequence.text
    return _bedrock_reply(request_output, text, len(sequence.tokens), "application/json")


def format_bedrock_lines(request_output: TextGenerationOutput) -> str:
    token, index, _, _ = request_output.sequences[request_output.best_sequence_index].get_next_token()
    return _bedrock_reply(request_output, token.text, index + 1, "application/jsonlines") + "\n" if token else ""


def _bedrock_reply(output: TextGenerationOutput, text: str, generated: int, content_type: str) -> str:
    sequence, prompt = output.sequences[output.best_sequence_index], output.count_prompt_tokens()
    is_last = generated == len(sequence.tokens)
    body = {
        "generation": text,
        "prompt_token_count": prompt,
        "generation_token_count": generated,
        "stop_reason": sequence.finish_reason if is_last else None,
    }
    metering = {"inputTokenCount": prompt, "outputTokenCount": generated}
    failure = {"error": {"error_code": 400, "error_msg": error}} if is_last and (error := _error_of(output)) else {}
    return dump({"body": body, "metering": metering, "content_type": content_type} | failure)


def _error_of(output: TextGenerationOutput) -> str | None:
    """A backend of the user's may report one on its last token."""
    last = output.sequences[output.best_sequence_index].get_last_token()
    return last.error_msg if last else None


def _echoed(output: TextGenerationOutput) -> str:
    return output.input.input_text if output.input.parameters.get("return_full_text") else ""


def summarize(output: TextGenerationOutput, lists_tokens: bool) -> dict[str, Any]:
    parameters = output.input.parameters
    details = _describe(output, output.best_sequence_index, lists_tokens)
    summary = {"generated_text": details.pop("generated_text")}
    if not (parameters.get("details", output.input.tgi_compat) or output.other_sequences_indices):
        return summary
    details["inputs"] = output.input.input_text
    if parameters.get("decoder_input_details"):
        details["prefill"] = output.get_prompt_tokens_as_dict()
    if output.other_sequences_indices:
        details["best_of_sequences"] = (_describe(output, index, True) for index in output.other_sequences_indices)
    return summary | {"details": details}


def _describe(output: TextGenerationOutput, index: int, lists_tokens: bool) -> dict[str, Any]:
    sequence, parameters = output.sequences[index], output.input.parameters
    description: dict[str, Any] = {
        "generated_text": _echoed(output) + sequence.text,
        "finish_reason": sequence.finish_reason,
        "generated_tokens": len(sequence.tokens),
    }
    if lists_tokens:
        description["tokens"] = output.get_tokens_as_dict(index)
    if parameters.get("top_n_tokens"):
        description["top_tokens"] = output.get_top_tokens_as_dict(index)
    return description
