"""From a checkpoint's tensors to those that a description names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from djl_python.engine.models.description import Decoder, LatentAttention, find_all
from djl_python.engine.weights.tensors import Tensor, Weight, computed

_PREFIX = re.compile(r"(model|transformer|gpt_neox|backbone)\.")
_PREFIX_BESIDE_VISION = re.compile(r"(model\.)?(text_model|language_model)\.(model\.)?|(?=(lm_head|mtp)\.)")
_STACK = re.compile(r"(?P<experts>.+\.experts)\.(?P<module>[a-z_]+?)(?P<bias>_bias)?")
_SURPLUS = re.compile(
    r"visual\..*|.*\.(inv_freq|masked_bias)|.*\.(attn|attention)\.bias|layers\.\d+\.(embed_tokens|shared_head\.head)\..*"
)


def rename(
    tensors: Mapping[str, Weight], renames: Mapping[str, str], decoder: Decoder, mtp_head: Decoder | None = None
) -> dict[str, Weight]:
    """Without the decoder's prefix, a vision tower, or what a config implies. A stack becomes its matrices."""
    has_vision = any(_PREFIX_BESIDE_VISION.match(name) for name in tensors if not name.startswith(("lm_head.", "mtp.")))
    found: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        prefix = (_PREFIX_BESIDE_VISION if has_vision else _PREFIX).match(name)
        if prefix or not has_vision:
            own = name[prefix.end() :] if prefix else name
            for pattern, replacement in renames.items():
                own = re.sub(pattern, replacement, own)
            if not _SURPLUS.fullmatch(own) and (mtp_head or not own.startswith("mtp.")):
                found.update(_unstack(own, tensor))
    for mixer in find_all(LatentAttention, (decoder, mtp_head)):
        _split_heads(found, mixer)
    return found


def _unstack(name: str, tensor: Weight) -> Iterator[tuple[str, Weight]]:
    stack = _STACK.fullmatch(name)
    if not stack or len(tensor.shape) < 2 or 0 in tensor.shape or not tensor.is_numeric:
        yield name, tensor
        return
    modules = ("gate_proj", "up_proj") if stack["module"] == "gate_up_proj" else (stack["module"],)
    size = tensor.shape[1] // len(modules)
    for index in range(tensor.shape[0]):
        expert = replace(tensor.rows(index, 1), shape=tensor.shape[1:])
        for part, module in enumerate(modules):
            ending = "bias" if stack["bias"] else "weight"
            yield f"{stack['experts']}.{index}.{module}.{ending}", expert.rows(part * size, size)


def _split_heads(tensors: dict[str, Weight], mixer: LatentAttention) -> None:
    heads, plain, values = mixer.keys.count, mixer.keys.inputs, mixer.values.outputs
    whole = tensors.pop(f"{mixer.expansion}.weight", None)
    if not (whole and whole.shape[:1] == (heads * (plain + values),) and whole.is_numeric):
        return
    for head in range(heads):
        keys_name, values_name = (f"{each.modules[0].name.format(head)}.weight" for each in (mixer.keys, mixer.values))
        keys = whole.rows(head * (plain + values), plain)
        # These are multiplied across their rows, which quantized groups do not allow.
        tensors[keys_name] = keys if isinstance(keys, Tensor) else computed(keys, np.transpose, keys.shape[::-1])
        tensors[values_name] = whole.rows(head * (plain + values) + plain, values)
