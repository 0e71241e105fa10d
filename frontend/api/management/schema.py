"""The fields of the management routes, from the query or a JSON body."""

import logging
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from frontend.config.model import WorkerCount, model_keys
from frontend.config.near_misses import find_meant
from protocol.config.properties import OPTION
from protocol.config.settings import MAX_POSITIONS
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import Schema

logger = logging.getLogger(__name__)

_PAGE_SIZE = 100
_MOST_UNKNOWN_FIELDS = 8

Label = Annotated[str, Field(max_length=256, pattern=r"^[\w.-]+$")]
Devices = Annotated[str, Field(max_length=256), BeforeValidator(str)]


class Page(Schema):
    limit: PositiveInt = _PAGE_SIZE
    next_page_token: NonNegativeInt = 0

    def cut(self, name: str, entries: list[dict[str, Any]]) -> dict[str, Any]:
        end = self.next_page_token + min(self.limit, _PAGE_SIZE)
        return ({"nextPageToken": str(end)} if end < len(entries) else {}) | {name: entries[self.next_page_token : end]}


class Address(Schema):
    model_version: str | None = None


class Scaling(Address):
    min_worker: WorkerCount | None = None
    max_worker: WorkerCount | None = None
    max_idle_time: PositiveInt | None = None
    job_queue_size: NonNegativeInt | None = None
    device: Devices | None = None
    synchronous: bool = True

    def check(self, given: Iterable[str]) -> None:
        """A field that asks for something that this route does not do is refused. Any other is only logged."""
        if self.max_worker is not None and self.max_worker < max(1, self.min_worker or 0):
            raise InvalidRequest("max_worker", "must be at least 1, and at least min_worker")
        own = type(self).model_fields
        if len(unknown := [name for name in given if name not in own]) > _MOST_UNKNOWN_FIELDS:
            raise InvalidRequest(None, f"There are {len(unknown)} unknown fields; the limit is {_MOST_UNKNOWN_FIELDS}")
        for name in unknown:
            if name in Registration.model_fields:
                raise InvalidRequest(name, "cannot change; unregister the model, and register it anew")
            if meant := find_meant(name, own):
                raise InvalidRequest(shorten(name), f"is not a field of this route; did you mean {meant}?")
            if name.startswith(OPTION) or {name, OPTION + name} & model_keys():
                raise InvalidRequest(shorten(name), "is not a field of this route; set it in serving.properties")
            logger.warning("A management request has the unknown field %r, which has no effect", shorten(name))


class Registration(Scaling):
    url: Annotated[str, Field(max_length=4096, pattern=r"^[^\x00-\x1f]+$")]
    model_name: Label | None = None
    model_version: Label | None = None
    engine: str | None = None
    batch_size: Annotated[int, Field(ge=1, le=MAX_POSITIONS)] | None = None
    max_batch_delay: NonNegativeInt | None = None
