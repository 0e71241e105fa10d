"""Operations that multiply every row by the same matrix."""

from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels import low_rank, projection
from djl_python.engine.kernels.activations import Activation
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.decoder import DecoderStep
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.operations.rowwise import Runs
from djl_python.engine.kernels.panels import OVERWRITE
from djl_python.engine.kernels.projection import (
    BLOCK_ROWS,
    ONLY,
    Product,
    count_blocks,
    encode_row,
    locate_block,
    multiply_panel,
)
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.vectors import broadcast, load, store, store_first

LOGITS: Floats = np.zeros((0, 0), np.float32)  # as outputs: those of the step


class Project(NamedTuple):
    inputs: Floats
    product: Product
    outputs: Floats
    column: int
    adds: int


@kernel
def project(op: Project, thread: PoolThread, step: DecoderStep) -> None:
    outputs = (op.outputs if len(op.outputs) else step.logits)[:, op.column :]
    projection.project(thread, op.inputs[: step.rows], op.product, ONLY, outputs, np.bool_(op.adds))


class ProjectActivated(NamedTuple):
    inputs: Floats
    product: Product
    activation: Activation
    additions: Floats  # of adapters
    spare: Floats
    outputs: Floats


@kernel
def project_activated(op: ProjectActivated, thread: PoolThread, step: DecoderStep) -> None:
    inputs, spare = op.inputs[: step.rows], op.spare[thread.rank]
    additions = op.additions[: step.rows if len(step.adapters.tiles) else 0]
    projection.project_activated(thread, inputs, op.product, ONLY, op.activation, additions, spare, op.outputs)


class ProjectHeads(NamedTuple):
    """Each head has its own matrix. The product has a block of codes for each thread."""

    inputs: Runs
    product: Product
    heads: int
    width: int  # of a head's outputs
    spare: Floats
    outputs: Runs


@kernel
def project_heads(op: ProjectHeads, thread: PoolThread, step: DecoderStep) -> None:
    spare, first_code = op.spare[thread.rank], thread.rank * BLOCK_ROWS
    for task in phase(thread, count_blocks(step.rows) * op.heads):
        block, head = divmod(task, op.heads)
        first, end = locate_block(block, step.rows)
        inputs = op.inputs.rows[first:end, op.inputs.column + head * op.inputs.stride :]
        for row in range(len(inputs) if len(op.product.encoder) else 0):
            encode_row(op.product, inputs[row], first_code + row)
        for panel in range(op.product.panels):
            multiply_panel(op.product, head, panel, inputs, first_code, spare, OVERWRITE)
            for row in range(first, end):
                target = op.outputs.rows[row, op.outputs.column + head * op.outputs.stride :]
                for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
                    store_first(target, column, load(spare[row - first], column % PANEL), op.width - column)


class AddAdapters(NamedTuple):
    inputs: Floats
    site: int
    outputs: Floats
    clears: int  # the outputs first


@kernel
def add_adapters(op: AddAdapters, thread: PoolThread, step: DecoderStep) -> None:
    if op.clears and len(step.adapters.tiles):
        for row in phase(thread, step.rows):
            for column in range(0, op.outputs.shape[1], LANES):
                store(op.outputs[row], column, broadcast(0.0))
    low_rank.add_low_rank(thread, op.inputs, step.adapters, op.site, op.outputs)
