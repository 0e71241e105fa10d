"""`/embed`, `/rerank`, `/predict` and `/similarity`, and TEI's side of the shared paths."""

import math
import operator
from array import array
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from frontend.dialects.encoding import EncodingResponse, submit_encoding
from frontend.dialects.framing import JSON_HEADERS, dump, dump_each
from frontend.dialects.tei import schema
from frontend.dialects.tei.wire import TEI
from frontend.dialects.tgi.wire import COMPUTE_TYPE
from frontend.dialects.typed_call import Call, Kinds, typed_endpoint
from frontend.operation import Operation
from protocol.encoder_info import EncoderInfo, Source
from protocol.errors import InvalidRequest
from protocol.text.tokenizer import Span, Tokenizer


async def embed(call: Call) -> Response:
    info, body = call.encoder("embedding").info, await call.parse(schema.Embed)
    _check_batch(info, "inputs", body.inputs)
    prompt = info.prompt_named(body.prompt_name)
    jobs = await submit_encoding(call, "inputs", body.inputs, body.cut(info), prompt, body.dimensions, body.normalize)
    response = EncodingResponse(
        call, jobs, lambda row: to_json(row.tolist()), lambda rows: b"[%s]" % b",".join(rows), body.dimensions
    )
    return _with_headers(response, body.inputs)


async def similarity(call: Call) -> Response:
    info, body = call.encoder("embedding").info, await call.parse(schema.Similarity)
    _check_batch(info, "inputs.sentences", body.inputs.sentences)
    texts, asked = [body.inputs.source_sentence, *body.inputs.sentences], body.parameters
    jobs = await submit_encoding(
        call, "inputs", texts, asked.cut(info), info.prompt_named(asked.prompt_name), normalize=True
    )

    def render(rows: list["array[float]"]) -> bytes:
        return dump([sum(map(operator.mul, rows[0], row)) for row in rows[1:]])

    return _with_headers(EncodingResponse(call, jobs, lambda row: row, render), texts)


async def rerank(call: Call) -> Response:
    info, body = call.encoder("reranker").info, await call.parse(schema.Rerank)
    _check_batch(info, "texts", body.texts)
    pairs = [(body.query, text) for text in body.texts]
    jobs = await submit_encoding(call, "texts" if body.query else "query", pairs, body.cut(info))

    def render(logits: list[float]) -> bytes:
        ranks = [
            {"index": index, "score": logits[index] if body.raw_scores else _scores([logits[index]])[0]}
            | ({"text": body.texts[index]} if body.return_text else {})
            for index in sorted(range(len(logits)), key=lambda index: -logits[index])
        ]
        return dump(ranks)

    return _with_headers(EncodingResponse(call, jobs, lambda row: row[0], render), pairs)


async def predict(call: Call, always_nests: bool = False) -> Response:
    info, body = call.encoder("classifier", "reranker").info, await call.parse(schema.Predict)
    _check_batch(info, "inputs", sources := body.sources())
    jobs = await submit_encoding(call, "inputs", sources, body.cut(info))

    def render_row(logits: "array[float]") -> list[dict[str, Any]]:
        scored = zip(logits if body.raw_scores else _scores(logits), info.labels, strict=True)
        return [{"score": score, "label": label} for score, label in sorted(scored, key=lambda pair: -pair[0])]

    response = EncodingResponse(
        call, jobs, render_row, lambda rows: dump(rows if body.is_batch or always_nests else rows[0])
    )
    return _with_headers(response, sources)


async def tokenize(call: Call) -> Response:
    (info, tokenizers), body = call.encoder(), await call.parse(schema.TokenizeTexts)
    _check_batch(info, "inputs", body.inputs)
    prompt = info.prompt_named(body.prompt_name)
    for text in body.inputs:
        info.check_length("inputs", len(text))
    render = partial(_render_spans, prompt, body.inputs, body.add_special_tokens)
    return Response(await tokenizers.run(call.request.state.body_bytes, render), headers=JSON_HEADERS)


def _render_spans(prompt: str, texts: list[str], add_special_tokens: bool, tokenizer: Tokenizer) -> bytes:
    def render(span: Span) -> dict[str, Any]:
        place = {"start": None, "stop": None} if span.is_added else {"start": span.start, "stop": span.stop}
        return {"id": span.id, "text": span.text, "special": span.is_added} | place

    each_text = (tokenizer.spans(prompt + text, add_special_tokens) for text in texts)
    return b"[%s]" % b",".join(dump_each(map(render, spans)) for spans in each_text)


def describe(call: Call) -> dict[str, Any]:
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


def _route(
    path: str, serve: Callable[[Call], Awaitable[Response]], kinds: Kinds, summary: str, body: Any, reply: Any
) -> Operation:
    return Operation(TEI, "POST", path, typed_endpoint(serve, kinds), summary, body=body, reply=reply)


Predictions = list[schema.Prediction] | list[list[schema.Prediction]]
ROUTES = [
    _route("/embed", embed, ["embedding"], "Embed texts", schema.Embed, list[list[float]]),
    _route("/similarity", similarity, ["embedding"], "Compare sentences with one", schema.Similarity, list[float]),
    _route("/rerank", rerank, ["reranker"], "Rank texts for a query", schema.Rerank, list[schema.Rank]),
    _route("/predict", predict, ["classifier", "reranker"], "Classify texts or pairs", schema.Predict, Predictions),
]


def _check_batch(info: EncoderInfo, field: str, batch: Sequence[object]) -> None:
    if not batch:
        raise InvalidRequest(field, "must not be empty", "empty")
    if len(batch) > info.max_client_batch_size:
        raise InvalidRequest(
            field, f"has {len(batch)} entries; the limit is {info.max_client_batch_size} (option.max_client_batch_size)"
        )


def _scores(logits: Sequence[float]) -> list[float]:
    """Softmax. The sigmoid of a lone logit is its softmax against zero."""
    rivals = [*logits, 0.0] if len(logits) == 1 else logits
    peak = max(rivals)
    total = sum(math.exp(logit - peak) for logit in rivals)
    return [math.exp(logit - peak) / total for logit in logits]


def _with_headers(response: EncodingResponse, sources: Sequence[Source]) -> Response:
    characters = sum(sum(map(len, source)) if isinstance(source, tuple) else len(source) for source in sources)
    response.extra_headers = COMPUTE_TYPE | {"x-compute-characters": str(characters)}
    return response
