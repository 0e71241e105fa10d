"""`/generate` and `/generate_stream`, and TGI's side of the shared paths."""

from functools import partial
from typing import Any

from starlette.responses import Response

from frontend.api.openai.schema import MAX_PROMPTS
from frontend.api.tgi import shapes
from frontend.api.tgi.errors import TGI
from frontend.api.tgi.replies import GenerateResponse
from frontend.api.tgi.schema import Generate
from frontend.api.typed_request import GENERATORS, ApiCall, typed_route
from frontend.http.framing import JSON_HEADERS, dump_each
from frontend.http.state import record_of
from protocol.tokenizer.tokenizer import Tokenizer


async def generate(call: ApiCall, stream: bool | None = None) -> Response:
    """`stream` is None on `/`, the only route on which the body decides."""
    info, tokenizers = call.generator.info, call.generator.tokenizers
    body = await call.parse(Generate)
    body.stream = body.stream if stream is None else stream
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = stream is None
    body.check(info, [*call.model.aliases, *(adapter.name for adapter in call.model.adapters)])
    text, images = await call.work(lambda: body.read_inputs(info))
    ids = await tokenizers.encode_async(text)
    typed = await call.work(lambda: body.to_generation_request(ids, images, info))
    (job,) = call.submit([await call.work(lambda: call.make_job(typed, waits_indefinitely=True))])
    return GenerateResponse(job, body, typed, tokenizers.special_ids, record_of(call.request).began_at, stream is None)


async def tokenize(call: ApiCall) -> Response:
    text = (await call.parse(Generate)).inputs
    call.generator.info.check_text("inputs", text)
    return Response(await call.generator.tokenizers.run(len(text), partial(_render_spans, text)), headers=JSON_HEADERS)


def _render_spans(text: str, tokenizer: Tokenizer) -> bytes:
    return dump_each(
        {"id": span.id, "text": "" if span.is_added else span.text, "start": span.start, "stop": span.stop}
        for span in tokenizer.spans(text)
    )


def describe(call: ApiCall) -> dict[str, Any]:
    info = call.generator.info
    return {
        "model_pipeline_tag": "text-generation",
        "max_best_of": info.max_n,
        "max_stop_sequences": info.max_stop_sequences,
        "max_input_tokens": info.max_input_tokens,
        "max_total_tokens": info.max_model_len,
        "validation_workers": call.generator.tokenizers.pool_size,
        "max_client_batch_size": MAX_PROMPTS,
        "router": "rollserve",
    }


_whole, _streamed = partial(generate, stream=False), partial(generate, stream=True)
ROUTES = [
    typed_route(TGI, "/generate", _whole, GENERATORS, "Generate text", Generate, shapes.GenerateReply),
    typed_route(TGI, "/generate_stream", _streamed, GENERATORS, "Stream tokens", Generate, None, shapes.StreamEvent),
]
