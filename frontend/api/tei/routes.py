"""TEI's own routes, and its side of the shared paths."""

import operator
from array import array
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from starlette.responses import Response, StreamingResponse

from frontend.api.encoding import (
    Encoding,
    EncodingResponse,
    Entry,
    Rows,
    count_characters,
    map_in_slices,
    render_text,
    render_vectors,
    to_scores,
)
from frontend.api.tei import schema
from frontend.api.tei.errors import TEI
from frontend.api.tgi.errors import COMPUTE_TYPE
from frontend.api.typed_request import ENCODERS, ApiCall, typed_route
from frontend.failures import WrongKind
from frontend.http.framing import JSON_HEADERS, dump, dump_each, json_array
from protocol.errors import InvalidRequest
from protocol.tokenizer.tokenizer import Span, Tokenizer
from protocol.wire.encoder_info import EncoderInfo, Source


async def embed(call: ApiCall) -> Response:
    encoder, body = call.encoder("embedding"), await call.parse(schema.Embed)
    _check_batch(info := encoder.info, "inputs", body.inputs)
    encoding = Encoding(call.request, call.model, encoder, body.dimensions, body.normalize)
    await encoding.submit("inputs", body.inputs, body.cut(info), info.prompt_named(body.prompt_name))
    return _respond(encoding, body.inputs, render_vectors)


async def embed_all(call: ApiCall) -> Response:
    encoder, body = call.encoder("embedding"), await call.parse(schema.EmbedAll)
    if not encoder.info.token_width:
        raise WrongKind(f"The handler of {call.model.name} gives no vectors of tokens")
    _check_batch(info := encoder.info, "inputs", body.inputs)
    encoding = Encoding(call.request, call.model, encoder, pools=False)
    await encoding.submit("inputs", body.inputs, body.cut(info), info.prompt_named(body.prompt_name))

    def render(rows: Rows) -> Iterator[bytes]:
        return json_array(render_vectors(islice(rows, length)) for length in encoding.lengths)

    return _respond(encoding, body.inputs, render)


async def similarity(call: ApiCall) -> Response:
    encoder, body = call.encoder("embedding"), await call.parse(schema.Similarity)
    _check_batch(info := encoder.info, "inputs.sentences", body.inputs.sentences)
    texts, asked = [body.inputs.source_sentence, *body.inputs.sentences], body.parameters
    encoding = Encoding(call.request, call.model, encoder, normalize=True)
    await encoding.submit("inputs", texts, asked.cut(info), info.prompt_named(asked.prompt_name))

    def render(rows: Rows) -> Iterator[bytes]:
        source = next(rows)
        return json_array(dump(sum(map(operator.mul, source, row))) for row in rows)

    return _respond(encoding, texts, render)


async def rerank(call: ApiCall) -> Response:
    encoder, body = call.encoder("reranker"), await call.parse(schema.Rerank)
    _check_batch(encoder.info, "texts", body.texts)
    pairs = [(body.query, text) for text in body.texts]
    encoding = Encoding(call.request, call.model, encoder)
    await encoding.submit("texts" if body.query else "query", pairs, body.cut(encoder.info))

    def render_rank(index: int, logit: float) -> Iterator[bytes]:
        yield b'{"index":%d,"score":%s' % (index, dump(logit if body.raw_scores else to_scores([logit])[0]))
        if body.return_text:
            yield b',"text":'
            yield from render_text(body.texts[index])
        yield b"}"

    def render(rows: Rows) -> Iterator[bytes]:
        ranks = sorted(enumerate(row[0] for row in rows), key=lambda rank: -rank[1])
        return json_array(render_rank(index, logit) for index, logit in ranks)

    return _respond(encoding, pairs, render)


async def predict(call: ApiCall, always_nests: bool = False) -> Response:
    encoder = call.encoder("classifier", "reranker")
    # First, since checking half a million lists would hold the GIL for long.
    if isinstance(given := call.fields.get("inputs"), list) and given and isinstance(given[0], list):
        _check_batch(encoder.info, "inputs", given)
    body = await call.parse(schema.Predict)
    _check_batch(encoder.info, "inputs", sources := body.sources())
    encoding = Encoding(call.request, call.model, encoder)
    await encoding.submit("inputs", sources, body.cut(encoder.info))

    def render_row(logits: "array[float]") -> bytes:
        scored = zip(logits if body.raw_scores else to_scores(logits), encoder.info.labels, strict=True)
        return dump([{"score": score, "label": label} for score, label in sorted(scored, key=lambda pair: -pair[0])])

    def render(rows: Rows) -> Iterator[bytes]:
        return json_array(map(render_row, rows)) if body.is_batch or always_nests else map(render_row, rows)

    return _respond(encoding, sources, render)


