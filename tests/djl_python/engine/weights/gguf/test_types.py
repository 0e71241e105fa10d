"""Each type of block, from the file's bytes to a product, against the `gguf` package."""

import gguf
import numpy as np
import pytest

from djl_python.engine.weights.gguf.blocks import BLOCK_TYPES, NATIVE_TYPES
from tests.djl_python.engine.products import assert_multiplies, pack_rows, unpack
from tests.gguf_files import Type, random_blocks

SHAPE = 37, 512
# Between them they have every feature of a scheme. The rest are thorough.
USUAL = Type.Q4_0, Type.Q5_1, Type.Q3_K, Type.Q4_K, Type.Q6_K, Type.IQ4_XS, Type.IQ2_S


def case(kind):
    blocks = random_blocks(kind, SHAPE)
    return BLOCK_TYPES[kind].decode(blocks), gguf.dequantize(blocks, kind)


@pytest.mark.parametrize("kind", list(map(Type, BLOCK_TYPES)), ids=lambda kind: kind.name)
def test_codes_and_scales_give_exactly_the_files_weights(kind):
    rows, expected = case(kind)
    np.testing.assert_array_equal(rows.floats(), expected)
    assert (BLOCK_TYPES[kind].name, BLOCK_TYPES[kind].weights, BLOCK_TYPES[kind].size) == (
        kind.name,
        *gguf.GGML_QUANT_SIZES[kind],
    )


@pytest.mark.parametrize("block", NATIVE_TYPES.values(), ids=lambda block: block.name)
def test_a_packed_matrix_is_hardly_larger_than_in_its_file(block):
    assert block.scheme.span_bytes / block.scheme.span < 1.06 * block.size / block.weights


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[] if kind in USUAL else pytest.mark.thorough, id=kind.name)
        for kind in map(Type, BLOCK_TYPES)
    ],
)
def test_the_kernels_read_exactly_those_weights(kind):
    rows, expected = case(kind)
    packed = pack_rows(rows.scheme, rows, SHAPE)
    np.testing.assert_array_equal(unpack(packed, SHAPE), expected)
    assert_multiplies(packed, expected)
