"""What a run is to do."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple


class Api(StrEnum):
    COMPLETIONS = "completions"
    CHAT = "chat"
    TGI = "tgi"
    EMBEDDINGS = "embeddings"
    TEI = "tei"

    @property
    def generates(self) -> bool:
        return self not in (Api.EMBEDDINGS, Api.TEI)


class Level(NamedTuple):
    """One step of a sweep: a number of clients, or of arrivals per second."""

    requests: int
    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} client{'s' * (self.concurrency != 1)}"


@dataclass(frozen=True)
class BenchPlan:
    url: str
    api_key: str | None = field(repr=False)
    api: Api
    model: str | None
    levels: list[Level]
    waves: bool
    wave_pause: float
    warmup: int
    timeout: float
    seed: int

    prompt_file: Path | None
    input_tokens: range
    output_tokens: range
    texts_per_request: int
    images: list[Path]
    image_size: int | None
    stream: bool
    sampling: dict[str, Any]  # by OpenAI's names; only those that were given
    extra: dict[str, Any]
