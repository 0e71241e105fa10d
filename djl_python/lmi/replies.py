"""How token events leave the worker: as they are for a typed request, through a formatter for an LMI one."""

from typing import Any, Protocol

import msgpack

from djl_python.request import Request
from djl_python.request_io import Token
from djl_python.rolling_batch.rolling_batch import Item, take_formatted
from protocol.generation import GenerationRequest, TokenEvent, encode_events

_TOKENS_FORMATTED_AT_ONCE = 2**12


class Memo:
    """What a resume needs beside the body and the events. A request's first worker writes it, and sends it once."""

    def __init__(self, packed: bytes = b"") -> None:
        self.notes: dict[str, Any] = msgpack.unpackb(packed) if packed else {}
        self._is_sent = bool(packed)

    def add_to(self, item: Item) -> Item:
        was_sent, self._is_sent = self._is_sent, True
        return item if was_sent or not self.notes else item | {"memo": msgpack.packb(self.notes)}


class Replier(Protocol):
    request: GenerationRequest

    @property
    def is_slow_to_end(self) -> bool:
        """The last `render` may take long, and is safe on another thread."""

    def keep_journal(self, memo: Memo) -> None:
        """Give items what a resume needs."""

    def render(self, events: list[TokenEvent]) -> Item:
        """The fields of a reply item that carry these events, or an error."""


class TypedReplier:
    is_slow_to_end = False

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self._has_images = bool(request.images)
        self._memo = Memo()

    def keep_journal(self, memo: Memo) -> None:
        self._memo = memo

    def render(self, events: list[TokenEvent]) -> Item:
        item = self._memo.add_to({"data": "", "events": encode_events(events)})
        return item | {"prompt_tokens": self.request.input_tokens} if self._has_images else item


class FormattedReplier:
    def __init__(self, request: GenerationRequest, formatted: Request) -> None:
        self.request = request
        self._formatted = formatted
        self._output = formatted.request_output
        self._unfinished = request.sequences
        self._memo: Memo | None = None

    @property
    def is_slow_to_end(self) -> bool:
        """Only our own formats have a content type. A user's formatter need not be safe on another thread."""
        listed = self._formatted.count_tokens() * (1 + self.request.top_logprobs) + len(
            self._output.prompt_tokens_details
        )
        return bool(self._formatted.get_content_type()) and listed > _TOKENS_FORMATTED_AT_ONCE

    def keep_journal(self, memo: Memo) -> None:
        # Reading the body again may give another request, as when a chat template prints the date.
        self._memo = memo
        if "request" in memo.notes:
            self._output.created, packed = memo.notes["created"], memo.notes["request"]
            unchanging = {"tenant": self.request.tenant, "images": self.request.images}
            self.request = GenerationRequest.decode(packed).model_copy(update=unchanging)
            self._unfinished = self.request.sequences
        else:
            packed = self.request.model_copy(update={"images": []}).encode()
            memo.notes |= {"created": self._output.created, "request": packed}

    def render(self, events: list[TokenEvent]) -> Item:
        # The formatter runs once for each token, so the body cannot depend on how tokens fell into steps.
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
        item = {"data": data, "content_type": self._formatted.get_content_type() if data else None}
        return self._memo.add_to(item | {"events": encode_events(events)}) if self._memo else item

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
