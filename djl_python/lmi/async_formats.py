"""The reply formats of DJL's async handler: TGI's for `inputs`, and OpenAI's for `prompt` and `messages`.

Every stream is JSON lines.
"""

from collections.abc import Iterable
from itertools import accumulate

from djl_python.lmi.chat_formats import chat_completion, next_chat_chunks
from djl_python.lmi.formats import dump, dump_long, summarize
from djl_python.request_io import TextGenerationOutput, Token
from protocol.chat.openai import Json, openai_reason


def format_json(output: TextGenerationOutput) -> str:
    if not output.finished:
        return ""
    reply = _summarize(output)
    if details := reply.get("details"):
        details["prefill"] = map(_describe, output.prompt_tokens_details)
        details["tokens"] = map(_describe, output.sequences[output.best_sequence_index].tokens)
    return dump_long(reply)


def format_lines(output: TextGenerationOutput) -> str:
    token, _, _, is_last = output.sequences[output.best_sequence_index].get_next_token()
    if token is None:
        return ""
    line = {"index": 0, "token": _describe(token), "generated_text": None, "details": None}
    if not is_last:
        return dump(line) + "\n"
    if details := (summary := _summarize(output)).get("details"):
        details["input_length"] = output.count_prompt_tokens()
    return dump_long(line | summary) + "\n"


def format_openai(output: TextGenerationOutput) -> str:
    return dump_long(as_openai(output, chat_completion(output))) if output.finished else ""


def format_openai_lines(output: TextGenerationOutput) -> str:
    return "".join(dump(as_openai(output, chunk)) + "\n" for chunk in next_chat_chunks(output))


def as_openai(output: TextGenerationOutput, reply: Json) -> Json:
    """A reply or a chunk of LMI's chat format, as OpenAI gives it for a chat or else for a prompt."""
    is_chat, reply["choices"] = output.input.is_chat, list(reply["choices"])
    for choice in reply["choices"]:
        choice["finish_reason"] = openai_reason(choice["finish_reason"])
        if not is_chat:
            said = choice.pop("message", None) or choice.pop("delta")
            echoes = "role" in said and output.input.parameters.get("echo")
            choice["text"] = (output.input.input_text if echoes else "") + said.get("content", "")
            choice["logprobs"] = choice["logprobs"] and _as_columns(output, choice["logprobs"]["content"])
    kind = {} if is_chat else {"object": "text_completion", "id": reply["id"].removeprefix("chat")}
    return reply | kind | {"model": output.input.model_name}


def _as_columns(output: TextGenerationOutput, entries: list[Json]) -> Json:
    sequence = output.sequences[output.best_sequence_index]
    before = sum(len(token.text) for token in sequence.tokens[: max(0, sequence.tokens_read - 1)])  # in a stream
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [_by_text([*entry["top_logprobs"], entry]) for entry in entries],
        "text_offset": list(accumulate((len(entry["token"]) for entry in entries[:-1]), initial=before)),
    }


def _by_text(entries: Iterable[Json]) -> Json:
    return {entry["token"]: entry["logprob"] for entry in entries}


def _summarize(output: TextGenerationOutput) -> Json:
    summary = summarize(output, lists_tokens=False)
    if details := summary.get("details"):
        details["finish_reason"] = openai_reason(details["finish_reason"])
        details["seed"] = output.input.parameters.get("seed")
    return summary


def _describe(token: Token) -> Json:
    """With the rolling format's `log_prob` too, so that a client of either can read it."""
    return token.as_dict() | {"logprob": token.log_prob}
