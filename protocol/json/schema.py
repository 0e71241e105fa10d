"""Reading JSON request bodies, the same way on every route."""

import codecs
import json
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from protocol.config.settings import JsonLimits
from protocol.errors import InvalidRequest
from protocol.json.limits import check_shape
from protocol.json.reader import JsonTooLarge, read_json

Stored = TypeVar("Stored", bound=BaseModel)


def parse_json(body: bytes | bytearray, limits: JsonLimits) -> Any:
    check_shape(body, limits)
    try:
        return read_json(body[3:] if body.startswith(codecs.BOM_UTF8) else body)
    except JsonTooLarge as error:
        raise InvalidRequest(None, f"The body has {error}, which is the limit") from None
    except ValueError as error:
        raise InvalidRequest(None, f"The body is not valid JSON: {error}") from None


def parse_json_object(body: bytes | bytearray, limits: JsonLimits) -> dict[str, Any]:
    if not isinstance(value := parse_json(body, limits), dict):
        raise InvalidRequest(None, "The body must be a JSON object")
    return value


class Schema(BaseModel):
    """Unknown keys are ignored and null means absent, since clients send both."""

    @classmethod
    def parse(cls, fields: object) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("must be an object")
        return {key: value for key, value in fields.items() if value is not None}


def read_stored(kind: type[Stored], path: Path) -> Stored:
    """A file of ours that a user may have edited. Raises OSError, or ValueError with the line or the field."""
    try:
        return kind.model_validate(json.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def as_list(value: object) -> object:
    """For a field that takes one string or several."""
    return [value] if isinstance(value, str) else value


def as_batch(value: Any) -> list[Any]:
    """For a field that takes a text or token ids, or a list of either."""
    is_single = not (isinstance(value, list) and value and isinstance(value[0], str | list))
    batch: list[Any] = [value] if is_single else value
    if not all(isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int}) for one in batch):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return batch
