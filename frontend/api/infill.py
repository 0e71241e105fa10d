"""llama.cpp's `/infill`, which editors' plugins call."""

import time
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt
from starlette.responses import Response

from frontend.api.answering import AnswerResponse, AnswerWriter, Json
from frontend.api.openai.errors import OPENAI, error_body
from frontend.api.typed_request import GENERATORS, ApiCall, typed_route
from frontend.failures import Failure
from frontend.http import framing
from frontend.http.framing import ReplySchema
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerEvent, Delta
from protocol.chat.infill import Infill
from protocol.chat.options import GenerationOptions
from protocol.json.schema import Schema
from protocol.wire import generation
from protocol.wire.generation import UNLIMITED, TokenEvent, minus_one_is_unlimited

_MAX_FILES = 1000


class ExtraFile(Schema):
    filename: str = "other"
    text: str


class InfillRequest(GenerationOptions):
    clamps = True
    names: ClassVar = {"max_tokens": "n_predict"}

    model: str | None = None
    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = ""
    input_extra: list[ExtraFile] = Field([], max_length=_MAX_FILES, fail_fast=True)
    n: Annotated[int, Field(ge=1, le=1)] = 1
    best_of: None = None
    max_tokens: Annotated[NonNegativeInt, minus_one_is_unlimited] = Field(UNLIMITED, alias="n_predict")
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.8
    repeat_penalty: generation.RepetitionPenalty | None = None
    t_max_predict_ms: NonNegativeFloat = 0  # after this time from the first token, the next newline ends the answer


class InfillReply(ReplySchema):
    content: str
    stop: bool
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int


class _InfillWriter(AnswerWriter):
    def __init__(self, job: Job, body: InfillRequest) -> None:
        super().__init__(job, None, "")
        self._body = body

    def read(self, token: TokenEvent) -> Iterator[AnswerEvent]:
        if self.finish_reason:
            return iter(())
        elapsed = 1000 * (time.monotonic() - (self.job.first_token_at or 0))
        if not self._body.max_tokens:  # it only warms the cache
            token = token._replace(text="")
        elif 0 < self._body.t_max_predict_ms < elapsed and "\n" in token.text:
            token = token._replace(finish_reason="length")
            self.job.end()
        return super().read(token)

    def write(self, event: AnswerEvent) -> Iterator[bytes]:
        if isinstance(event, Delta):
            yield framing.event(self._reply(event.text))

    def write_sign_of_life(self) -> Iterator[bytes]:
        yield b":\n\n"

    def write_failure(self, failure: Failure) -> Iterator[bytes]:
        yield framing.event(error_body(failure))

    def whole(self) -> bytes:
        return framing.dump(self._reply(self.text_of("text")))

    def _reply(self, text: str) -> Json:
        counts = {"tokens_evaluated": self.job.input_tokens, "tokens_cached": self.job.cached_tokens}
        predicted = min(self.generated, self._body.max_tokens)
        return {"content": text, "stop": bool(self.finish_reason), "tokens_predicted": predicted, **counts}


async def infill(call: ApiCall) -> Response:
    body = await call.work(lambda: InfillRequest.read(call.fields, call.generator.info))
    body.repetition_penalty = body.repeat_penalty or body.repetition_penalty
    body.seed = None if body.seed == -1 else body.seed
    files = [(each.filename, each.text) for each in body.input_extra]
    job = await call.submit_text("input_prefix", Infill(body.input_prefix, body.input_suffix, body.prompt, files), body)
    return AnswerResponse(_InfillWriter(job, body), body.stream)


ROUTES = [typed_route(OPENAI, "/infill", infill, GENERATORS, "Fill in the middle", InfillRequest, *[InfillReply] * 2)]
