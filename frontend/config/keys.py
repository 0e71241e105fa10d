"""The keys file. It holds each key's name, rights and limits, and only a hash of the key."""

import hashlib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from protocol.errors import LoadError
from protocol.json.schema import read_stored
from protocol.system.atomic import replace_file

Role = Literal["inference", "metrics", "admin"]


class KeyEntry(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    name: Annotated[str, Field(max_length=64, pattern=r"^[A-Za-z0-9_.@-]+$")]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    role: Role = "inference"
    models: list[str] = Field(default_factory=lambda: ["*"])
    max_concurrent: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None

    def allows(self, *names: str | None) -> bool:
        """Whether one of a model's names is among the key's."""
        return any(name == pattern or fnmatchcase(name, pattern) for name in names if name for pattern in self.models)


class KeysFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1]
    keys: list[KeyEntry] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        for field in ("name", "sha256"):
            if len({getattr(each, field) for each in self.keys}) < len(self.keys):
                raise ValueError(f"two keys have the same {field}")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return read_stored(cls, path)
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot read the keys in {path}: {error}") from None

    def write(self, path: Path) -> None:
        replace_file(path, [self.model_dump_json(indent=2, exclude_none=True).encode(), b"\n"])


def hash_key(key: bytes) -> str:
    """A fast hash will do for the keys that we make, which have 256 random bits."""
    return hashlib.sha256(key.strip()).hexdigest()
