"""A handler's warm-up properties, typed."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from pydantic import ConfigDict, model_validator

from protocol.config.settings import FormatName, JsonLimits, Options


class RollingBatchEnum(str, Enum):  # noqa: UP042 (handlers use `.value`, and may rely on how it prints)
    auto = "auto"
    disable = "disable"
    vllm = "vllm"
    trtllm = "trtllm"
    lmidist = "lmi-dist"
    scheduler = "scheduler"
    deepspeed = "deepspeed"
    tnx = "tnx"

    @classmethod
    def _missing_(cls, value: object) -> "RollingBatchEnum":
        return next((member for member in cls if member.value == str(value).lower()), cls.auto)


class Properties(Options, JsonLimits):
    """Keys that it does not know become attributes too, as strings."""

    model_config = ConfigDict(frozen=False, extra="allow")

    model_id_or_path: str | None = None
    model_dir: str | None = None
    rolling_batch: RollingBatchEnum = RollingBatchEnum.disable
    batch_size: int = 1
    tensor_parallel_degree: int = 1
    pipeline_parallel_degree: int = 1
    mpi_mode: bool = False
    dtype: str | None = None
    enable_lora: bool = False
    input_formatter: Callable[..., Any] | None = None
    output_formatter: FormatName | Callable[..., Any] | None = None  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        values = cls.trim(given)
        return {"model_id_or_path": values.get("model_id") or values.get("model_dir")} | values


def is_rolling_batch_enabled(rolling_batch: RollingBatchEnum) -> bool:
    return rolling_batch != RollingBatchEnum.disable


def is_streaming_enabled(enable_streaming: str) -> bool:
    return enable_streaming != "false"
