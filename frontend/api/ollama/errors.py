"""Ollama's errors."""

from frontend.http.framing import ReplySchema
from frontend.http.operation import Dialect


class OllamaError(ReplySchema):
    error: str


OLLAMA = Dialect(
    "Ollama", OllamaError, lambda failure, _: (failure.status, {"error": failure.message}), "application/x-ndjson"
)