async def tokenize(call: ApiCall) -> Response:
    info, body = call.encoder().info, await call.parse(schema.TokenizeTexts)
    _check_batch(info, "inputs", body.inputs)
    prompt = info.prompt_named(body.prompt_name)
    for text in body.inputs:
        info.check_length("inputs", len(text))
    return await _render_each(call, partial(_render_spans, prompt, body.add_special_tokens), body.inputs)


def _render_spans(prompt: str, add_special_tokens: bool, tokenizer: Tokenizer, text: str) -> bytes:
    def render(span: Span) -> dict[str, Any]:
        place = {"start": None, "stop": None} if span.is_added else {"start": span.start, "stop": span.stop}
        return {"id": span.id, "text": span.text, "special": span.is_added} | place

    return dump_each(map(render, tokenizer.spans(prompt + text, add_special_tokens)))


async def decode(call: ApiCall) -> Response:
    info, body = call.encoder().info, await call.parse(schema.Decode)
    _check_batch(info, "ids", body.ids)
    if (longest := max(map(len, body.ids))) > info.max_characters:
        raise InvalidRequest("ids", f"has {longest} tokens; the limit is {info.max_characters}")
    return await _render_each(call, partial(_render_text, info, body.skip_special_tokens), body.ids)


def _render_text(info: EncoderInfo, skip_special_tokens: bool, tokenizer: Tokenizer, ids: list[int]) -> bytes:
    info.check_ids("ids", ids)
    skipped = tokenizer.special_ids if skip_special_tokens else ()
    return dump(tokenizer.decode_long([token for token in ids if token not in skipped]))


async def _render_each(
    call: ApiCall, render: Callable[[Tokenizer, Entry], bytes], sources: Sequence[Entry]
) -> Response:
    """An array. A long one is sent in its parts, and never copied whole."""
    parts = [b",".join(some) async for some in map_in_slices(call.request, call.encoder(), render, sources)]
    if len(parts) == 1:
        return Response(b"[%s]" % parts[0], headers=JSON_HEADERS)

    async def stream() -> AsyncIterator[bytes]:
        for part in json_array(parts):
            yield part

    return StreamingResponse(stream(), headers=JSON_HEADERS)


def describe(call: ApiCall) -> dict[str, Any]:
    info = call.encoder().info
    labels = {"id2label": dict(enumerate(info.labels)), "label2id": {label: at for at, label in enumerate(info.labels)}}
    pooling = {"pooling": info.pooling.replace("lasttoken", "last_token")}
    return {
        "model_dtype": "float32",
        "served_model_name": call.model.aliases[0],
        "model_type": {info.kind: pooling if info.kind == "embedding" else labels},
        "max_input_length": info.max_model_len,
        "max_batch_tokens": info.max_batch_tokens,
        "max_batch_requests": None,
        "max_client_batch_size": info.max_client_batch_size,
        "auto_truncate": info.auto_truncate,
        "tokenization_workers": call.encoder().tokenizers.pool_size,
    }


_route = partial(typed_route, TEI)
Predictions = list[schema.Prediction] | list[list[schema.Prediction]]
ROUTES = [
    _route("/embed", embed, ["embedding"], "Embed texts", schema.Embed, list[list[float]]),
    _route("/embed_all", embed_all, ["embedding"], "Embed each token", schema.EmbedAll, list[list[list[float]]]),
    _route("/decode", decode, ENCODERS, "Turn token ids into texts", schema.Decode, list[str]),
    _route("/similarity", similarity, ["embedding"], "Compare sentences with one", schema.Similarity, list[float]),
    _route("/predict", predict, ["classifier", "reranker"], "Classify texts or pairs", schema.Predict, Predictions),
]


def _check_batch(info: EncoderInfo, field: str, batch: Sequence[object]) -> None:
    if not batch:
        raise InvalidRequest(field, "must not be empty", "empty")
    if len(batch) > info.max_client_batch_size:
        raise InvalidRequest(
            field, f"has {len(batch)} entries; the limit is {info.max_client_batch_size} (option.max_client_batch_size)"
        )


def _respond(encoding: Encoding, sources: Sequence[Source], render: Callable[[Rows], Iterable[bytes]]) -> Response:
    response = EncodingResponse(encoding, render)
    response.extra_headers = COMPUTE_TYPE | {"x-compute-characters": str(sum(map(count_characters, sources)))}
    return response
