"""Weight matrices: how they are packed into panels, and the phases that multiply by them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.compiler import entry_point, kernel
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.panels import OVERWRITE, address, multiply, widen
from djl_python.engine.kernels.quantization import QuantizedRows, encode, quantized_or, rotate
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.tiles import STRIPES
from djl_python.engine.kernels.vectors import Vector, broadcast, exp, fma, load, maximum, store, where_less

# Rows that pass over all panels before the next rows start. Their inputs stay in the second-level cache.
BLOCK_ROWS = 48

ONLY_LAYER: Any = np.int64(0)  # for a plain 0 Numba would compile `project` again


class Matrices(NamedTuple):
    """One for each layer. An absent array has no columns."""

    panels: NDArray[Any]  # [layers, panels, steps / STRIPES, STRIPES, step], in one of the formats of `tiles`
    scales: Floats  # [layers, columns], for int8
    biases: Floats  # [layers, columns]


@entry_point
def pack(weight: NDArray[Any], columns: NDArray[np.int64], panels: NDArray[Any]) -> None:
    """Lay row `i` of `weight` into column `columns[i]` of the panels, whose steps are `PANEL` wide here."""
    for row in range(len(weight)):
        panel, column = panels[columns[row] // PANEL], columns[row] % PANEL
        for index in range(weight.shape[1]):
            panel[index // STRIPES, index % STRIPES, column] = weight[row, index]


@kernel
def read_column(matrix: Matrices, column: int, quantized: QuantizedRows | None, spare: Floats, target: Floats) -> None:
    """Widen one column into `target`. Embeddings are read so, which lets a tied model hold them once."""
    panel = matrix.panels[0, column // PANEL]
    steps = len(panel) * STRIPES
    if quantized is None:
        for step in range(steps):
            widen(panel[:, step % STRIPES], step // STRIPES, spare)
            target[step] = spare[column % PANEL]
    if quantized is not None:  # Numba drops a branch by its own test only
        for index in range(4 * steps):
            quad = panel[index // 4 // STRIPES, index // 4 % STRIPES, column % PANEL]
            target[index] = np.float32((quad >> 8 * (index % 4) & 255) - 128) * matrix.scales[0, column]
        rotate(target, 4 * steps)


@kernel
def _multiply_panel(
    inputs: Floats | QuantizedRows, matrix: Matrices, layer: int, panel: int, outputs: Floats, accumulate: np.bool_
) -> None:
    weights, bias = matrix.panels[layer, panel], matrix.biases[layer]
    scales = address(matrix.scales[layer]) + 4 * PANEL * panel
    multiply(inputs, weights, scales, outputs, accumulate, address(weights) + matrix.panels.strides[1])
    if len(bias):
        for row in range(len(inputs)):
            for lane in range(0, PANEL, LANES):
                store(outputs[row], lane, load(outputs[row], lane) + load(bias, panel * PANEL + lane))


@kernel
def _byte_depth(matrix: Matrices) -> int:
    """Of int8 weights, which come four to a step."""
    return 4 * STRIPES * len(matrix.panels[0, 0])


@kernel
def _count_tasks(rows: int, panels: int) -> int:
    return (rows + BLOCK_ROWS - 1) // BLOCK_ROWS * panels


@kernel
def _locate(task: int, rows: int, panels: int) -> tuple[int, int, int]:
    """A task's first row, end row and panel. Blocks are about equal, so that none is thin."""
    if rows <= BLOCK_ROWS:
        return 0, rows, task
    blocks, dozens = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS, (rows + 11) // 12  # a dozen rows are whole tiles
    block, panel = divmod(task, panels)
    return dozens * block // blocks * 12, min(rows, dozens * (block + 1) // blocks * 12), panel


@kernel
def project(
    thread: PoolThread,
    inputs: Floats,
    quantized: QuantizedRows | None,
    matrix: Matrices,
    layer: int,
    outputs: Floats,
    accumulate: np.bool_,
) -> None:
    """Set `outputs` to `inputs @ matrix + bias`, or add that to it."""
    encode(thread, inputs, _byte_depth(matrix), quantized)
    rows, panels = len(inputs), matrix.panels.shape[1]
    for task in phase(thread, _count_tasks(rows, panels)):
        first, end, panel = _locate(task, rows, panels)
        block = quantized_or(quantized, inputs)[first:end]
        _multiply_panel(block, matrix, layer, panel, outputs[first:end, panel * PANEL :], accumulate)


@kernel
def project_gated(
    thread: PoolThread,
    inputs: Floats,
    quantized: QuantizedRows | None,
    matrix: Matrices,
    layer: int,
    additions: Floats,
    spare: Floats,
    outputs: Floats,
) -> None:
    """Set `outputs` to `silu(gate) * up`. Each panel holds `LANES` gate columns, then the matching up columns.

    If `additions` has rows, the first half of each joins the gate and the second the up. They are left as zeros.
    """
    encode(thread, inputs, _byte_depth(matrix), quantized)
    rows, panels = len(inputs), matrix.panels.shape[1]
    for task in phase(thread, _count_tasks(rows, panels)):
        first, end, panel = _locate(task, rows, panels)
        _multiply_panel(quantized_or(quantized, inputs)[first:end], matrix, layer, panel, spare[:, :PANEL], OVERWRITE)
        for row in range(end - first):
            gate, up = load(spare[row], 0), load(spare[row], LANES)
            if len(additions):
                to_gate, to_up = additions[first + row], additions[first + row, additions.shape[1] // 2 :]
                gate, up = gate + load(to_gate, panel * LANES), up + load(to_up, panel * LANES)
                store(to_gate, panel * LANES, broadcast(0.0))
                store(to_up, panel * LANES, broadcast(0.0))
            store(outputs[first + row], panel * LANES, gate / (1.0 + exp(0.0 - maximum(gate, -88.0))) * up)


@kernel
def _gelu(x: Vector) -> Vector:
    """x times the normal distribution up to x, by formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 / 2**0.5, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * series * t * exp(-0.5 * x * x)
    return x * where_less(x, 0.0, tail, 1.0 - tail)


@kernel
def project_gelu(thread: PoolThread, inputs: Floats, matrix: Matrices, layer: int, outputs: Floats) -> None:
    rows, panels = len(inputs), matrix.panels.shape[1]
    for task in phase(thread, _count_tasks(rows, panels)):
        first, end, panel = _locate(task, rows, panels)
        _multiply_panel(inputs[first:end], matrix, layer, panel, outputs[first:end, panel * PANEL :], OVERWRITE)
        for row in range(first, end):
            for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
                store(outputs[row], column, _gelu(load(outputs[row], column)))
