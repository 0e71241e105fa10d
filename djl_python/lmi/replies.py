"""How token events leave the worker: as they are for a typed request, through a formatter for an LMI one."""

from typing import Protocol

from djl_python.output_formatter import FORMATS
from djl_python.request_io import TextGenerationOutput, TextInput, Token
from protocol.generation import GenerationRequest, TokenEvent, encode_events


class Replier(Protocol):
    request: GenerationRequest
    content_type: str | None

    def render(self, events: list[TokenEvent]) -> dict[str, object]:
        """The fields of a reply item for these events."""


class TypedReplier:
    content_type: str | None = None

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request

    def render(self, events: list[TokenEvent]) -> dict[str, object]:
        return {"events": encode_events(events)}


class FormattedReplier:
    def __init__(self, request: GenerationRequest, text_input: TextInput) -> None:
        self.request = request
        self.content_type: str | None
        self._formatter, self.content_type = FORMATS[str(text_input.output_formatter)]
        self._output = TextGenerationOutput(text_input.request_id, text_input)
        self._unfinished = request.sequences

    def render(self, events: list[TokenEvent]) -> dict[str, object]:
        # The formatter runs once for each token, so the body cannot depend on how tokens fell into steps.
        data = ""
        for event in events:
            token = Token(event.id, event.text, event.logprob, event.special)
            if event.in_prompt:
                self._output.prompt_tokens_details.append(token)
            else:
                self._record(event, token)
                data += self._formatter(self._output)
        return {"data": data}

    def _record(self, event: TokenEvent, token: Token) -> None:
        output = self._output
        output.set_next_token(token, event.sequence, bool(event.finish_reason), event.finish_reason)
        output.sequences[event.sequence].cumulative_log_prob += event.logprob or 0.0
        if event.top:
            output.set_next_top_tokens([Token(*alternative) for alternative in event.top], event.sequence)
        self._unfinished -= bool(event.finish_reason)
        if not self._unfinished:
            ranked = sorted(output.sequences, key=lambda index: (-output.sequences[index].cumulative_log_prob, index))
            output.best_sequence_index, *output.other_sequences_indices = ranked
            output.finished = True
