"""TGI's replies, for the OpenAPI document."""

from typing import Literal

from frontend.http.framing import ReplySchema


class PrefillToken(ReplySchema):
    id: int
    text: str
    logprob: float | None


class GeneratedToken(PrefillToken):
    special: bool


class _Ending(ReplySchema):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None


class _SequenceDetails(_Ending):
    prefill: list[PrefillToken]
    tokens: list[GeneratedToken]
    top_tokens: list[list[GeneratedToken]] | None = None


class BestOfSequence(_SequenceDetails):
    generated_text: str


class Details(_SequenceDetails):
    best_of_sequences: list[BestOfSequence] | None = None


class GenerateReply(ReplySchema):
    generated_text: str
    details: Details | None = None


class StreamDetails(_Ending):
    input_length: int


class StreamEvent(ReplySchema):
    index: int
    token: GeneratedToken
    top_tokens: list[GeneratedToken] | None = None
    generated_text: str | None
    details: StreamDetails | None


class TokenSpan(ReplySchema):
    id: int
    text: str
    start: int
    stop: int


class ServerInfo(ReplySchema):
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
