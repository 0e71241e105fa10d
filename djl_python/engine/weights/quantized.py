"""Quantized safetensors checkpoints: AWQ, GPTQ, compressed-tensors, FP8 and MXFP4. A layer's tensors become one."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.float8 import LONGEST_SPAN
from djl_python.engine.kernels.grouped.scheme import CHUNK, Scheme
from djl_python.engine.kernels.memory import Integers, round_up
from djl_python.engine.weights.cache import Bytes
from djl_python.engine.weights.formats.float8 import Float8, Float8Rows
from djl_python.engine.weights.formats.floats import FLOAT_TYPES, power_of_two
from djl_python.engine.weights.formats.grouped import MXFP4, GroupedRows, split_bytes
from djl_python.engine.weights.quantization_config import Quantization
from djl_python.engine.weights.tensors import Decoded, Tensor, Weight, arranged
from protocol.errors import shorten

Reader = Callable[[slice], NDArray[Any]]  # of some outputs: `[outputs, inputs or groups]`

# Our own rounding of inputs is finer, and keys and values stay floats.
_UNNEEDED = ("input_scale", "input_zero_point", "input_scale_ub", "activation_scale", "k_scale", "v_scale", "kv_scale")
_AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # that each of a word's outputs has


class _LayerTensors:
    """The tensors whose names begin alike. Those that are asked for leave the checkpoint's list."""

    def __init__(self, tensors: dict[str, Any], prefix: str) -> None:
        self._tensors, self.prefix = tensors, prefix

    def has(self, name: str) -> bool:
        return self.prefix + name in self._tensors

    def take(self, name: str, dtypes: Any, *shape: int | None) -> Tensor:
        """None in `shape` stands for any size, and no shape for any at all."""
        tensor = self._tensors.pop(self.prefix + name, None)
        if not (isinstance(tensor, Tensor) and tensor.dtype in dtypes and 0 not in tensor.shape):
            raise self.misfit(name)
        sizes = zip(tensor.shape, shape, strict=False)
        if shape and (len(shape) != len(tensor.shape) or any(wanted not in (None, size) for size, wanted in sizes)):
            raise self.misfit(name)
        return tensor

    def misfit(self, name: str) -> Unsupported:
        return Unsupported(f"{shorten(self.prefix + name, 200)} is missing, or does not fit quantization_config")


def join_layers(tensors: Mapping[str, Tensor], settings: Quantization) -> dict[str, Weight]:
    """Each quantized layer gets a plain `weight`. Others stay as they are. Raises Unsupported."""
    found: dict[str, Weight] = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNNEEDED)}
    for name, tensor in tensors.items():
        module = name.rpartition(".")[0]
        if name.endswith(".qweight"):
            read = _read_awq if settings.method == "awq" else _read_gptq
            found[f"{module}.weight"] = read(_LayerTensors(found, f"{module}."), settings)
        elif name.endswith(".weight_packed") or (name.endswith(".weight") and tensor.dtype == "I8"):
            found[f"{module}.weight"] = _read_compressed(_LayerTensors(found, f"{module}."), settings)
        elif name.endswith("_blocks"):
            found[name.removesuffix("_blocks")] = _read_mxfp4(_LayerTensors(found, name.removesuffix("blocks")))
        elif tensor.dtype == "F8_E4M3":
            found[name] = _read_float8(_LayerTensors(found, name), settings)
    return found


