"""The keys of `serving.properties` that we read, with their types and defaults. Other keys are the handler's."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from protocol.batch import MAX_POSITIONS
from protocol.errors import InvalidRequest, LoadError

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class BadSetting(LoadError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    @classmethod
    def parse(cls, properties: Mapping[str, object], prefix: str = "") -> Self:
        """Values are trimmed, and an empty one counts as unset. `prefix` completes a key's name in errors."""
        values = {key: value.strip() if isinstance(value, str) else value for key, value in properties.items()}
        try:
            return cls.model_validate({key: value for key, value in values.items() if value != ""})
        except ValidationError as error:
            invalid = InvalidRequest.from_validation(error)
            raise BadSetting(f"{prefix}{invalid.field}", invalid.problem) from None


class ModelSettings(Settings):
    """Keys with no prefix."""

    job_queue_size: NonNegativeInt = 1000
    max_request_size: PositiveInt = 64 * 2**20


class Options(Settings):
    """Keys that begin with `option.`."""

    model_id: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    served_model_name: str | None = None
    entry_point: str | None = Field(None, validation_alias="entryPoint")
    handler: str = "handle"
    predict_timeout: Seconds = 120
    model_loading_timeout: Seconds = 240

    rolling_batch: str | None = None
    max_rolling_batch_size: int = Field(32, ge=1, le=MAX_POSITIONS)
    output_formatter: Literal["json", "jsonlines", "sse"] | None = None

    runner: Literal["auto", "kernels", "transformers"] = "auto"
    threads: int | None = Field(None, ge=1, le=1024)
    max_model_len: int | None = Field(None, ge=2)
    max_rolling_batch_prefill_tokens: PositiveInt = Field(
        256, validation_alias=AliasChoices("max_rolling_batch_prefill_tokens", "max_num_batched_tokens")
    )
    kv_cache_tokens: PositiveInt | None = None
    enable_prefix_caching: bool = True
    prefix_cache_tokens: NonNegativeInt = 16384

    @property
    def is_rolling(self) -> bool:
        return self.rolling_batch not in (None, "disable")
