"""Weight matrices: how they are packed into panels, and the phases that multiply by them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import entry_point, kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.panels import OVERWRITE, STRANDS, address, multiply, widen
from djl_python.engine.kernels.team import Member, phase
from djl_python.engine.kernels.vectors import Vector, exp, fma, load, maximum, store, where_less

Packed = NDArray[Any]  # [panels, depth / STRANDS, STRANDS, panel row], in one of the formats of `panels`

# Rows that pass over all panels before the next rows start. Their inputs stay in the second-level cache.
BLOCK_ROWS = 48


@entry_point
def pack(weight: NDArray[Any], columns: NDArray[np.int64], panels: NDArray[Any]) -> None:
    """Lay row `i` of `weight` into column `columns[i]` of the panels, whose rows are `PANEL` wide here."""
    for row in range(len(weight)):
        panel, column = panels[columns[row] // PANEL], columns[row] % PANEL
        for index in range(weight.shape[1]):
            panel[index // STRANDS, index % STRANDS, column] = weight[row, index]


@kernel
def read_column(matrix: Packed, column: int, spare: Floats, target: Floats) -> None:
    """Widen one column into `target`. Embeddings are read so, which lets a tied model hold them once."""
    panel = matrix[column // PANEL]
    for index in range(len(panel) * STRANDS):
        widen(panel[:, index % STRANDS], index // STRANDS, spare)
        target[index] = spare[column % PANEL]


@kernel
def _multiply_panel(
    inputs: Floats, matrix: Packed, bias: Floats, panel: int, outputs: Floats, accumulate: np.bool_
) -> None:
    weights = matrix[panel]
    multiply(inputs, weights, outputs, accumulate, address(weights) + matrix.strides[0])
    if len(bias):
        for row in range(len(inputs)):
            for lane in range(0, PANEL, LANES):
                store(outputs[row], lane, load(outputs[row], lane) + load(bias, panel * PANEL + lane))


@kernel
def _count_blocks(inputs: Floats) -> int:
    return (len(inputs) + BLOCK_ROWS - 1) // BLOCK_ROWS


@kernel
def _locate(task: int, inputs: Floats, matrix: Packed) -> tuple[int, int, int]:
    """A task's first row, end row and panel. Blocks are of even size, so that none is thin."""
    rows, blocks = len(inputs), _count_blocks(inputs)
    block, panel = divmod(task, len(matrix))
    return rows * block // blocks, rows * (block + 1) // blocks, panel


@kernel
def project(
    member: Member, inputs: Floats, matrix: Packed, bias: Floats, outputs: Floats, accumulate: np.bool_
) -> None:
    """Set `outputs` to `inputs @ matrix + bias`, or add that to it. An empty bias is none."""
    for task in phase(member, _count_blocks(inputs) * len(matrix)):
        first, end, panel = _locate(task, inputs, matrix)
        _multiply_panel(inputs[first:end], matrix, bias, panel, outputs[first:end, panel * PANEL :], accumulate)


@kernel
def project_gated(member: Member, inputs: Floats, matrix: Packed, bias: Floats, spare: Floats, outputs: Floats) -> None:
    """Set `outputs` to `silu(gate) * up`. Each panel holds `LANES` gate columns, then the matching up columns."""
    for task in phase(member, _count_blocks(inputs) * len(matrix)):
        first, end, panel = _locate(task, inputs, matrix)
        _multiply_panel(inputs[first:end], matrix, bias, panel, spare[:, :PANEL], OVERWRITE)
        for row in range(end - first):
            gate, up = load(spare[row], 0), load(spare[row], LANES)
            store(outputs[first + row], panel * LANES, gate / (1.0 + exp(0.0 - maximum(gate, -88.0))) * up)


@kernel
def _gelu(x: Vector) -> Vector:
    """x times the normal distribution up to x, by formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 / 2**0.5, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * series * t * exp(-0.5 * x * x)
    return x * where_less(x, 0.0, tail, 1.0 - tail)


@kernel
def project_gelu(member: Member, inputs: Floats, matrix: Packed, bias: Floats, outputs: Floats) -> None:
    for task in phase(member, _count_blocks(inputs) * len(matrix)):
        first, end, panel = _locate(task, inputs, matrix)
        _multiply_panel(inputs[first:end], matrix, bias, panel, outputs[first:end, panel * PANEL :], OVERWRITE)
        for row in range(first, end):
            for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
                store(outputs[row], column, _gelu(load(outputs[row], column)))
