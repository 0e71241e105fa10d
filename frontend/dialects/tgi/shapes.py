"""TGI's replies, for the OpenAPI document."""

from typing import Literal

from frontend.dialects.framing import Shape


class PrefillToken(Shape):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class _Ending(Shape):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None


class _Answer(_Ending):
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None


class BestOfSequence(_Answer):
    generated_text: str


class Details(_Answer):
    best_of_sequences: list[BestOfSequence] | None = None


class GenerateReply(Shape):
    generated_text: str
    details: Details | None = None


class StreamDetails(_Ending):
    input_length: int


class StreamEvent(Shape):
    index: int
    token: Token
    top_tokens: list[Token] | None = None
    generated_text: str | None
    details: StreamDetails | None


class TokenSpan(Shape):
    id: int
    text: str
    start: int
    stop: int


class ServerInfo(Shape):
    model_id: str
    model_sha: str | None
    max_concurrent_requests: int
    max_client_batch_size: int
    version: str
    sha: None
    docker_label: None


class GeneratorInfo(ServerInfo):
    model_pipeline_tag: Literal["text-generation"]
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    router: str
