"""KServe's v2 inference protocol over HTTP. A handler gets the tensors as an NDList, and answers with one."""

import math
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from frontend.api.djl.calls import invoke
from frontend.api.djl.workflows import run_workflow
from frontend.failures import ClientError, ItemFailed, error_in
from frontend.http.bodies import parse_body, read_body, work_on_body
from frontend.http.framing import JSON_HEADERS, ReplySchema, dump, json_response
from frontend.http.inner_requests import inner_request, keep_whole, while_connected
from frontend.http.operation import Dialect, Operation
from frontend.http.state import record_of, state_of
from frontend.models.model import ServedModel
from protocol import RELEASE
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import Schema

_NOT_READY = 424
_NDLIST = "tensor/ndlist"
_DTYPES = {
    "BOOL": "bool",
    **{f"{kind.upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


class KserveError(ReplySchema):
    error: str


class NamedTensor(Schema):
    name: str


class TensorData(NamedTensor):
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=32)
    datatype: str
    data: list[Any]


class Inference(Schema):
    id: str | None = None
    inputs: list[TensorData] = Field(max_length=1024)
    outputs: list[NamedTensor] = Field(default_factory=list, max_length=1024)


class InferenceReply(ReplySchema):
    model_name: str
    model_version: str | None = None
    id: str | None = None
    outputs: list[TensorData]


async def infer(request: Request) -> Response:
    if "inference-header-content-length" in request.headers:
        raise ClientError("Tensors in binary are not supported; send them as JSON, with binary_data=False")
    fields, registry = await parse_body(request, await read_body(request)), state_of(request).registry
    body = await work_on_body(request, lambda: Inference.parse(fields))
    content = [("data", await work_on_body(request, lambda: _to_ndlist(body.inputs)))]
    name, version = request.path_params["name"], request.path_params.get("version")
    inner = inner_request(request, {"content-type": _NDLIST, "accept": _NDLIST})
    if workflow := registry.find_workflow(name, version):
        response = await run_workflow(inner, workflow, content)
    else:
        response = await invoke(inner, registry.find(name, version), content)
    reply = await while_connected(request, keep_whole(inner, response))
    if reply.status >= 300:
        cause = error_in(reply.body, shorten(reply.body[:1000].decode(errors="replace"), 1000))
        raise ItemFailed(cause, 500 if reply.status >= 500 else 400)
    head = {key: value for key, value in (("model_name", name), ("model_version", version), ("id", body.id)) if value}
    written = await work_on_body(request, lambda: _write(head, reply.body, body.outputs), len(reply.body))
    return Response(written, headers=JSON_HEADERS)


def _to_ndlist(tensors: list[TensorData]) -> bytes:
    import numpy as np  # no other route needs it

    from protocol.wire.ndlist import to_nd_list

    arrays = []
    for index, tensor in enumerate(tensors):
        if not (dtype := _DTYPES.get(tensor.datatype)):
            raise InvalidRequest(f"inputs.{index}.datatype", f"must be one of {', '.join(_DTYPES)}")
        values = np.array(tensor.data, object).ravel().tolist()
        kinds: set[type] = {bool} if dtype == "bool" else {int, float} if "float" in dtype else {int}
        if len(values) != math.prod(tensor.shape) or not set(map(type, values)) <= kinds:
            raise InvalidRequest(
                f"inputs.{index}.data", f"must be {tensor.datatype} values in the shape {tensor.shape}"
            )
        try:
            with np.errstate(over="raise"):
                arrays.append(np.array(values, dtype).reshape(tensor.shape))
        except (ArithmeticError, ValueError):
            raise InvalidRequest(f"inputs.{index}.data", f"does not fit {tensor.datatype} and its shape") from None
    return bytes(to_nd_list(arrays))


def _write(head: dict[str, str], ndlist: bytes, asked: list[NamedTensor]) -> bytes:
    """An NDList has no names, so its arrays take those that were asked for, in order."""
    from protocol.wire.ndlist import from_nd_list

    try:
        arrays = from_nd_list(ndlist)
        names = [each.name for each in asked] or [f"output_{index}" for index in range(len(arrays))]
        if len(names) > len(arrays):
            raise ValueError(f"it has {len(arrays)}, and {len(names)} were asked for")
        outputs = [
            {"name": name, "shape": each.shape, "datatype": _DATATYPES[each.dtype.name], "data": each.ravel().tolist()}
            for name, each in zip(names, arrays, strict=False)
        ]
        return dump(head | {"outputs": outputs})
    except (KeyError, ValueError) as error:
        raise ItemFailed(f"The handler must answer with tensors of finite numbers, by add_as_numpy: {error}") from None


async def describe_server(request: Request) -> Response:
    return json_response({"name": "Rollserve", "version": RELEASE, "extensions": []})


async def describe_model(request: Request) -> Response:
    """A handler does not declare its tensors."""
    versions = sorted({model.source.version for model in _addressed(request) if model.source.version})
    described = {"name": request.path_params["name"], "versions": versions, "platform": "python"}
    return json_response(described | {"inputs": [], "outputs": []})


async def is_live(request: Request) -> Response:
    return _report("live", not any(model.state == "FAILED" for model in _startup_models(request)))


async def is_ready(request: Request) -> Response:
    can_serve = all(model.can_serve for model in _startup_models(request))
    return _report("ready", can_serve and not state_of(request).traffic.is_draining)


async def is_model_ready(request: Request) -> Response:
    return _report("ready", all(model.can_serve for model in _addressed(request)), name=request.path_params["name"])


def _report(quality: str, holds: bool, **more: str) -> Response:
    return json_response(more | {quality: holds}, 200 if holds else _NOT_READY)


def _startup_models(request: Request) -> list[ServedModel]:
    return [model for model in state_of(request).registry if model.source.is_startup]


def _addressed(request: Request) -> list[ServedModel]:
    models = state_of(request).registry.members(request.path_params["name"], request.path_params.get("version"))
    record_of(request).check_model(*models[0].all_names)
    return models


KSERVE = Dialect("KServe", KserveError, lambda failure, _: (failure.status, {"error": failure.message}))
_get = partial(Operation, KSERVE._replace(error_shape=dict[str, Any]), "GET", reply=dict[str, Any])
ROUTES = [
    _get("/v2", describe_server, "Describe the server"),
    _get("/v2/health/live", is_live, "Liveness", needs_key=False, is_monitoring=True),
    _get("/v2/health/ready", is_ready, "Readiness", needs_key=False, is_monitoring=True),
    *(
        operation
        for version in ("", "/versions/{version}", "/version/{version}")  # the last is DJL's spelling
        for path in ["/v2/models/{name}" + version]
        for operation in (
            _get(path, describe_model, "Describe a model"),
            _get(f"{path}/ready", is_model_ready, "A model's readiness"),
            Operation(KSERVE, "POST", f"{path}/infer", infer, "Run tensors", body=Inference, reply=InferenceReply),
        )
    ),
]
