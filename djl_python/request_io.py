"""A request and its answer so far, as input and output formatters see them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Token:
    id: int
    text: str
    log_prob: float | None = None
    special_token: bool | None = None
    error_msg: str | None = None
    request_id: int | None = field(default=None, init=False)

    def as_dict(self) -> dict[str, Any]:
        rare = {"special_token": self.special_token, "error_msg": self.error_msg}
        return {"id": self.id, "text": self.text, "log_prob": self.log_prob} | {k: v for k, v in rare.items() if v}

    def as_tgi_dict(self) -> dict[str, Any]:
        special = {"special": self.special_token} if self.special_token else {}
        return {"id": self.id, "text": self.text, "logprob": self.log_prob} | special


@dataclass
class Sequence:
    """Generated tokens, with a cursor for a formatter that streams them."""

    tokens: list[Token] = field(default_factory=list)
    top_tokens: list[list[Token]] = field(default_factory=list)
    cumulative_log_prob: float = 0.0
    finish_reason: str | None = None
    stop_reason: str | None = None
    tool_reader: Any = field(default=None, init=False, repr=False, compare=False)  # of a chat that streams
    _is_complete: bool = field(default=False, init=False)
    tokens_read: int = field(default=0, init=False)
    _top_tokens_read: int = field(default=0, init=False)

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    def set_next_token(self, token: Token, is_last_token: bool = False) -> None:
        self.tokens.append(token)
        self._is_complete = is_last_token

    def has_next_token(self) -> bool:
        return self.tokens_read < len(self.tokens)

    def get_next_token(self) -> tuple[Token | None, int, bool, bool]:
        """Advance the cursor, and return the token, its index, and whether it is the first and the last."""
        if not self.has_next_token():
            return None, 0, False, False
        index = self.tokens_read
        self.tokens_read += 1
        return self.tokens[index], index, index == 0, self._is_complete and not self.has_next_token()

    def get_last_token(self) -> Token | None:
        return self.tokens[-1] if self._is_complete else None

    def set_next_top_tokens(self, top_tokens: list[Token]) -> None:
        self.top_tokens.append(top_tokens)

    def has_next_top_tokens(self) -> bool:
        return self._top_tokens_read < len(self.top_tokens)

    def get_next_top_tokens(self) -> list[Token] | None:
        if not self.has_next_top_tokens():
            return None
        self._top_tokens_read += 1
        return self.top_tokens[self._top_tokens_read - 1]


@dataclass
class RequestInput:
    request_id: int | None = None
    client_request_id: str | None = None
    output_formatter: Callable[..., Any] | str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    server_parameters: dict[str, Any] = field(default_factory=dict)
    tgi_compat: bool = False
    is_chat: bool = field(default=False, kw_only=True)
    tenant: str = field(default="", kw_only=True)
    model_name: str = field(default="lmi", kw_only=True)  # for replies in OpenAI's shape
    chat: Any = field(default=None, kw_only=True, repr=False)  # with its prompt, if our engine is to answer it
    tool_use: Any = field(default=None, kw_only=True, repr=False)  # how to read the calls and the thought
    images: list[Any] = field(default_factory=list, kw_only=True, repr=False)  # of a chat


@dataclass
class TextInput(RequestInput):
    input_text: Any = None
    adapters: Any = None
    tokenizer: Any = None


@dataclass
class RequestOutput:
    request_id: int | None
    input: Any
    finished: bool = False
    created: int = field(default_factory=lambda: int(time.time()), init=False)


@dataclass
class TextGenerationOutput(RequestOutput):
    sequences: dict[int, Sequence] = field(default_factory=lambda: {0: Sequence()})
    best_sequence_index: int = 0
    prompt_tokens_details: list[Token] = field(default_factory=list)
    other_sequences_indices: list[int] = field(default_factory=list)
    prompt_token_count: int | None = field(default=None, init=False)

    def count_prompt_tokens(self) -> int:
        """Our engine knows the count. Another backend lists the prompt's tokens, or else may have a tokenizer."""
        if self.prompt_token_count is None and self.prompt_tokens_details:
            return len(self.prompt_tokens_details)
        if self.prompt_token_count is None:
            tokenizer = getattr(self.input, "tokenizer", None)
            self.prompt_token_count = len(tokenizer.encode(self.input.input_text)) if tokenizer else 0
        return self.prompt_token_count

    def set_next_token(
        self, token: Token, sequence_index: int = 0, is_last_token: bool = False, finish_reason: str | None = None
    ) -> None:
        token.request_id = self.request_id
        self.sequences.setdefault(sequence_index, Sequence()).set_next_token(token, is_last_token)
        if finish_reason:
            self.set_finish_reason(finish_reason, sequence_index)

    def set_next_top_tokens(self, top_tokens: list[Token], sequence_index: int = 0) -> None:
        self.sequences.setdefault(sequence_index, Sequence()).set_next_top_tokens(top_tokens)

    def set_best_sequence_index(self, sequence_index: int) -> None:
        self.best_sequence_index = sequence_index

    def set_finish_reason(self, finish_reason: str, sequence_index: int = 0) -> None:
        self.sequences[sequence_index].finish_reason = finish_reason

    def get_tokens_as_dict(self, sequence_index: int = 0) -> list[dict[str, Any]]:
        return self._as_dicts(self.sequences[sequence_index].tokens)

    def get_top_tokens_as_dict(self, sequence_index: int = 0) -> list[list[dict[str, Any]]]:
        return [self._as_dicts(tokens) for tokens in self.sequences[sequence_index].top_tokens]

    def get_prompt_tokens_as_dict(self) -> list[dict[str, Any]]:
        return self._as_dicts(self.prompt_tokens_details)

    def _as_dicts(self, tokens: list[Token]) -> list[dict[str, Any]]:
        return [token.as_tgi_dict() if self.input.tgi_compat else token.as_dict() for token in tokens]
