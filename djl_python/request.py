"""A request inside a rolling batch: tokens go in, formatted text comes out."""

from typing import Any

from djl_python.output_formatter import JSON, get_output_formatter
from djl_python.request_io import RequestInput, TextGenerationOutput, Token

_NOT_FOR_THE_BACKEND = "stream", "stream_options", "details", "output_formatter"


class Request:
    def __init__(self, request_input: RequestInput) -> None:
        self.id = request_input.request_id
        self.request_input = request_input
        self.request_output = TextGenerationOutput(self.id, request_input)
        self.input_text: Any = getattr(request_input, "input_text", None)
        self.adapter: Any = getattr(request_input, "adapters", None)
        given = request_input.parameters | request_input.server_parameters
        self.parameters = {key: value for key, value in given.items() if key not in _NOT_FOR_THE_BACKEND}
        self.last_token = False
        self.error_message: str | None = None
        self.error_code: int | None = None

        stream = bool(request_input.parameters.get("stream"))
        self._formatter, self._content_type = get_output_formatter(
            request_input.output_formatter, stream, request_input.tgi_compat
        )
        self.is_streamed = self._content_type != JSON if self._content_type else stream
        self._text = ""
        self._formatted = 0, False  # the token count and `finished` when the formatter last ran

    def set_next_token(
        self, next_token: Token | str, last_token: bool = False, finish_reason: str | None = None
    ) -> None:
        token = Token(-1, next_token) if isinstance(next_token, str) else next_token
        self.request_output.set_next_token(token, 0, last_token, finish_reason)
        self.last_token = self.request_output.finished = last_token

    def get_next_token(self) -> str:
        """The formatted text of the tokens set since `reset_next_token`."""
        output = self.request_output
        state = self.count_tokens(), output.finished
        while state != self._formatted:
            sequence = output.sequences[output.best_sequence_index]
            read_before = sequence.tokens_read
            text = self._formatter(output)
            if not isinstance(text, str | None):
                raise TypeError(f"An output formatter must return a string, not {type(text).__name__}")
            self._text += text or ""
            # A formatter that takes one token in each call runs until it has them all.
            if sequence.tokens_read == read_before or not sequence.has_next_token():
                self._formatted = state
        return self._text

    def reset_next_token(self) -> None:
        self._text = ""

    def count_tokens(self) -> int:
        return sum(len(sequence.tokens) for sequence in self.request_output.sequences.values())

    def is_last_token(self) -> bool:
        return self.last_token or self.request_output.finished

    def get_content_type(self) -> str | None:
        return self._content_type

    def get_client_request_id(self) -> str | None:
        return self.request_input.client_request_id

    def get_error_message(self) -> str | None:
        return self.error_message

    def set_error_message(self, error_message: str) -> None:
        self.error_message = error_message

    def get_error_code(self) -> int | None:
        return self.error_code

    def set_error_code(self, code: int) -> None:
        self.error_code = code
