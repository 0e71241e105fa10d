"""Load a model on its first request, from a URL that the request gives and `model_url_pattern` allows."""

import asyncio
import re
from urllib.parse import unquote

from starlette.requests import Request

from frontend.config.model import ModelSource
from frontend.failures import ClientError, ModelNotFound, as_failure
from frontend.http.state import record_of, state_of
from frontend.models.model import ServedModel
from frontend.models.registry import Registry
from protocol.config.properties import Entry
from protocol.errors import LoadError, shorten
from protocol.wire.messages import Content

_MAX_URL = 4096
_WAY_OUT = re.compile(r"[/\\]\.\.([/\\?#]|$)|[\x00-\x1f]")  # of the folder that a pattern names


async def find_or_load(
    request: Request, name: str | None, version: str | None, properties: dict[str, str], content: Content
) -> ServedModel:
    registry, pattern = state_of(request).registry, state_of(request).settings.model_url_pattern
    await state_of(request).library.load(name)
    if name and pattern and not registry.matching(name, version):
        record_of(request).check_model(name)
        if not all(re.fullmatch(r"[\w.-]{1,256}", each) for each in (name, version) if each):
            raise ClientError("A model's name and version may have up to 256 letters, digits, '_', '.' and '-'")
        url = properties.get("model_url") or dict(content).get("model_url", b"")[: _MAX_URL + 1].decode(
            errors="replace"
        )
        if not url:
            raise ModelNotFound(f"Model not found: {name}. To load it, give its model_url")
        if len(url) > _MAX_URL or _WAY_OUT.search(unquote(url)) or not pattern.fullmatch(url):
            raise ModelNotFound(f"Permission denied: {shorten(url, 256)} does not match model_url_pattern")
        engine = {"engine": Entry(properties["engine_name"], "the request")} if "engine_name" in properties else {}
        _load(registry, ModelSource(url, name, version, engine, origin="request"))
    if (model := registry.find(name, version)).source.origin == "request" and model.state == "PENDING":
        try:
            await model.loaded()
        except LoadError as error:
            raise as_failure(error) from None
    return model


def _load(registry: Registry, source: ModelSource) -> None:
    """One that fails is removed, so that the next request tries again."""

    def remove_if_failed(loading: asyncio.Task[None]) -> None:
        if not loading.cancelled() and loading.exception():
            registry.remove_later(model)

    registry.start(model := registry.add(source)).add_done_callback(remove_if_failed)
