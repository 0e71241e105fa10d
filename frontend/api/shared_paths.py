"""`POST /`, `/tokenize`, `/rerank` and `/info`, where the body and the kind of model decide which dialect is spoken."""

import re
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from frontend.api import cohere
from frontend.api.openai import shapes as openai_shapes
from frontend.api.openai import tokens as openai
from frontend.api.openai.errors import OPENAI, OpenAiError
from frontend.api.tei import routes as tei
from frontend.api.tei import schema as tei_schema
from frontend.api.tei.errors import TEI, TeiError
from frontend.api.tei.schema import RankedText
from frontend.api.tgi import routes as tgi
from frontend.api.tgi import shapes as tgi_shapes
from frontend.api.tgi.errors import TGI, TgiError
from frontend.api.tgi.schema import Generate
from frontend.api.typed_request import ANY_KIND, ENCODERS, ApiCall, Kinds, find_model_without_body, typed_route
from frontend.http.framing import json_response
from frontend.http.operation import Operation
from protocol import RELEASE
from protocol.wire.messages import MODEL_FOLDER


def _kinds_for(fields: dict[str, Any]) -> Kinds:
    """Hugging Face's client sends every task to `/`, and always has `parameters` when it wants text."""
    if "query" in fields:
        return "reranker", *ANY_KIND
    wants_text = isinstance(fields.get("inputs"), str) and fields.keys() & {"parameters", "stream"}
    return ANY_KIND if wants_text else (*ENCODERS, "generator")


async def _root(call: ApiCall) -> Response:
    if call.model.text:
        return await tgi.generate(call)
    call.request.state.dialect = TEI
    if call.model.kind == "embedding":
        return await (tei.similarity if isinstance(call.fields.get("inputs"), dict) else tei.embed)(call)
    return await (tei.rerank(call) if "query" in call.fields else tei.predict(call, always_nests=True))


async def _tokenize(call: ApiCall) -> Response:
    if any(call.fields.get(name) is not None for name in ("prompt", "messages")):
        call.request.state.dialect = OPENAI
        return await openai.tokenize(call)
    call.request.state.dialect = TGI if call.model.text else TEI
    return await (tgi.tokenize if call.model.text else tei.tokenize)(call)


async def _rerank(call: ApiCall) -> Response:
    if call.fields.get("documents") is None or call.fields.get("texts") is not None:
        return await tei.rerank(call)
    call.request.state.dialect = cohere.COHERE
    return await cohere.rerank(call)


async def _info(request: Request) -> Response:
    call = await find_model_without_body(request, ANY_KIND)
    pool = call.model.ready_pool()
    snapshot = re.search(
        r"/snapshots/([0-9a-f]{40})(?:/|$)", pool.ready.properties.get(MODEL_FOLDER, "") if pool.ready else ""
    )
    slots = sum(replica.batcher.capacity for replica in pool.replicas if replica.batcher)
    common = {
        "model_id": pool.dispatcher.options.model_id or call.model.name,
        "model_sha": snapshot and snapshot[1],
        "max_concurrent_requests": pool.settings.job_queue_size + slots,
        "version": RELEASE,
        "sha": None,
        "docker_label": None,
    }
    return json_response(common | (tgi.describe if call.model.text else tei.describe)(call))


_SHARED = TGI._replace(error_shape=TgiError | TeiError | OpenAiError)
_AnyTask = Generate | tei_schema.Embed | tei_schema.Similarity | tei_schema.Rerank | tei_schema.Predict
_AnyResult = list[tgi_shapes.GenerateReply] | list[list[float]] | list[float] | list[RankedText] | tei.Predictions
_AnyText = Generate | tei_schema.TokenizeTexts | openai.TokenizePrompt
_AnyTokens = list[tgi_shapes.TokenSpan] | list[list[tei_schema.EncoderToken]] | openai_shapes.TokenList
_AnyInfo = tgi_shapes.GeneratorInfo | tei_schema.EncoderServerInfo
_RANKERS = TEI._replace(error_shape=TeiError | cohere.CohereError)
_AnyRerank, _AnyRanking = tei_schema.Rerank | cohere.RerankDocuments, list[RankedText] | cohere.Ranking
ROUTES = [
    typed_route(_RANKERS, "/rerank", _rerank, ["reranker"], "Rank texts for a query", _AnyRerank, _AnyRanking),
    typed_route(_SHARED, "/", _root, _kinds_for, "Do the model's task", _AnyTask, _AnyResult, tgi_shapes.StreamEvent),
    typed_route(_SHARED, "/tokenize", _tokenize, ANY_KIND, "Turn text into tokens", _AnyText, _AnyTokens),
    Operation(_SHARED, "GET", "/info", _info, "Describe the model and its limits", reply=_AnyInfo),
]
