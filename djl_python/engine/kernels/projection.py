"""Weight matrices: how they are packed into panels, and the phases that multiply by them."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from djl_python.engine.kernels.activations import Activation, activate, activate_gated
from djl_python.engine.kernels.closures import bind, call
from djl_python.engine.kernels.compiler import entry_point, instruction, kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import OVERWRITE, address, multiply, widen
from djl_python.engine.kernels.quantization import QuantizedRows, encode, rotate
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.tiles import STRIPES
from djl_python.engine.kernels.vectors import load, store

# Rows that pass over all panels before the next rows start. Their inputs stay in the second-level cache.
BLOCK_ROWS = 48

ONLY: Any = np.int64(0)  # of a stack of one. For a plain 0 Numba would compile `project` again.
NO_CODES: QuantizedRows = np.zeros((0, 0), np.int8)

# Those of `_multiply_panel`, after the first.
_PRODUCT_TYPES = (
    *(types.int64, types.int64),
    *(types.float32[:, :], types.int8[:, :], types.float32[:, :], types.boolean),
)


class Matrices(NamedTuple):
    """A stack of one shape, such as a layer's experts. An absent array has no columns."""

    panels: NDArray[Any]  # [matrices, panels, steps / STRIPES, STRIPES, step], in one of the formats of `tiles`
    scales: Floats  # [matrices, columns], for int8
    biases: Floats  # [matrices, columns]


class Product(NamedTuple):
    """Multiplies by `Matrices`. Its type is the same for every format, so its callers are compiled once."""

    closure: Integers
    panels: int
    code_depth: int  # how many entries of a row must first be rounded to 8 bits; 0 for floating-point weights

    @classmethod
    def by(cls, matrices: Matrices) -> "Product":
        _, panels, steps, *_ = matrices.panels.shape
        code_depth = 4 * STRIPES * steps if matrices.scales.size else 0
        return cls(bind(_multiply_panel, matrices, _PRODUCT_TYPES), panels, code_depth)


@entry_point
def pack(weight: NDArray[Any], columns: NDArray[np.int64], panels: NDArray[Any]) -> None:
    """Lay row `i` of `weight` into column `columns[i]` of the panels, whose steps are `PANEL` wide here."""
    for row in range(len(weight)):
        panel, column = panels[columns[row] // PANEL], columns[row] % PANEL
        for index in range(weight.shape[1]):
            panel[index // STRIPES, index % STRIPES, column] = weight[row, index]


@instruction
def _if_int8(_: Any, panels: Any, value: Any, otherwise: Any) -> Any:
    """Settled while compiling, so the two may differ in type."""
    which = 1 if panels.dtype == types.int32 else 2
    return (panels, value, otherwise)[which](panels, value, otherwise), lambda *call: call[3][which]


@kernel
def _read_column(panel: NDArray[Any], column: int, scale: Floats | None, spare: Floats, target: Floats) -> None:
    steps = len(panel) * STRIPES
    if scale is None:
        for step in range(steps):
            widen(panel[:, step % STRIPES], step // STRIPES, spare)
            target[step] = spare[column]
    if scale is not None:  # Numba drops a branch by its own test only
        for index in range(4 * steps):
            quad = panel[index // 4 // STRIPES, index // 4 % STRIPES, column]
            target[index] = np.float32((quad >> 8 * (index % 4) & 255) - 128) * scale[0]
        rotate(target, 4 * steps)


@kernel
def read_column(matrix: Matrices, column: int, spare: Floats, target: Floats) -> None:
    """Widen one column into `target`. Embeddings are read so, which lets a tied model hold them once."""
    scale = _if_int8(matrix.panels, matrix.scales[0, column:], None)
    _read_column(matrix.panels[0, column // PANEL], column % PANEL, scale, spare, target)


@kernel
def _multiply_panel(
    matrices: Matrices, index: int, panel: int, rows: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    weights, bias = matrices.panels[index, panel], matrices.biases[index]
    scales, upcoming = address(matrices.scales[index]) + 4 * PANEL * panel, matrices.panels.strides[1]
    multiply(_if_int8(weights, codes, rows), weights, scales, outputs, adds, address(weights) + upcoming)
    if len(bias):
        for row in range(len(rows)):
            for lane in range(0, PANEL, LANES):
                store(outputs[row], lane, load(outputs[row], lane) + load(bias, panel * PANEL + lane))


@kernel
def multiply_panel(
    product: Product, index: int, panel: int, rows: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    """`rows` times one panel of matrix `index`, into `outputs[:, :PANEL]`. int8 weights take `codes` for the rows."""
    call(address(product.closure), (index, panel, rows, codes, outputs, adds))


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
    codes: QuantizedRows,
    product: Product,
    index: int,
    outputs: Floats,
    adds: np.bool_,
) -> None:
    """Set `outputs` to `inputs @ matrix + bias`, or add that to it."""
    encode(thread, inputs, product.code_depth, codes)
    for task in phase(thread, count_blocks(len(inputs)) * product.panels):
        block, panel = divmod(task, product.panels)
        first, end = locate_block(block, len(inputs))
        target = outputs[first:end, panel * PANEL :]
        multiply_panel(product, index, panel, inputs[first:end], codes[first:end], target, adds)


@kernel
def project_activated(
    thread: PoolThread,
    inputs: Floats,
    codes: QuantizedRows,
    product: Product,
    index: int,
    activation: Activation,
    additions: Floats,
    spare: Floats,
    outputs: Floats,
) -> None:
    """`spare` is this thread's `[BLOCK_ROWS, PANEL]`."""
    encode(thread, inputs, product.code_depth, codes)
    for task in phase(thread, count_blocks(len(inputs)) * product.panels):
        block, panel = divmod(task, product.panels)
        first, end = locate_block(block, len(inputs))
        multiply_panel(product, index, panel, inputs[first:end], codes[first:end], spare, OVERWRITE)
        activate_panel(panel, activation, spare, additions[first:end], outputs[first:end])
