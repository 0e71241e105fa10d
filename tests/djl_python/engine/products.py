"""One packed matrix by itself."""

import numba
import numpy as np

from djl_python.engine.kernels import layers
from djl_python.engine.kernels.closures import call
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.low_rank import NO_ADAPTERS
from djl_python.engine.kernels.memory import allocate, round_up
from djl_python.engine.kernels.panels import address
from djl_python.engine.kernels.projection import Product, bind_column_reader
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.weights.formats import geometry_of

ROWS = 61  # more than a block


@numba.njit(_nrt=False)
def _read_columns(closure, weights):
    for column in range(len(weights)):
        call(address(closure), (column, weights[column]))


def pack_rows(form, rows, shape):
    geometry = geometry_of(form, 1, *shape)
    geometry.write(data := allocate(geometry.size, dtype=np.uint8), 0, np.arange(shape[0]), rows)
    return geometry.packed(data)


def unpack(packed, shape):
    _read_columns(bind_column_reader(packed), weights := np.empty((shape[0], round_up(shape[1], 256)), np.float32))
    return weights[:, : shape[1]]


def multiply(packed, inputs):
    product = Product.by(packed, packed.rounding.allocate(ROWS)) if packed.rounding else Product.by(packed)
    outputs = np.empty((len(inputs), packed.panels * PANEL), np.float32)
    ThreadPool(1).run(layers.linear, np.pad(inputs, ((0, 0), (0, 32))), product, NO_ADAPTERS, 0, outputs)
    return outputs


def assert_multiplies(packed, weights):
    """Rounding the inputs costs under 1%, and nothing if they are the levels that it rounds to."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(ROWS, weights.shape[1])).astype(np.float32)
    inputs[0], inputs[1], inputs[2] = 0, 127, rng.choice([-127, 127, 5, -90], weights.shape[1])
    inputs[3], inputs[4], inputs[5, 7] = inputs[3] * 1e20, inputs[4] * 1e-15, np.nan
    together, expected = multiply(packed, inputs), inputs.astype(np.float64) @ weights.T
    sizes = np.linalg.norm(inputs.astype(np.float64), axis=1)[:, None] * weights.std()
    errors = abs(together[:, : len(weights)] - expected) / np.maximum(sizes, 1e-300)
    assert errors[:3].max() < 1e-4
    assert np.sqrt(np.mean(np.delete(errors, 5, 0) ** 2, 1)).max() < 0.015
    assert np.isnan(together[5, : len(weights)]).all()
    for count in (1, 2, 3, 5, 48):
        np.testing.assert_array_equal(multiply(packed, inputs[-count:]), together[-count:])
