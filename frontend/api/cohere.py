"""Reranking in the shape of Cohere's and Jina's APIs. One reply has the keys of both."""

import uuid
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from pydantic import Field, PositiveInt
from starlette.responses import Response

from frontend.api.encoding import Encoding, EncodingResponse, Rows, map_in_slices, render_text, to_scores
from frontend.api.typed_request import ApiCall, typed_route
from frontend.failures import Failure
from frontend.http.framing import ReplySchema, dump, json_array
from frontend.http.operation import Dialect
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.encoding import MAX_INPUTS


class CohereError(ReplySchema):
    message: str
    detail: str  # Jina's name for it


def _render_error(failure: Failure, _: object) -> tuple[int, dict[str, str]]:
    return failure.status, {"message": failure.message, "detail": failure.message}


COHERE = Dialect("Cohere", CohereError, _render_error)


class RerankDocuments(Schema):
    model: str | None = None
    query: str = Field(min_length=1)
    documents: list[str | dict[str, Any]] = Field(max_length=MAX_INPUTS, fail_fast=True)
    top_n: PositiveInt | None = None
    return_documents: bool | None = None
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64, fail_fast=True)
    max_tokens_per_doc: PositiveInt | None = None

    def texts(self) -> list[str]:
        def text_of(index: int, document: str | dict[str, Any]) -> str:
            values = [document] if isinstance(document, str) else list(map(document.get, self.rank_fields))
            if not (texts := [value for value in values if isinstance(value, str)]):
                raise InvalidRequest(f"documents.{index}", "must be a string, or an object with text or rank_fields")
            return "\n".join(texts)

        return [text_of(*each) for each in enumerate(self.documents)]


class RankedDocument(ReplySchema):
    index: int
    relevance_score: float
    document: dict[str, str] | None = None


class Ranking(ReplySchema):
    id: str
    model: str
    results: list[RankedDocument]
    usage: dict[str, int]
    meta: dict[str, dict[str, int]]


async def rerank(call: ApiCall, returns_documents: bool = True) -> Response:
    encoder, body = call.encoder("reranker"), await call.parse(RerankDocuments)
    kept = texts = await call.work(body.texts)
    if body.max_tokens_per_doc and body.max_tokens_per_doc < encoder.info.max_model_len:
        cut = partial(_cut, body.max_tokens_per_doc, encoder.info.max_characters)
        kept = [text async for some in map_in_slices(call.request, encoder, cut, texts) for text in some]
    encoding = Encoding(call.request, call.model, encoder)
    shows_texts = returns_documents if body.return_documents is None else body.return_documents

    def render_result(index: int, logit: float) -> Iterator[bytes]:
        yield b'{"index":%d,"relevance_score":%s' % (index, dump(to_scores([logit])[0]))
        if shows_texts:
            yield from chain([b',"document":{"text":'], render_text(texts[index]), [b"}"])
        yield b"}"

    def render(rows: Rows) -> Iterator[bytes]:
        ranks, tokens = sorted(enumerate(row[0] for row in rows), key=lambda rank: -rank[1]), sum(encoding.lengths)
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": call.model_name, "usage": {"total_tokens": tokens}}
        yield dump(head | {"meta": {"tokens": {"input_tokens": tokens}}})[:-1] + b',"results":'
        yield from json_array(render_result(*rank) for rank in ranks[: body.top_n])
        yield b"}"

    if not texts:
        return Response(b"".join(render(iter(()))), media_type="application/json")
    # An empty chunk among a search's candidates still needs its score.
    await encoding.submit("documents", [(body.query, text or " ") for text in kept], "right")
    return EncodingResponse(encoding, render)


def _cut(tokens: int, characters: int, tokenizer: Tokenizer, text: str) -> str:
    spans = tokenizer.spans(text := text[:characters], add_special_tokens=False)
    return text.encode()[: spans[tokens - 1].stop].decode() if len(spans) > tokens else text


ROUTES = [
    typed_route(COHERE, path, serve, ["reranker"], "Rank documents for a query", RerankDocuments, Ranking)
    for path, serve in (("/v1/rerank", rerank), ("/v2/rerank", partial(rerank, returns_documents=False)))
]
