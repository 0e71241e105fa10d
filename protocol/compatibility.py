"""What becomes of DJL Serving's options for the engines that ours replaces.

These findings hold for the built-in handler. A handler of the user's may well honour the same options itself.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from protocol.chat.formats.calls import TOOL_FORMAT_NAMES
from protocol.chat.formats.thoughts import THOUGHT_FORMAT_NAMES
from protocol.config.settings import KV_TYPES, QUANTIZED_BY, ROUNDINGS

logger = logging.getLogger(__name__)

BUILT_IN_HANDLER = "djl_python.huggingface"
ASYNC_HANDLER = "djl_python.lmi_vllm.vllm_async_service"
RETIRED_HANDLERS = {
    f"djl_python.{name}"
    for name in (
        "tensorrt_llm",
        "lmi_trtllm.trtllm_async_service",
        "deepspeed",
        "fastertransformer",
        "transformers_neuronx",
    )
}
OUR_ENTRY_POINTS = {None, BUILT_IN_HANDLER, ASYNC_HANDLER, *RETIRED_HANDLERS}

_OFF = {"", "none", "false"}

# These change results or memory. By option: the values that ask for nothing, and why others cannot be honoured.
_NO_QUANTIZING = _OFF, "weights are rounded only by option.quantize=int8 or int4"
_REFUSED: dict[str, tuple[set[str], str]] = {
    "quantize": ({*_OFF, *ROUNDINGS, *QUANTIZED_BY}, f"the values are {', '.join([*ROUNDINGS, *QUANTIZED_BY])}"),
    "quantization": _NO_QUANTIZING,
    "load_in_4bit": _NO_QUANTIZING,
    "load_in_8bit": _NO_QUANTIZING,
    "dtype": (
        {"", "auto", "fp16", "bf16", "fp32", "float16", "bfloat16", "float32", "half", "float"},
        _NO_QUANTIZING[1],
    ),
    "kv_cache_dtype": ({"", "auto", *KV_TYPES}, "the values are auto, int8, float16 and float32"),
    **{
        option: ({*_OFF, *names}, f"the formats that we parse are {', '.join(names)}")
        for option, names in (("tool_call_parser", TOOL_FORMAT_NAMES), ("reasoning_parser", THOUGHT_FORMAT_NAMES))
    },
    "enable_reasoning": ({*_OFF, "true"}, "it is true or false"),
    "rope_scaling": (_OFF, "put it in the model's config.json"),
    "rope_theta": (_OFF, "put it in the model's config.json"),
    "hf_overrides": (_OFF, "put them in the model's config.json"),
    "tokenizer": (_OFF, "the tokenizer is read from the model's folder"),
    "override_generation_config": (_OFF, "put it in the model's generation_config.json"),
}

# These only tune another engine.
_HINTS = {
    "block_size",
    "cpu_offload_gb",
    "device_map",
    "disable_custom_all_reduce",
    "disable_flash_attn",
    "disable_sliding_window",
    "enable_chunked_prefill",
    "limit_mm_per_prompt",
    "load_format",
    "low_cpu_mem_usage",
    "max_cpu_loras",
    "max_seq_len_to_capture",
    "num_speculative_tokens",
    "paged_attention",
    "speculative_config",
    "speculative_model",
    "swap_space",
}


FOREIGN_OPTIONS = {*_REFUSED, *_HINTS, "mpi_mode", "enable_auto_tool_choice"}


class Finding(NamedTuple):
    level: Literal["error", "warning", "info"]
    text: str

    def log(self) -> None:
        logger.log(logging.getLevelNamesMapping()[self.level.upper()], "%s", self.text)


def review_options(properties: Mapping[str, object]) -> Iterator[Finding]:
    """`properties` are as a handler gets them, without `option.`."""
    values = {key: str(value).strip() for key, value in properties.items()}
    for key, (harmless, reason) in _REFUSED.items():
        if values.get(key, "").lower() not in harmless:
            yield Finding("error", f"option.{key}={values[key]!r} cannot be honoured: {reason}")

    rounding, runner = values.get("quantize", "").lower(), values.get("runner", "")
    if rounding in ROUNDINGS and runner not in ("", "auto", "kernels"):
        yield Finding("error", f"option.quantize={rounding} needs the CPU kernels, but option.runner is {runner}")

    if hints := sorted(_HINTS & values.keys()):
        yield Finding("warning", f"No effect on this engine: {', '.join(f'option.{key}' for key in hints)}")

    engines = [
        f"{name}={values[key]}"
        for name, key, is_named in (
            ("engine", "engine", values.get("engine", "Python") not in ("", "Python")),
            ("option.rolling_batch", "rolling_batch", values.get("rolling_batch", "") not in ("", "auto", "disable")),
            ("option.entryPoint", "entryPoint", values.get("entryPoint") in {*RETIRED_HANDLERS, ASYNC_HANDLER}),
            ("option.async_mode", "async_mode", values.get("async_mode", "").lower() == "true"),
        )
        if is_named
    ]
    if engines:
        yield Finding("info", f"Rollserve's own engine stands in for {', '.join(engines)}")
    if values.get("dtype", "auto") not in ("", "auto"):
        yield Finding("info", "option.dtype is for GPUs: on the CPU, weights keep their precision")
