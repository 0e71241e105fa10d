"""Kernel building blocks against numpy. `test_agreement` covers them together."""

import numba
import numpy as np
import pytest

from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.panels import OVERWRITE, multiply
from djl_python.engine.kernels.thread_pool import ThreadPool, join, phase
from djl_python.engine.kernels.vectors import exp, load, store


@numba.njit
def exp_in_place(values):
    for index in range(0, len(values), LANES):
        store(values, index, exp(load(values, index)))


@numba.njit
def product(inputs, panel, outputs):
    multiply(inputs, panel, 0, outputs, OVERWRITE, 0)


@numba.njit(nogil=True, _nrt=False)
def count_in_phases(member, counts):
    for row in range(1, len(counts)):
        for task in phase(member, counts.shape[1]):
            counts[row, task] += counts[row - 1, -1 - task] + 1
    join(member)


def test_exp_is_accurate():
    points = np.linspace(-87, 88, 2**18, dtype=np.float32)
    exp_in_place(values := points.copy())
    np.testing.assert_array_max_ulp(values, np.exp(points.astype(np.float64)).astype(np.float32), 3)


def test_exp_is_exact_where_masking_relies_on_it():
    exp_in_place(values := np.resize(np.float32([0, -np.inf, -1e30, np.nan]), LANES))
    np.testing.assert_array_equal(values[:4], [1, 0, 0, np.nan])


def test_a_rows_product_has_the_same_bits_in_any_tile():
    rng = np.random.default_rng(0)
    inputs, panel = rng.normal(size=(30, 77)).astype("f4"), rng.normal(size=(77, PANEL)).astype("f4")
    product(inputs, panel, together := np.empty((30, PANEL), "f4"))
    np.testing.assert_allclose(together, inputs @ panel, atol=1e-4)
    for rows in range(1, 30):
        product(inputs[-rows:], panel, part := np.empty((rows, PANEL), "f4"))
        np.testing.assert_array_equal(part, together[-rows:])


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_task_runs_once_and_after_the_phase_before(threads):
    thread_pool = ThreadPool(threads)
    for tasks in (1, 3, 50) * 10:
        thread_pool.run(count_in_phases, counts := np.zeros((200, tasks), np.int64))
        assert (counts == np.arange(200)[:, None]).all()
    thread_pool.close()
