"""The token events of a request on DJL's routes leave the worker through its output formatter."""

from djl_python.request import Request
from djl_python.request_io import Token
from djl_python.rolling_batch.rolling_batch import take_formatted
from djl_python.serving.replies import Item, ItemWriter, ResumeState
from protocol.wire.generation import GenerationRequest, TokenEvent, encode_events

_TOKENS_FORMATTED_AT_ONCE = 2**12


class FormattedWriter(ItemWriter):
    is_typed = False

    def __init__(self, request: GenerationRequest, formatted: Request) -> None:
        super().__init__(request)
        self._formatted = formatted
        self._output = formatted.request_output
        self._unfinished = request.sequences

    @property
    def is_slow_to_end(self) -> bool:
        """A user's formatter need not be safe on another thread."""
        listed = self._formatted.count_tokens() * (1 + self.request.top_logprobs) + len(
            self._output.prompt_tokens_details
        )
        return not callable(self._output.input.output_formatter) and listed > _TOKENS_FORMATTED_AT_ONCE

    def keep_journal(self, resume: ResumeState) -> None:
        # Reading the body again may give another request, as when a chat template prints the date.
        self._resume = resume
        if "request" in resume.notes:
            self._output.created, packed = resume.notes["created"], resume.notes["request"]
            unchanging = {"tenant": self.request.tenant, "images": self.request.images}
            self.request = GenerationRequest.decode(packed).model_copy(update=unchanging)
            self._unfinished = self.request.sequences
        else:
            packed = self.request.model_copy(update={"images": []}).encode()
            resume.notes |= {"created": self._output.created, "request": packed}

    def write(self, events: list[TokenEvent]) -> Item:
        # The formatter runs once for each token, so the body cannot depend on how tokens fell into steps.
        counted = {} if self._output.prompt_token_count else {"prompt_tokens": self.request.input_tokens}
        data, self._output.prompt_token_count = "", len(self.request.prompt_ids)
        for event in events:
            token = Token(event.id, event.text, event.logprob, event.special)
            if event.in_prompt:
                self._output.prompt_tokens_details.append(token)
                continue
            self._record(event, token)
            item = take_formatted(self._formatted)
            if "error" in item:
                return item
            data += item["data"]
        item = {"data": data, "content_type": self._formatted.get_content_type() if data else None} | counted
        return self._resume.add_to(item | {"events": encode_events(events)}) if self._resume else item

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