def _unpack_outputs(words: Tensor, bits: int, is_awq: bool = False, carry: int = 0) -> Reader:
    """For `[anything, outputs]`, packed along the outputs. `carry` is added to each whole word first."""
    count = 32 // bits

    def read(some: slice) -> Bytes:
        first, skipped = divmod(some.start, count)
        stored = words.stored()[:, first : -(-some.stop // count)].view(np.uint32) + np.uint32(carry)
        codes = split_bytes(stored, bits).reshape(len(stored), -1, count)
        codes = codes[..., _AWQ_NIBBLES] if is_awq else codes
        return codes.reshape(len(stored), -1)[:, skipped:][:, : some.stop - some.start].T

    return read


def _read_awq(layer: _LayerTensors, settings: Quantization) -> Weight:
    words = layer.take("qweight", ["I32"], None, None)
    scales = layer.take("scales", FLOAT_TYPES, None, 8 * words.shape[1])
    zeros = _unpack_outputs(layer.take("qzeros", ["I32"], scales.shape[0], words.shape[1]), 4, True)
    shape, codes = (scales.shape[1], words.shape[0]), _unpack_outputs(words, 4, True)
    return _grouped(words, shape, 4, settings, codes, scales, True, zeros)


def _read_gptq(layer: _LayerTensors, settings: Quantization) -> Weight:
    scales = layer.take("scales", FLOAT_TYPES, None, None)
    (groups, outputs), words = scales.shape, layer.take("qweight", ["I32"], None, scales.shape[1])
    zeros = layer.take("qzeros", ["I32"], groups, None)
    bits = 32 * zeros.shape[1] // outputs  # some checkpoints give layers their own
    if bits not in (2, 4, 8) or zeros.shape[1] * 32 < outputs * bits:
        raise layer.misfit("qzeros")
    ones, depth = 0xFFFF_FFFF // (2**bits - 1), words.shape[0] * 32 // bits
    carry = ones * settings.zeros_are_one_less
    is_symmetric = (zeros.stored().view(np.uint32) + np.uint32(carry) == ones << bits - 1).all()

    def codes(some: slice) -> Bytes:
        return split_bytes(words.stored()[:, some].T, bits)

    read_zeros = None if is_symmetric else _unpack_outputs(zeros, bits, carry=carry)
    groups_of = layer.take("g_idx", ["I32", "I64"], depth) if layer.has("g_idx") else None
    return _grouped(words, (outputs, depth), bits, settings, codes, scales, True, read_zeros, groups_of)


def _read_compressed(layer: _LayerTensors, settings: Quantization) -> Weight:
    if is_packed := layer.has("weight_packed"):
        outputs, depth = layer.take("weight_shape", ["I32", "I64"], 2).stored().tolist()
        words = layer.take("weight_packed", ["I32"], outputs, None)
        bits = next((each for each in (4, 8, 2) if words.shape[1] == -(-depth * each // 32)), 0)
        if not bits:
            raise layer.misfit("weight_packed")
    else:
        words, bits = layer.take("weight", ["I8"], None, None), 8
        outputs, depth = words.shape
    scales = layer.take("weight_scale", FLOAT_TYPES)
    if len(scales.shape) != 2 and math.prod(scales.shape) in (1, outputs):
        scales = Tensor(scales.name, scales.path, (math.prod(scales.shape), 1), scales.offset, scales.dtype)
    if len(scales.shape) != 2 or scales.shape[0] not in (1, outputs):
        raise layer.misfit("weight_scale")

    def codes(some: slice) -> NDArray[Any]:
        stored = words.stored()[some]
        return split_bytes(stored, bits)[:, :depth] if is_packed else stored.view(np.uint8) ^ 0x80

    zeros = _compressed_zeros(layer, scales, bits) if layer.has("weight_zero_point") else None
    groups_of = layer.take("weight_g_idx", ["I32", "I64"], depth) if layer.has("weight_g_idx") else None
    return _grouped(words, (outputs, depth), bits, settings, codes, scales, False, zeros, groups_of)


def _compressed_zeros(layer: _LayerTensors, scales: Tensor, bits: int) -> Reader:
    """They are packed along the outputs, or are signed bytes."""
    (rows, groups), zeros = scales.shape, layer.take("weight_zero_point", ["I32", "I8"])
    if math.prod(zeros.shape) != groups * (rows if zeros.dtype == "I8" else -(-rows * bits // 32)):
        raise layer.misfit("weight_zero_point")

    def read(some: slice) -> Bytes:
        stored = zeros.stored().reshape(-1, groups)
        whole = (
            stored.view(np.uint8) + np.uint8(2 ** (bits - 1)) if zeros.dtype == "I8" else split_bytes(stored.T, bits).T
        )
        return np.take(whole, np.arange(some.start, some.stop) % rows, 0)

    return read


def _grouped(
    source: Tensor,
    shape: tuple[int, int],
    bits: int,
    settings: Quantization,
    codes: Reader,
    scales: Tensor,
    are_scales_transposed: bool,
    zeros: Reader | None,
    groups_of: Tensor | None = None,
) -> Weight:
    """`groups_of` has each input's group. With act-order those are scattered, so the depth is sorted by them."""
    depth, groups = shape[1], scales.shape[not are_scales_transposed]
    fitting = [size for size in (*settings.group_sizes, depth // groups) if size > 0 and -(-depth // size) == groups]
    group = round_up(depth, CHUNK) if groups == 1 else fitting[0] if fitting else 1
    order = _sort_by_group(groups_of, group) if groups_of else None
    if group % CHUNK:
        raise Unsupported(f"the groups of {shorten(source.name, 200)} are not multiples of {CHUNK} inputs")
    span = math.gcd(group, round_up(depth, CHUNK), 256)
    symmetric = Scheme(bits, 2 ** (bits - 1), group=span, span=span, scale_type=scales.dtype)  # type: ignore[arg-type]
    scheme = symmetric._replace(zero=0, offsets="scale", minimum_bits=bits) if zeros else symmetric
    group_of_span = np.arange(0, depth, span) // group

    def decode(some: slice) -> GroupedRows:
        stored = codes(some) if order is None else codes(some)[:, order]
        by_output = scales.stored().T if are_scales_transposed else scales.stored()
        own = by_output[np.arange(some.start, some.stop) % len(by_output)][:, group_of_span]
        padded = np.pad(np.ascontiguousarray(stored), ((0, 0), (0, -depth % span)))
        return GroupedRows(scheme, padded, own, minimums=zeros(some)[:, group_of_span] if zeros else None)

    weight = Decoded(source.name, source.path, shape, scheme, decode)
    return weight if order is None else arranged(weight, inputs=order)


def _sort_by_group(groups_of: Tensor, group: int) -> Integers | None:
    given, in_order = groups_of.stored(), np.arange(groups_of.shape[0]) // group
    if (given == in_order).all() or (given == -1).all():
        return None
    if (given[order := np.argsort(given, kind="stable")] != in_order).any():
        raise Unsupported(f"{shorten(groups_of.name, 200)} does not give each group {group} inputs")
    return order


def _read_mxfp4(layer: _LayerTensors) -> Weight:
    blocks = layer.take("blocks", ["U8"], None, None, None, CHUNK // 2)
    exponents, groups = layer.take("scales", ["U8"], *blocks.shape[:3]), blocks.shape[2]

    def decode(some: slice) -> GroupedRows:
        codes = split_bytes(blocks.stored().reshape(-1, groups * CHUNK // 2)[some], 4)
        return GroupedRows(MXFP4, codes, power_of_two(exponents.stored().reshape(-1, groups)[some]))

    return Decoded(blocks.name, blocks.path, (*blocks.shape[:2], groups * CHUNK), MXFP4, decode)


def _read_float8(layer: _LayerTensors, settings: Quantization) -> Weight:
    """A scale is for the matrix, for each output, or for a block. A stack of matrices has them for each."""
    codes, name = layer.take("", ["F8_E4M3"]), "_scale_inv" if layer.has("_scale_inv") else "_scale"
    scales = layer.take(name, [*FLOAT_TYPES, "U8", "F8_E8M0"])
    if len(codes.shape) not in (2, 3):
        raise layer.misfit("")
    (outputs, depth), count = codes.shape[-2:], math.prod(codes.shape[:-2])
    columns = scales.shape[-1] if len(scales.shape) == len(codes.shape) else 1
    rows, rest = divmod(math.prod(scales.shape), count * columns)
    height = outputs if rows == 1 else 1 if rows == outputs else settings.block[0]
    width = round_up(depth, LONGEST_SPAN) if columns == 1 else settings.block[1] if height > 1 else -(-depth // columns)
    if rest or (rows, columns) != (-(-outputs // height), -(-depth // width)):
        raise layer.misfit(name)
    form = Float8(math.gcd(width, LONGEST_SPAN))

    def decode(some: slice) -> Float8Rows:
        matrices, own = np.divmod(np.arange(some.start, some.stop), outputs)
        stored = scales.stored().reshape(count, rows, columns)[matrices, own // height]
        wide = scales.widen(stored) if scales.is_numeric else np.exp2(stored - 127.0).astype(np.float32)
        return Float8Rows(
            form, np.array(codes.stored().reshape(-1, depth)[some]), wide[:, np.arange(0, depth, form.span) // width]
        )

    return Decoded(codes.name, codes.path, codes.shape, form, decode)
