"""`/v1/embeddings`, which TEI also has at `/embeddings`."""

import base64
from array import array
from collections.abc import Iterator
from typing import Literal

from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response

from frontend.api.encoding import Encoding, EncodingResponse, Rows, Sources
from frontend.api.openai.errors import OPENAI
from frontend.api.openai.shapes import EmbeddingList
from frontend.api.typed_request import ApiCall, typed_route
from frontend.http.framing import dump, json_array
from protocol.json.schema import Schema
from protocol.wire.encoding import MAX_INPUTS


class Embeddings(Schema):
    model: str | None = None
    input: Sources = Field(max_length=MAX_INPUTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


async def embed(call: ApiCall) -> Response:
    encoder, body = call.encoder("embedding"), await call.parse(Embeddings)
    encoding = Encoding(call.request, call.model, encoder, body.dimensions, normalize=True)
    await encoding.submit("input", body.input, encoder.info.cut())
    name, is_base64 = call.model.aliases[0], body.encoding_format == "base64"

    def render_row(index: int, row: "array[float]") -> bytes:
        vector = b'"%s"' % base64.b64encode(row) if is_base64 else to_json(row.tolist())
        return b'{"object":"embedding","index":%d,"embedding":%s}' % (index, vector)

    def render(rows: Rows) -> Iterator[bytes]:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(encoding.lengths))
        yield b'{"object":"list","model":%s,"usage":%s,"data":' % (dump(name), dump(usage))
        yield from json_array(render_row(index, row) for index, row in enumerate(rows))
        yield b"}"

    return EncodingResponse(encoding, render)


ROUTES = [
    typed_route(OPENAI, path, embed, ["embedding"], "Embed texts", Embeddings, EmbeddingList)
    for path in ("/v1/embeddings", "/embeddings")
]
