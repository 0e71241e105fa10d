"""DJL's gRPC service. Each call becomes an HTTP request to the application, so keys, limits and metrics all hold."""

import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlencode

import grpc
from google.protobuf import descriptor_pb2, message_factory
from starlette.types import ASGIApp

from frontend.config.server import ServerSettings
from frontend.http.inner_requests import call_application
from protocol.errors import LoadError

_PACKAGE = "ai.djl.serving.grpc.proto"
# By message, each field's number and type. A tuple is a map from strings.
_MESSAGES: dict[str, dict[str, tuple[int, str | tuple[str]]]] = {
    "InferenceRequest": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "headers": (4, ("bytes",)),
        "input": (5, "bytes"),
    },
    "InferenceResponse": {"code": (1, "int32"), "headers": (2, ("bytes",)), "output": (3, "bytes")},
    "PingResponse": {"code": (1, "int32"), "model_status": (2, ("string",))},
}
_KEY_HEADERS = "authorization", "x-api-key"
_ROOM_FOR_HEADERS = 2**20


class GrpcListener:
    def __init__(self, address: str, settings: ServerSettings, app: ASGIApp) -> None:
        self._app, self._kinds = app, _make_classes()
        methods = {
            "Ping": grpc.unary_unary_rpc_method_handler(self._ping),
            "Predict": grpc.unary_stream_rpc_method_handler(self._predict, self._kinds["InferenceRequest"].FromString),
        }
        most = min(settings.max_request_size + _ROOM_FOR_HEADERS, 2**31 - 1)
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(f"{_PACKAGE}.Inference", methods)],
            options=[("grpc.max_receive_message_length", most), ("grpc.so_reuseport", 0)],
        )
        try:
            self.port: int = self._server.add_insecure_port(address)
        except RuntimeError:
            raise LoadError(f"grpc_address: cannot listen on {address}") from None

    async def open(self) -> None:
        await self._server.start()

    async def close(self, grace: float) -> None:
        await self._server.stop(max(grace, 1))

    async def _ping(self, request: bytes, context: Any) -> bytes:
        head, *parts = [message async for message in call_application(self._app, "/ping", [], b"")]
        models = json.loads(b"".join(part.get("body", b"") for part in parts))
        statuses = {name: each["status"] for name, each in models.items()}
        packed: bytes = self._kinds["PingResponse"](code=head["status"], model_status=statuses).SerializeToString()
        return packed

    async def _predict(self, request: Any, context: Any) -> AsyncIterator[bytes]:
        """One message for each chunk, and at least one. The first has the headers."""
        keys = [(name, value.encode()) for name, value in context.invocation_metadata() if name in _KEY_HEADERS]
        query = {name: value for name in ("model_name", "model_version") if (value := getattr(request, name))}
        status, headers = 0, None
        sent = [*keys, *request.headers.items()]
        async for message in call_application(self._app, f"/invocations?{urlencode(query)}", sent, request.input):
            if message["type"] == "http.response.start":
                status, headers = message["status"], {name.decode(): value for name, value in message["headers"]}
            elif (chunk := bytes(message.get("body", b""))) or headers is not None:
                yield self._kinds["InferenceResponse"](code=status, headers=headers, output=chunk).SerializeToString()
                headers = None


def _make_classes() -> dict[str, Any]:
    def add(message: Any, name: str, number: int, kind: str) -> None:
        message.field.add(name=name, number=number, type=f"TYPE_{kind.upper()}", label="LABEL_OPTIONAL")

    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package=_PACKAGE, syntax="proto3")
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for name, (number, kind) in fields.items():
            if isinstance(kind, str):
                add(message, name, number, kind)
                continue
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry", options={"map_entry": True})
            add(entry, "key", 1, "string")
            add(entry, "value", 2, kind[0])
            message.field.add(name=name, number=number, type_name=entry.name, label="LABEL_REPEATED")
    return {name.rpartition(".")[2]: kind for name, kind in message_factory.GetMessages([file]).items()}
