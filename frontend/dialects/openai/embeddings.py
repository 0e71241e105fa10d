"""`/v1/embeddings`."""

import base64
from array import array
from typing import Literal

from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response

from frontend.dialects.encoding import EncodingResponse, Sources, count_tokens, submit_encoding
from frontend.dialects.framing import dump
from frontend.dialects.openai.shapes import EmbeddingList
from frontend.dialects.openai.wire import OPENAI
from frontend.dialects.typed_call import Call, typed_endpoint
from frontend.operation import Operation
from protocol.encoding import MAX_INPUTS
from protocol.schema import Schema


class Embeddings(Schema):
    model: str | None = None
    input: Sources = Field(max_length=MAX_INPUTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


async def embed(call: Call) -> Response:
    info, body = call.encoder("embedding").info, await call.parse(Embeddings)
    jobs = await submit_encoding(call, "input", body.input, info.cut(), "", body.dimensions, normalize=True)

    def render_row(row: "array[float]") -> bytes:
        return b'"%s"' % base64.b64encode(row) if body.encoding_format == "base64" else to_json(row.tolist())

    def render_all(rows: list[bytes]) -> bytes:
        data = b",".join(b'{"object":"embedding","index":%d,"embedding":%s}' % entry for entry in enumerate(rows))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), count_tokens(jobs))
        return b'{"object":"list","model":%s,"usage":%s,"data":[%s]}' % (dump(call.model.aliases[0]), dump(usage), data)

    return EncodingResponse(call, jobs, render_row, render_all, body.dimensions)


ROUTES = [
    Operation(
        OPENAI,
        "POST",
        "/v1/embeddings",
        typed_endpoint(embed, ["embedding"]),
        "Embed texts",
        body=Embeddings,
        reply=EmbeddingList,
    )
]
