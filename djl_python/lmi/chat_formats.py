"""LMI's reply formats for a conversation. They are OpenAI's, but with LMI's finish reasons and no `model`."""

from djl_python.lmi.formats import dump, dump_long
from djl_python.request_io import Sequence, TextGenerationOutput
from protocol.chat.answer import AnswerReader
from protocol.chat.openai import Json, render_choice, render_logprob, render_usage


def format_chat_json(request_output: TextGenerationOutput) -> str:
    return dump_long(chat_completion(request_output)) if request_output.finished else ""


def format_chat_lines(request_output: TextGenerationOutput) -> str:
    return "".join(dump(chunk) + "\n" for chunk in next_chat_chunks(request_output))


def format_chat_sse(request_output: TextGenerationOutput) -> str:
    events = "".join(f"data: {dump(chunk)}\n\n" for chunk in next_chat_chunks(request_output))
    return events + ("data: [DONE]\n\n" if events and is_streamed_out(request_output) else "")


def is_streamed_out(output: TextGenerationOutput) -> bool:
    return output.finished and not output.sequences[output.best_sequence_index].has_next_token()


def chat_completion(output: TextGenerationOutput) -> Json:
    """The logprobs of each choice are made when it is read."""
    kept = sorted(output.sequences.items())
    if len(kept) > (wanted := output.input.parameters.get("n") or 1) and output.input.chat:  # with `best_of`
        kept = sorted(kept, key=lambda pair: -pair[1].cumulative_log_prob / len(pair[1].tokens))[:wanted]
    readers = {number: _reader(output, number) for number in output.sequences}
    said = {number: _read(reader, output.sequences[number]) for number, reader in readers.items()}
    choices = (
        {"index": index, **said[number], "logprobs": _logprobs(output, sequence, range(len(sequence.tokens)))}
        for index, (number, sequence) in enumerate(kept)
    )
    usage = _usage(output, sum(len(each.tokens) for each in output.sequences.values()), list(readers.values()))
    return _envelope(output, "chat.completion") | {"choices": choices, "usage": usage}


def next_chat_chunks(output: TextGenerationOutput) -> list[Json]:
    """That of the next token, and after the last one the usage, if `stream_options` asks for it."""
    sequence = output.sequences[output.best_sequence_index]
    token, index, _, is_last = sequence.get_next_token()
    if token is None:
        return []
    reader = sequence.tool_reader = sequence.tool_reader or _reader(output, 0)
    events = reader.push(token.text, sequence.finish_reason if is_last else None, token.id)
    choice = render_choice(events, True, reader.plan.thought_fields)
    choice = {"index": 0, **choice, "logprobs": _logprobs(output, sequence, range(index, index + 1))}
    chunk = _envelope(output, "chat.completion.chunk") | {"choices": [choice]}
    if not (asked := output.input.parameters.get("stream_options")) or not asked.get("include_usage"):
        return [chunk]
    usage = _usage(output, index + 1, [reader])
    ending = [chunk | {"choices": [], "usage": usage}] if is_last else []
    return [chunk | {"usage": usage if asked.get("continuous_usage_stats") else None}, *ending]


def _read(reader: AnswerReader, sequence: Sequence) -> Json:
    tokens = [(sequence.text, -1)] if reader.is_plain else [(token.text, token.id) for token in sequence.tokens]
    events = [event for text, token in tokens for event in reader.push(text, token=token)]
    return render_choice(events + reader.push("", sequence.finish_reason), False, reader.plan.thought_fields)


def _usage(output: TextGenerationOutput, generated: int, readers: list[AnswerReader]) -> Json:
    thought = sum(each.thought_tokens for each in readers) if readers[0].plan.markup.thought_format else None
    return render_usage(output.count_prompt_tokens(), generated, thought=thought)


def _reader(output: TextGenerationOutput, index: int) -> AnswerReader:
    id_seed = f"{output.input.client_request_id} {output.created} {output.prompt_token_count} {index}"
    return AnswerReader(output.input.tool_use, id_seed)


def _envelope(output: TextGenerationOutput, kind: str) -> Json:
    name = output.input.client_request_id or output.request_id
    return {"id": f"chatcmpl-{name}", "object": kind, "created": output.created}


def _logprobs(output: TextGenerationOutput, sequence: Sequence, indices: range) -> Json | None:
    def render(index: int) -> Json:
        token, top = sequence.tokens[index], sequence.top_tokens[index] if sequence.top_tokens else []
        return render_logprob(token.text, token.log_prob, ((other.text, other.log_prob) for other in top))

    return {"content": list(map(render, indices))} if output.input.parameters.get("logprobs") else None
