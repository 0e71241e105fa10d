"""Matrices of floats, or of the int8 that `quantization` makes. `tiles` has their inner loops."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels import amx
from djl_python.engine.kernels.compiler import entry_point, kernel
from djl_python.engine.kernels.formats import Packed, QuantizedRows
from djl_python.engine.kernels.host import PANEL, UNIT
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.panels import address, if_int8, multiply, on_stack, widen
from djl_python.engine.kernels.quantization import rotate, rotated
from djl_python.engine.kernels.tiles import STRIPES

_MOST_ROWS_WITHOUT_AMX = UNIT.byte_rows
_step_of_floats = on_stack(PANEL)


class Matrices(NamedTuple):
    panels: NDArray[Any]  # [matrices, panels, steps / STRIPES, STRIPES, step], in one of the formats of `tiles`
    scales: Floats  # [matrices, columns] for int8, and else with no columns


def plain(matrices: Matrices) -> Packed:
    _, panels, steps, *_ = matrices.panels.shape
    rounding = rotated(4 * STRIPES * steps) if matrices.scales.size else None
    on_amx = rounding and amx.serves(np.int32)
    return Packed(matrices, panels, _multiply_tall_on_amx if on_amx else _multiply_panel, _read_column, rounding)


@entry_point
def pack(weight: NDArray[Any], columns: NDArray[np.int64], panels: NDArray[Any]) -> None:
    """Lay row `i` of `weight` into column `columns[i]` of the panels, whose steps are `PANEL` wide here."""
    for row in range(len(weight)):
        panel, column = panels[columns[row] // PANEL], columns[row] % PANEL
        for index in range(weight.shape[1]):
            panel[index // STRIPES, index % STRIPES, column] = weight[row, index]


@kernel
def _widen_column(panel: NDArray[Any], column: int, scale: Floats | None, target: Floats) -> None:
    steps, spare = len(panel) * STRIPES, _step_of_floats()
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
def _read_column(matrix: Matrices, column: int, target: Floats) -> None:
    scale = if_int8(matrix.panels, matrix.scales[0, column:], None)
    _widen_column(matrix.panels[0, column // PANEL], column % PANEL, scale, target)


@kernel
def _multiply_panel(
    matrices: Matrices, index: int, panel: int, rows: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    weights = matrices.panels[index, panel]
    scales, upcoming = address(matrices.scales[index]) + 4 * PANEL * panel, matrices.panels.strides[1]
    multiply(if_int8(weights, codes, rows), weights, scales, outputs, adds, address(weights) + upcoming)


@kernel
def _multiply_tall_on_amx(
    matrices: Matrices, index: int, panel: int, rows: Floats, codes: QuantizedRows, outputs: Floats, adds: np.bool_
) -> None:
    if len(codes) <= _MOST_ROWS_WITHOUT_AMX:
        _multiply_panel(matrices, index, panel, rows, codes, outputs, adds)
    else:
        amx.multiply(
            codes, matrices.panels[index, panel], address(matrices.scales[index]) + 4 * PANEL * panel, outputs, adds
        )
