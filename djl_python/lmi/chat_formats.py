"""LMI's reply formats for a conversation. They are OpenAI's, but with LMI's finish reasons and no `model`."""

from typing import Any

from djl_python.lmi.formats import as_event, dump, dump_long
from djl_python.request_io import Sequence, TextGenerationOutput, Token


def format_chat_json(request_output: TextGenerationOutput) -> str:
    return dump_long(_lazy_completion(request_output)) if request_output.finished else ""


def format_chat_lines(request_output: TextGenerationOutput) -> str:
    chunk = next_chat_chunk(request_output)
    return dump(chunk) + "\n" if chunk else ""


def format_chat_sse(request_output: TextGenerationOutput) -> str:
    event = as_event(format_chat_lines(request_output))
    return event + ("data: [DONE]\n\n" if event and is_streamed_out(request_output) else "")


def is_streamed_out(output: TextGenerationOutput) -> bool:
    return output.finished and not output.sequences[output.best_sequence_index].has_next_token()


def chat_completion(output: TextGenerationOutput) -> dict[str, Any]:
    completion = _lazy_completion(output)
    return completion | {"choices": list(completion["choices"])}


def _lazy_completion(output: TextGenerationOutput) -> dict[str, Any]:
    """Each choice is made when it is read."""
    choices = (_whole_choice(output, index, sequence) for index, sequence in sorted(output.sequences.items()))
    prompt, generated = output.count_prompt_tokens(), sum(len(each.tokens) for each in output.sequences.values())
    usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
    return _envelope(output, "chat.completion") | {"choices": choices, "usage": usage}


def next_chat_chunk(output: TextGenerationOutput) -> dict[str, Any] | None:
    sequence = output.sequences[output.best_sequence_index]
    token, index, is_first, is_last = sequence.get_next_token()
    if token is None:
        return None
    delta, reason = {"content": token.text}, sequence.finish_reason if is_last else None
    if tool_use := output.input.tool_use:
        reader = sequence.tool_reader = sequence.tool_reader or tool_use.reader(_id_seed(output, 0))
        delta = reader.finish(token.text) if is_last else reader.push(token.text)
        reason = tool_use.finish_reason(reader, reason)
    choice = {
        "index": 0,
        "delta": delta | ({"role": "assistant"} if is_first else {}),
        "logprobs": _logprobs(output, sequence, range(index, index + 1)),
        "finish_reason": reason,
    }
    return _envelope(output, "chat.completion.chunk") | {"choices": [choice]}


def _whole_choice(output: TextGenerationOutput, index: int, sequence: Sequence) -> dict[str, Any]:
    said, reason = {"content": sequence.text}, sequence.finish_reason
    if tool_use := output.input.tool_use:
        (reader := tool_use.reader(_id_seed(output, index))).finish(sequence.text)
        said, reason = reader.message(), tool_use.finish_reason(reader, reason)
    logprobs = _logprobs(output, sequence, range(len(sequence.tokens)))
    return {"index": index, "message": {"role": "assistant"} | said, "logprobs": logprobs, "finish_reason": reason}


def _id_seed(output: TextGenerationOutput, index: int) -> str:
    return f"{output.input.client_request_id} {output.created} {output.prompt_token_count} {index}"


def _envelope(output: TextGenerationOutput, kind: str) -> dict[str, Any]:
    name = output.input.client_request_id or output.request_id
    return {"id": f"chatcmpl-{name}", "object": kind, "created": output.created}


def _logprobs(output: TextGenerationOutput, sequence: Sequence, indices: range) -> dict[str, Any] | None:
    if not output.input.parameters.get("logprobs"):
        return None
    tops = [sequence.top_tokens[index] if sequence.top_tokens else [] for index in indices]
    entries = [
        _entry(sequence.tokens[index]) | {"top_logprobs": list(map(_entry, top))}
        for index, top in zip(indices, tops, strict=True)
    ]
    return {"content": entries}


def _entry(token: Token) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.log_prob, "bytes": list(token.text.encode())}
