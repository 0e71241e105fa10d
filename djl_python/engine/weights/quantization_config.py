"""What `quantization_config` in a `config.json` says, and which of its kinds the kernels cover."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from djl_python.engine.errors import Unsupported
from protocol.errors import shorten

Settings = Mapping[str, Any]


class Quantization(NamedTuple):
    """Only what the tensors' own types and shapes leave open."""

    method: str
    group_sizes: tuple[int, ...] = ()
    zeros_are_one_less: bool = False
    block: tuple[int, int] = 128, 128  # outputs and inputs that share a scale in FP8


def read_quantization(config: Settings) -> Quantization | None:
    """Of a whole `config.json`. Raises Unsupported."""
    if not (settings := find_settings(config)):
        return None
    if not (read := _METHODS.get(method := method_of(config))):
        raise Unsupported(f"the kernels do not cover quant_method={shorten(method)!r}")
    try:
        return read(settings)
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        raise Unsupported(f"the kernels cannot read this quantization_config ({shorten(repr(error), 200)})") from None


def find_settings(config: Settings) -> Any:
    inner = config.get("text_config")
    return config.get("quantization_config") or (isinstance(inner, dict) and inner.get("quantization_config"))


def method_of(config: Settings) -> str:
    """Empty for a checkpoint that is not quantized."""
    settings = find_settings(config)
    return str(settings.get("quant_method", "unnamed")).lower() if settings and isinstance(settings, dict) else ""


def _one_of(settings: Settings, keys: str, *covered: object) -> Any:
    """The value of the first key that is there. The first covered one is the default."""
    key = next((key for key in keys.split() if settings.get(key) is not None), None)
    value = covered[0] if key is None else settings[key].lower() if isinstance(settings[key], str) else settings[key]
    if value not in covered:
        raise Unsupported(f"the kernels do not cover {key}={shorten(repr(value))} in quantization_config")
    return value


def _group_size(settings: Settings) -> int:
    size = int(settings.get("group_size") or settings.get("q_group_size") or -1)
    if size > 0 and size % 32:
        raise Unsupported(f"the kernels do not cover group_size={size}, which is no multiple of 32")
    return size


def _block(sizes: Any) -> tuple[int, int]:
    outputs, inputs = map(int, sizes or (128, 128))
    if min(outputs, inputs) < 1:
        raise ValueError("a block is empty")
    return outputs, inputs


def _awq(settings: Settings) -> Quantization:
    _one_of(settings, "bits w_bit", 4)
    _one_of(settings, "version format", "gemm")
    _one_of(settings, "zero_point", True)
    _one_of(settings, "backend", "auto", "autoawq")
    return Quantization("awq", (_group_size(settings),))


def _gptq(settings: Settings) -> Quantization:
    _one_of(settings, "bits", 4, 8, 2)
    _one_of(settings, "is_marlin_format", False)
    _one_of(settings, "pack_dtype", "int32")
    layout = _one_of(settings, "checkpoint_format format", "gptq", "gptq_v2")
    return Quantization("gptq", (_group_size(settings),), layout == "gptq")


def _compressed_tensors(settings: Settings) -> Quantization:
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"
    _one_of(settings, "format", *formats)
    _one_of(settings, "transform_config", {})
    _one_of(settings.get("sparsity_config") or {}, "format", "dense")
    found = Quantization("compressed-tensors")
    for group in (settings.get("config_groups") or {}).values():
        _one_of(group, "format", *formats)
        weights = group.get("weights") or {}
        _one_of(weights, "num_bits", *((8,) if _one_of(weights, "type", "int", "float") == "float" else (8, 4, 2)))
        _one_of(weights, "strategy", "group", "channel", "tensor", *["block"] * (weights.get("type") == "float"))
        found = found._replace(group_sizes=(*found.group_sizes, _group_size(weights)))
        found = found._replace(block=_block(weights.get("block_structure") or found.block))
    return found


def _float8(settings: Settings) -> Quantization:
    _one_of(settings, "fmt", "e4m3")
    return Quantization("fp8", block=_block(settings.get("weight_block_size")))


_METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _float8,
    "fbgemm_fp8": _float8,
    "mxfp4": lambda _: Quantization("mxfp4"),
}
