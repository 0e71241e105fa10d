"""The options of `serving.properties` that we read, with their types and defaults. Other keys are the handler's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    ValidationError,
)

from protocol.errors import InvalidRequest, LoadError

MAX_POSITIONS = 999  # in a batch, whose keys have three digits

# Values of `option.quantize`: the bits that each rounds to, or the methods that a checkpoint must have one of.
ROUNDINGS = {"int8": 8, "int4": 4}
QUANTIZED_BY = {
    **dict.fromkeys(("awq", "awq_marlin"), ("awq", "compressed-tensors")),
    **dict.fromkeys(("gptq", "gptq_marlin"), ("gptq", "compressed-tensors")),
    "fp8": ("fp8", "fbgemm_fp8", "compressed-tensors"),
    **{method: (method,) for method in ("compressed-tensors", "mxfp4", "gguf")},
}
# Values of `option.kv_cache_dtype`, and the type that each stands for.
KV_TYPES = {"int8": "int8", "float16": "float16", "fp16": "float16", "float32": "float32", "fp32": "float32"}
JVM_ENGINES = "OnnxRuntime", "Rust", "PyTorch"  # those whose embedders and rerankers the built-in handler serves
_POOLINGS_OF_DJL = {"mean_sqrt_len": "mean_sqrt_len_tokens"}
MTP = "mtp"  # as `option.speculative_draft_model`: the model's own head for multi-token prediction

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
FormatName = Literal["json", "jsonlines", "sse", "json_chat", "jsonlines_chat", "sse_chat", "3p", "3p_stream"]


def _lower(value: object) -> str:
    return str(value).lower()


def is_off(value: object) -> bool:
    return value is not None and _lower(value) in ("none", "false")


class BadSetting(LoadError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    @classmethod
    def parse(cls, properties: Mapping[str, object], prefix: str = "") -> Self:
        """`prefix` completes a key's name in errors."""
        try:
            return cls.model_validate(cls.trim(properties))
        except ValidationError as error:
            invalid = InvalidRequest.from_validation(error)
            raise BadSetting(f"{prefix}{error.errors()[0]['loc'][0]}", invalid.problem) from None

    @staticmethod
    def trim(properties: Mapping[str, object]) -> dict[str, object]:
        """Stray spaces do not count, and an empty value is none."""
        values = {key: value.strip() if isinstance(value, str) else value for key, value in properties.items()}
        return {key: value for key, value in values.items() if value != ""}

    @classmethod
    def spellings(cls) -> dict[str, list[str]]:
        """For each field, the keys that set it. The first is the usual one, and wins."""
        aliases = {name: field.validation_alias or name for name, field in cls.model_fields.items()}
        return {
            name: list(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
            for name, alias in aliases.items()
        }


def keys_of(*kinds: type[Settings]) -> set[str]:
    """In every spelling."""
    return {key for kind in kinds for keys in kind.spellings().values() for key in keys}


class JsonLimits(Settings):
    """Server keys, which the built-in handler needs too."""

    max_json_depth: int = Field(200, ge=1, le=200)  # the parser goes no deeper
    max_json_values: PositiveInt = 2**20


class RequestLimits(Settings):
    """The most that one request may ask of a model."""

    max_prompt_tokens: PositiveInt | None = None
    max_n: PositiveInt = 128
    max_stop_sequences: NonNegativeInt = 64
    max_stop_length: PositiveInt = 1024
    max_logprobs: int = Field(20, ge=-1)  # -1 is no limit, as in vLLM
    max_listed_tokens: PositiveInt = 2**18

    def request_limits(self) -> dict[str, object]:
        return self.model_dump(include=set(RequestLimits.model_fields))


class ChatSettings(Settings):
    """The first three are vLLM's, so a handler of the user's may have its own values for them."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    enable_reasoning: Any = None
    reasoning_field: Literal["both", "reasoning_content", "reasoning"] = "both"
    check_tool_arguments: bool = True
    clamp_max_tokens: bool = False

    @property
    def thought_fields(self) -> tuple[str, ...]:
        return ("reasoning_content", "reasoning") if self.reasoning_field == "both" else (self.reasoning_field,)

    def chat_settings(self) -> "ChatSettings":
        return ChatSettings(**self.model_dump(include=set(ChatSettings.model_fields)))


class EncoderOptions(Settings):
    """Apart from `Options`, since handlers of users' own have their own meanings for such names."""

    pooling: Annotated[Pooling, BeforeValidator(lambda name: _POOLINGS_OF_DJL.get(name, name))] | None = None
    normalize: bool = True
    sigmoid: bool = True
    auto_truncate: bool = True
    max_batch_tokens: int = Field(1024, ge=1, le=2**20)
    max_client_batch_size: PositiveInt = 32


class AdapterOptions(Settings):
    """Apart for the same reason."""

    enable_lora: Annotated[bool, BeforeValidator(lambda value: False if _lower(value) == "none" else value)] = False
    max_loras: PositiveInt = 4
    max_lora_rank: int = Field(16, ge=1, le=4096)


class TabularOptions(Settings):
    """Apart for the same reason."""

    model_id: str | None = None
    model_format: Annotated[str, BeforeValidator(_lower)] | None = None
    trust_insecure_model_files: bool = False
    skops_trusted_types: str = ""
    default_accept: str = "application/json"


class DeviceOptions(Settings):
    """Apart for the same reason."""

    tensor_parallel_degree: int = Field(1, ge=-1, le=256)  # below 1 it counts as 1. The frontend resolves `max`.
    pipeline_parallel_degree: int = Field(1, ge=1, le=256)
    dtype: Annotated[str, BeforeValidator(_lower)] = "auto"
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    enforce_eager: bool = False

    @property
    def parts(self) -> int:
        return max(1, self.tensor_parallel_degree)

    @property
    def ranks(self) -> int:
        return self.parts * self.pipeline_parallel_degree

    @property
    def degrees(self) -> str:
        """Those that ask for several ranks, for a message."""
        degrees = {"tensor": self.parts, "pipeline": self.pipeline_parallel_degree}
        return " and ".join(f"option.{kind}_parallel_degree is {each}" for kind, each in degrees.items() if each > 1)


class HandlerRankOptions(Settings):
    """For a handler of the user's that has a process for each rank."""

    rank_processes: bool | None = None
    use_passive_workers: bool | None = None


class Options(RequestLimits, ChatSettings):
    """Keys that begin with `option.`."""

    engine: str | None = None  # a key with no prefix, which the built-in handler reads too
    model_id: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    served_model_name: str | None = None
    entry_point: str | None = Field(None, validation_alias="entryPoint")
    handler: str = "handle"
    predict_timeout: Seconds = 120
    hang_timeout: Seconds | None = None
    model_loading_timeout: Seconds = 240
    parallel_loading: bool = False
    python_executable: str = Field("python3", validation_alias="pythonExecutable")

    rolling_batch: Annotated[str, BeforeValidator(_lower)] | None = None
    max_rolling_batch_size: int = Field(
        32, ge=1, le=MAX_POSITIONS, validation_alias=AliasChoices("max_rolling_batch_size", "max_num_seqs")
    )
    async_mode: bool = False
    async_replies: bool | None = None
    output_formatter: FormatName | None = None
    tgi_compat: bool = False
    bedrock_compat: bool = False
    chat_template: str | None = None
    stop_sequence: Json[list[str]] | None = None
    task: str | None = None
    reranking: Any = None  # a handler of the user's may have its own values
    enable_streaming: Annotated[Literal["false", "true", "huggingface"], BeforeValidator(_lower)] = "false"
    enable_stateful_sessions: bool = True
    grammar_timeout: Seconds = 10
    tokenizer_pool_size: int = Field(0, ge=0, le=256)  # 0 is the CPU budget
    tokenizer_pool_type: Annotated[Literal["thread", "process", "ray"], BeforeValidator(_lower)] = "thread"
    tokenizer_pool_extra_config: Json[dict[str, Any]] | None = None
    ray_resources: Json[dict[str, Amount]] | None = None

    runner: Literal["auto", "kernels", "transformers", "packed", "own_cache", "device"] = "auto"
    quantize: str | None = None
    threads: int | None = Field(None, ge=1, le=1024)
    max_model_len: int | None = Field(None, ge=2)
    max_rolling_batch_prefill_tokens: PositiveInt = Field(
        256, validation_alias=AliasChoices("max_rolling_batch_prefill_tokens", "max_num_batched_tokens")
    )
    step_seconds: Seconds = 0.25
    max_speculative_tokens: int = Field(7, ge=0, le=64)
    speculative_draft_model: str | None = None
    mmproj: str | None = None
    bfloat16_products: bool = False
    kv_cache_dtype: str | None = None  # a handler of the user's may have its own values
    kv_cache_tokens: PositiveInt | None = None
    enable_prefix_caching: bool = True
    prefix_cache_tokens: NonNegativeInt = 16384
    prefix_cache_dir: str | None = None
    prefix_cache_dir_gb: float = Field(20, gt=0, allow_inf_nan=False)

    _kernel_demand: str = PrivateAttr("")

    @property
    def rounded_bits(self) -> int | None:
        """To which `option.quantize` rounds float weights. Its other values only say what a checkpoint is."""
        return ROUNDINGS.get((self.quantize or "").lower())

    @property
    def kv_type(self) -> str | None:
        return KV_TYPES.get((self.kv_cache_dtype or "").lower())

    @property
    def drafts_by_mtp(self) -> bool:
        return _lower(self.speculative_draft_model) == MTP

    @property
    def allows_kernels(self) -> bool:
        return self.runner in ("auto", "kernels")

    @property
    def needs_kernels(self) -> bool:
        return bool(self.runner == "kernels" or self._kernel_option or self._kernel_demand)

    @property
    def _kernel_option(self) -> str:
        """One that nothing else honours."""
        if self.rounded_bits:
            return f"option.quantize=int{self.rounded_bits}"
        return f"option.kv_cache_dtype={self.kv_type}" if self.kv_type else ""

    def needing_kernels(self, demand: str) -> Self:
        """For a model that nothing else can serve. `demand` says so, and begins the error if they cannot either."""
        (options := self.model_copy())._kernel_demand = demand
        if not self.allows_kernels:
            options.forgo_kernels(f"option.runner is {self.runner}")
        return options

    def forgo_kernels(self, reason: object) -> None:
        """Raises LoadError if our kernels are needed, and cannot serve for `reason`."""
        if self.needs_kernels:
            by_option = self._kernel_option and f"{self._kernel_option} needs the CPU kernels"
            raise LoadError(f"{self._kernel_demand or by_option or 'option.runner is kernels'}, but {reason}") from None

    @property
    def is_rolling(self) -> bool:
        return self.rolling_batch not in (None, "disable")

    @property
    def gives_async_replies(self) -> bool:
        is_implied = self.async_mode and not (self.is_rolling or self.tgi_compat or self.output_formatter)
        return is_implied if self.async_replies is None else self.async_replies

    @property
    def has_jvm_engine(self) -> bool:
        return _lower(self.engine) in map(_lower, JVM_ENGINES)

    @property
    def reranks(self) -> bool:
        return _lower(self.reranking) == "true"
