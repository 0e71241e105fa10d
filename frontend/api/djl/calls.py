"""Call a model as DJL Serving does. The body goes to the handler untouched, and its reply comes back the same way."""

import json

from starlette.requests import Request
from starlette.responses import Response

from frontend.api.djl.encoders import serve_in_parts
from frontend.api.djl.errors import error_body
from frontend.batching.affinity import name_prefixes
from frontend.failures import ClientError, Failure, ItemFailed
from frontend.http.bodies import parse_body, read_body, work_on_body
from frontend.http.forms import MAX_FIELDS, is_form, read_form
from frontend.http.job_response import JobResponse
from frontend.http.state import state_of
from frontend.jobs.job import Job
from frontend.models.model import ServedModel
from protocol.chat.conversation import Conversation
from protocol.chat.template.prompt import check_size
from protocol.errors import PARSE_FAILURE, InvalidRequest
from protocol.lmi import ADAPTER_HEADER
from protocol.wire import batch
from protocol.wire.messages import Content
from protocol.wire.model_info import ModelInfo

# Headers become the call's properties, so a client must not be able to send these.
_RESERVED_PROPERTIES = {
    batch.BATCH_SIZE,
    batch.RESET,
    batch.TYPED,
    batch.CANCELLED,
    batch.PAUSED,
    batch.TENANT,
    "input_formatter",
    "output_formatter",
}
_MODEL_FIELDS = "model_name", "model_version"
CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_SCREENED_BYTES = 2**20


async def read_content(request: Request) -> Content:
    """The query's fields, then the form's or else the body as `data`."""
    body = await read_body(request)
    content_type = request.headers.get("content-type", "")
    content = [("data", body)]
    if is_form(content_type, body):
        content = await work_on_body(request, lambda: read_form(content_type, body))
    if not request.scope["query_string"]:
        return content
    query = [(name, value.encode()) for name, value in request.query_params.multi_items()]
    # Handlers read the first `data`. It is the body's, unless there is no body.
    return [(name, value) for name, value in query if name != "data" or not body] + content


def read_model_fields(request: Request, content: Content) -> tuple[str | None, str | None]:
    fields = {name: value.decode(errors="replace") for name, value in reversed(content) if name in _MODEL_FIELDS}
    name, version = (fields.get(key) or request.headers.get(key) for key in _MODEL_FIELDS)
    return name, version


def read_properties(request: Request) -> dict[str, str]:
    """The headers, with SageMaker's custom attributes as headers of their own."""
    properties = dict(request.headers.items())
    if len(attributes := properties.get(CUSTOM_ATTRIBUTES, "").split(";", MAX_FIELDS)) > MAX_FIELDS:
        raise ClientError(f"The header {CUSTOM_ATTRIBUTES} has more than {MAX_FIELDS} attributes")
    for attribute in attributes:
        name, equals, value = attribute.partition("=")
        if equals:
            properties[name.strip()] = value.strip()
    return properties


async def invoke(request: Request, model: ServedModel, content: Content) -> Response:
    body = dict(content).get("data", b"")
    if len(body) > _SCREENED_BYTES and model.text and model.text.is_built_in and not model.text.has_formatters:
        with model.reserving():
            await _screen(request, body, model.text.info)
    properties = read_properties(request)
    if "handler" in properties and not state_of(request).settings.allow_request_handler_override:
        raise ClientError("The header 'handler' is refused unless ALLOW_REQUEST_HANDLER_OVERRIDE is true")
    properties = {name: value for name, value in properties.items() if name.lower() not in _RESERVED_PROPERTIES}
    job = Job(properties | own_properties(request), content)
    if model.encoder and model.encoder.is_built_in and "handler" not in properties:
        job.is_repeatable = True
        if response := await serve_in_parts(request, model, model.encoder, job.properties, content):
            return response
    if model.text:
        scope = job.properties.get(batch.TENANT), request.headers.get(ADAPTER_HEADER)
        job.adapter = scope[1] if scope[1] in model.ready_pool().adapters else None
        job.prefixes = name_prefixes(dict(content).get("data", b""), *scope)
    model.submit(job)
    return _HandlerResponse([job])


async def _screen(request: Request, body: bytes, model: ModelInfo) -> None:
    """Refuse here what the built-in handler would refuse for its size: a large body's journey delays a step."""
    try:
        match fields := await parse_body(request, body):
            case {"messages": _}:
                check_size(model, await work_on_body(request, lambda: Conversation.read(fields)))
            case {"inputs": str(prompt)}:
                model.check_text(
                    "inputs", (await work_on_body(request, lambda: model.split_images("inputs", prompt)))[0]
                )
    except InvalidRequest as error:
        raise ItemFailed(f"{PARSE_FAILURE}{error}") from None


def own_properties(request: Request) -> dict[str, str]:
    """What the server itself says of a request."""
    state = request.scope["state"]
    return {"requestId": state["request_id"]} | ({batch.TENANT: state["tenant"]} if state["tenant"] else {})


class _HandlerResponse(JobResponse):
    def head(self) -> tuple[int, dict[str, str]]:
        return self.jobs[0].status, self.jobs[0].headers

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        return chunk

    def render_late_failure(self, failure: Failure) -> bytes:
        # Stream readers look for `error`, and an SSE reader would skip a bare line.
        body = json.dumps(error_body(failure) | {"error": failure.message}).encode()
        is_sse = any(value.startswith("text/event-stream") for value in self.jobs[0].headers.values())
        return b"data: %s\n\n" % body if is_sse else body
