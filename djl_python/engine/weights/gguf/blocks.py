"""The types of GGUF's tensors. A row is a run of blocks, and each type's function cuts those into codes and scales."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.weights.cache import Bytes
from djl_python.engine.weights.formats.floats import power_of_two
from djl_python.engine.weights.formats.grouped import MXFP4, GroupedRows, split_bytes

Arrays = dict[str, NDArray[Any]]  # fields of `GroupedRows`


class BlockType(NamedTuple):
    name: str
    weights: int
    layout: tuple[int, ...]  # the bytes of each part of a block
    scheme: Scheme
    split: Callable[..., Arrays]  # of those parts, each `[rows, blocks, bytes]`

    @property
    def size(self) -> int:
        return sum(self.layout)

    def decode(self, rows: Bytes) -> GroupedRows:
        parts = np.split(rows.reshape(len(rows), -1, self.size), np.cumsum(self.layout)[:-1], 2)
        return GroupedRows(self.scheme, **self.split(*parts))


def _half(pairs: Bytes) -> NDArray[np.uint16]:
    return np.ascontiguousarray(pairs).view(np.uint16)


def _q8_0(scale: Bytes, codes: Bytes) -> Arrays:
    return {"codes": codes ^ 0x80, "scales": _half(scale)}


def _q4_0(scale: Bytes, codes: Bytes) -> Arrays:
    return {"codes": split_bytes(codes, 4, 16), "scales": _half(scale)}


def _q4_1(scale: Bytes, lowest: Bytes, codes: Bytes) -> Arrays:
    return _q4_0(scale, codes) | {"offsets": _half(lowest) ^ 0x8000}


def _with_fifth_bits(arrays: Arrays, bits: Bytes) -> Arrays:
    return arrays | {"codes": arrays["codes"] | bits * np.uint8(16)}


def _q5_0(scale: Bytes, high: Bytes, codes: Bytes) -> Arrays:
    return _with_fifth_bits(_q4_0(scale, codes), np.unpackbits(high, 2, bitorder="little"))


def _q5_1(scale: Bytes, lowest: Bytes, high: Bytes, codes: Bytes) -> Arrays:
    return _with_fifth_bits(_q4_1(scale, lowest, codes), np.unpackbits(high, 2, bitorder="little"))


def _q2_k(fields: Bytes, codes: Bytes, scale: Bytes, offset: Bytes) -> Arrays:
    numbers = {"scales": _half(scale), "offsets": _half(offset), "factors": fields & 15, "minimums": fields >> 4}
    return numbers | {"codes": split_bytes(codes, 2, 32)}


def _q3_k(high: Bytes, low: Bytes, low_factors: Bytes, high_factors: Bytes, scale: Bytes) -> Arrays:
    factors = (split_bytes(low_factors, 4, 8) | split_bytes(high_factors, 2, 4) << 4).view(np.int8) - 32
    codes = split_bytes(low, 2, 32) | split_bytes(high, 1, 32) * np.uint8(4)
    return {"codes": codes, "scales": _half(scale), "factors": factors}


def _q4_k(scale: Bytes, offset: Bytes, fields: Bytes, codes: Bytes) -> Arrays:
    """The first four groups have a byte for each field, whose top two bits belong to the last four."""
    factors, minimums, rest = np.split(fields, 3, 2)
    return {
        "codes": split_bytes(codes, 4, 32),
        "scales": _half(scale),
        "offsets": _half(offset),
        "factors": np.concatenate([factors & 63, rest & 15 | factors >> 6 << 4], 2),
        "minimums": np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], 2),
    }


def _q5_k(scale: Bytes, offset: Bytes, fields: Bytes, high: Bytes, codes: Bytes) -> Arrays:
    return _with_fifth_bits(_q4_k(scale, offset, fields, codes), split_bytes(high, 1, 32))


def _q6_k(low: Bytes, high: Bytes, factors: Bytes, scale: Bytes) -> Arrays:
    codes = split_bytes(low, 4, 64) | split_bytes(high, 2, 32) * np.uint8(16)
    return {"codes": codes, "scales": _half(scale), "factors": factors.view(np.int8)}


def _iq4_xs(scale: Bytes, high_factors: Bytes, low_factors: Bytes, codes: Bytes) -> Arrays:
    factors = (split_bytes(low_factors, 4) | split_bytes(high_factors, 2) << 4).view(np.int8) - 32
    return _q4_0(scale, codes) | {"factors": factors}


def _mxfp4(exponent: Bytes, codes: Bytes) -> Arrays:
    return {"codes": split_bytes(codes, 4, 16), "scales": power_of_two(exponent)}


def _widened(name: str, weights: int, size: int, group: int, levels: tuple[int, ...]) -> BlockType:
    """A type with no kernel of its own. Each group is a scale times small integers, whose sizes are among `levels`."""
    scheme = Scheme(8, 128, group=group, scale_type="F32")
    return BlockType(name, weights, (size,), scheme, partial(_find_codes, name, group, levels))


def _find_codes(name: str, group: int, levels: tuple[int, ...], blocks: Bytes) -> Arrays:
    import gguf  # for its codebooks

    with np.errstate(all="ignore"):  # a scale that is not finite is reported later
        weights = gguf.dequantize(blocks.reshape(len(blocks), -1), gguf.GGMLQuantizationType[name]).reshape(-1, group)
        least = np.where(weights, abs(weights), np.inf).min(1, keepdims=True)
        least[~weights.any(1)] = 1
        codes, scales, left = np.zeros(weights.shape, np.int8), np.full_like(least, np.nan), np.arange(len(weights))
        for level in levels:  # that the smallest weight may have
            scale = least[left] / np.float32(level)
            rounded = np.rint(weights[left] / scale).astype(np.int8)
            fits = (rounded * scale == weights[left]).all(1)
            codes[left[fits]], scales[left[fits]], left = rounded[fits], scale[fits], left[~fits]
    return {"codes": (codes.view(np.uint8) ^ 0x80).reshape(len(blocks), -1), "scales": scales.reshape(len(blocks), -1)}


_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
Q4_K = Scheme(4, span=256, factor_bits=6, minimum_bits=6, offsets="own")
Q6_K = Scheme(6, 32, group=16, span=256, factor_bits=8)
_Q2_K = Scheme(2, group=16, span=256, factor_bits=4, minimum_bits=4, offsets="own")

FLOAT_IDS = {0: "F32", 1: "F16", 30: "BF16"}
NATIVE_TYPES = {
    2: BlockType("Q4_0", 32, (2, 16), Scheme(4, 8), _q4_0),
    3: BlockType("Q4_1", 32, (2, 2, 16), Scheme(4, offsets="own"), _q4_1),
    6: BlockType("Q5_0", 32, (2, 4, 16), Scheme(5, 16), _q5_0),
    7: BlockType("Q5_1", 32, (2, 2, 4, 16), Scheme(5, offsets="own"), _q5_1),
    8: BlockType("Q8_0", 32, (2, 32), Scheme(8, 128), _q8_0),
    10: BlockType("Q2_K", 256, (16, 64, 2, 2), _Q2_K, _q2_k),
    11: BlockType("Q3_K", 256, (32, 64, 8, 4, 2), Scheme(3, 4, group=16, span=256, factor_bits=6), _q3_k),
    12: BlockType("Q4_K", 256, (2, 2, 12, 128), Q4_K, _q4_k),
    13: BlockType("Q5_K", 256, (2, 2, 12, 32, 128), Q4_K._replace(bits=5), _q5_k),
    14: BlockType("Q6_K", 256, (128, 64, 16, 2), Q6_K, _q6_k),
    20: BlockType("IQ4_NL", 32, (2, 16), Scheme(4, table=_NONLINEAR), _q4_0),
    23: BlockType("IQ4_XS", 256, (2, 2, 4, 128), Scheme(4, table=_NONLINEAR, span=256, factor_bits=6), _iq4_xs),
    39: BlockType("MXFP4", 32, (1, 16), MXFP4, _mxfp4),
}
WIDENED_TYPES = {
    16: _widened("IQ2_XXS", 256, 66, 32, (8, 25, 43)),
    17: _widened("IQ2_XS", 256, 74, 16, (8, 25, 43)),
    18: _widened("IQ3_XXS", 256, 98, 32, (4, 12, 20, 28, 36, 44, 52, 62)),
    19: _widened("IQ1_S", 256, 50, 32, (1, 7, 9)),
    21: _widened("IQ3_S", 256, 110, 32, (1, 3, 5, 7, 9, 11, 13, 15)),
    22: _widened("IQ2_S", 256, 82, 16, (8, 25, 43)),
    29: _widened("IQ1_M", 256, 56, 16, (1, 7, 9)),
    34: _widened("TQ1_0", 256, 54, 32, (1,)),
    35: _widened("TQ2_0", 256, 66, 32, (1, 2)),
    40: _widened("NVFP4", 64, 36, 16, (1, 2, 3, 4, 6, 8, 12)),
}
BLOCK_TYPES = NATIVE_TYPES | WIDENED_TYPES
