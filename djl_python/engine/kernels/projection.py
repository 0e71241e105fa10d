"""The phases that multiply rows by a weight matrix of any format."""

from typing import NamedTuple

import numpy as np
from numba import types

from djl_python.engine.kernels.activations import Activation, activate, activate_gated
from djl_python.engine.kernels.closures import bind, call
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.formats import Packed, QuantizedRows
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import OVERWRITE, ZERO, address
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.vectors import load, store

# Rows that pass over all panels before the next rows start. Their inputs stay in the second-level cache.
BLOCK_ROWS = 48

ONLY = ZERO  # of a stack of one
NO_CODES: QuantizedRows = np.zeros((2, 2, 2), np.int8).swapaxes(0, 1)  # of the type that real ones have

_ROWS, _CODES = types.float32[:, :], types.int8[:, :, :]


class Product(NamedTuple):
    """Multiplies by a `Packed`. Its type is the same for every format, so its callers are compiled once."""

    closure: Integers
    panels: int
    biases: Floats
    encoder: Integers  # a closure; or empty, for weights that take floats
    codes: QuantizedRows  # where the encoder writes

    @classmethod
    def by(cls, packed: Packed, codes: QuantizedRows = NO_CODES) -> "Product":
        encoder = np.zeros(0, np.int64)
        if rounding := packed.rounding:
            encoder = bind(rounding.encode, rounding.record, (types.float32[::1], _CODES, types.int64))
        return cls(bind_multiply(packed), packed.panels, packed.biases, encoder, codes)


def bind_multiply(packed: Packed) -> Integers:
    return bind(packed.multiply, packed.record, (types.int64, types.int64, _ROWS, _CODES, _ROWS, types.boolean))


def bind_column_reader(packed: Packed) -> Integers:
    return bind(packed.read_column, packed.record, (types.int64, types.float32[::1]))


@kernel
def call_multiply(
    closure: Integers, index: int, panel: int, rows: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    call(address(closure), (index, panel, rows, codes, outputs, adds))


@kernel
def encode_row(product: Product, row: Floats, index: int) -> None:
    """Into `product.codes[index]`."""
    call(address(product.encoder), (row, product.codes, index))


@kernel
def encode(thread: PoolThread, product: Product, rows: Floats) -> None:
    if len(product.encoder):
        for row in phase(thread, len(rows)):
            encode_row(product, rows[row], row)


@kernel
def multiply_panel(
    product: Product, index: int, panel: int, rows: Floats, first: int, outputs: Floats, adds: np.bool_
) -> None:
    """`rows` times one panel of matrix `index`, into `outputs[:, :PANEL]`. Their codes begin at `first`."""
    call_multiply(product.closure, index, panel, rows, product.codes[first : first + len(rows)], outputs, adds)
    if product.biases.shape[1]:
        for row in range(len(rows)):
            for lane in range(0, PANEL, LANES):
                store(outputs[row], lane, load(outputs[row], lane) + load(product.biases[index], panel * PANEL + lane))


@kernel
def activate_panel(panel: int, activation: Activation, sums: Floats, additions: Floats, outputs: Floats) -> None:
    """Finish a panel of an MLP's first product. A gated one holds `LANES` gate columns, then the matching up columns.

    If `additions` has rows, they join the sums first. They hold all gate columns, then all up columns.
    """
    column = panel * (LANES if activation.gated_width else PANEL)
    for row in range(len(outputs)):
        first, second = load(sums[row], 0), load(sums[row], LANES)
        if len(additions):
            first = first + load(additions[row], column)
            second = second + load(additions[row], column + (activation.gated_width or LANES))
        if activation.gated_width:
            store(outputs[row], column, activate_gated(activation, first, second))
        else:
            store(outputs[row], column, activate(activation.kind, first))
            store(outputs[row], column + LANES, activate(activation.kind, second))


@kernel
def count_blocks(rows: int) -> int:
    return (rows + BLOCK_ROWS - 1) // BLOCK_ROWS


@kernel
def locate_block(block: int, rows: int) -> tuple[int, int]:
    """Its first row and its end row. Blocks are about equal, so that none is thin."""
    if rows <= BLOCK_ROWS:
        return 0, rows
    blocks, dozens = count_blocks(rows), (rows + 11) // 12  # a dozen rows are whole tiles
    return dozens * block // blocks * 12, min(rows, dozens * (block + 1) // blocks * 12)


@kernel
def project(
    thread: PoolThread,
    inputs: Floats,
    product: Product,
    index: int,
    outputs: Floats,
    adds: np.bool_,
) -> None:
    """Set `outputs` to `inputs @ matrix + bias`, or add that to it."""
    encode(thread, product, inputs)
    for task in phase(thread, count_blocks(len(inputs)) * product.panels):
        block, panel = divmod(task, product.panels)
        first, end = locate_block(block, len(inputs))
        target = outputs[first:end, panel * PANEL :]
        multiply_panel(product, index, panel, inputs[first:end], first, target, adds)


@kernel
def project_activated(
    thread: PoolThread,
    inputs: Floats,
    product: Product,
    index: int,
    activation: Activation,
    additions: Floats,
    spare: Floats,
    outputs: Floats,
) -> None:
    """`spare` is this thread's `[BLOCK_ROWS, PANEL]`."""
    encode(thread, product, inputs)
    for task in phase(thread, count_blocks(len(inputs)) * product.panels):
        block, panel = divmod(task, product.panels)
        first, end = locate_block(block, len(inputs))
        multiply_panel(product, index, panel, inputs[first:end], first, spare, OVERWRITE)
        activate_panel(panel, activation, spare, additions[first:end], outputs[first:end])
