"""A mixture of experts. A pair is one row and one of its choices.

Pairs are sorted by expert, so that each expert's weights are read once, and all experts share each phase. Every pair
has its own output, and a row adds its own up in the order of its choices. So nothing depends on the other rows.
"""

from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.activations import SIGMOID, Activation, activate
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.decoder import DecoderStep
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import OVERWRITE, address, copy_bytes
from djl_python.engine.kernels.projection import (
    BLOCK_ROWS,
    Product,
    activate_panel,
    count_blocks,
    encode,
    encode_row,
    locate_block,
    multiply_panel,
)
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.vectors import broadcast, exp, fma, load, store, store_first


class Choices(NamedTuple):
    """Each is `[rows, choices]`."""

    experts: Integers
    weights: Floats


class Route(NamedTuple):
    logits: Floats  # they become the scores
    is_sigmoid: int  # else a softmax
    biases: Floats  # one for each expert. They sway the choice, but not the weights.
    groups: int
    kept_groups: int
    normalizes: int
    epsilon: float
    factors: Floats  # on each expert's weight
    merits: Floats  # [threads, experts + groups]
    choices: Choices


@kernel
def _take_best(merits: Floats) -> int:
    """Ties go to the lower index. Among NaNs it is still a valid one."""
    best, highest = 0, np.float32(-np.inf)
    for index in range(len(merits)):
        if merits[index] > highest:
            best, highest = index, merits[index]
    merits[best] = -np.inf
    return best


@kernel
def _keep_best_groups(merits: Floats, ratings: Floats, kept: int) -> None:
    """A group is rated by the sum of its best two."""
    size = len(merits) // len(ratings)
    for group in range(len(ratings)):
        first = second = np.float32(-np.inf)
        for merit in merits[group * size : (group + 1) * size]:
            first, second = max(first, merit), max(second, min(first, merit))
        ratings[group] = first + second
    for _ in range(kept):
        _take_best(ratings)
    for expert in range(len(merits)):
        if ratings[expert // size] > -np.inf:
            merits[expert] = -np.inf


@kernel
def route(op: Route, thread: PoolThread, step: DecoderStep) -> None:
    count = len(op.biases)
    merits, ratings = op.merits[thread.rank, :count], op.merits[thread.rank, count : count + op.groups]
    for row in phase(thread, step.rows):
        scores, experts, weights = op.logits[row], op.choices.experts[row], op.choices.weights[row]
        peak, total = scores[0], 0.0
        for expert in range(count):
            peak = max(peak, scores[expert])
        for column in range(0, count, LANES):
            logits = load(scores, column)
            store(scores, column, activate(SIGMOID, logits) if op.is_sigmoid else exp(logits - peak))
        for expert in range(count):
            merits[expert] = scores[expert] + op.biases[expert]
            total += scores[expert]
        if op.kept_groups < op.groups:
            _keep_best_groups(merits, ratings, op.kept_groups)
        chosen_total = op.epsilon
        for choice in range(len(experts)):
            experts[choice] = _take_best(merits)
            chosen_total += scores[experts[choice]]
        divisor = chosen_total if op.normalizes else 1.0 if op.is_sigmoid else total
        for choice in range(len(experts)):
            weights[choice] = scores[experts[choice]] / divisor * op.factors[experts[choice]]


class RunExperts(NamedTuple):
    inputs: Floats
    choices: Choices
    up: Product
    activation: Activation
    down: Product
    places: Integers  # [rows, choices]: where each pair is among the sorted ones
    ends: Integers  # for each expert, where its pairs end
    blocks: Integers  # [most_blocks, 3]: an expert, its first pair and its end pair
    # A row for each pair.
    sorted_rows: Floats  # the inputs, and later the outputs
    inner: Floats
    spare: Floats
    width: int
    outputs: Floats
    adds: int


def most_blocks(pairs: int, experts: int) -> int:
    return min(pairs, experts) + pairs // BLOCK_ROWS


_most_blocks = kernel(most_blocks)


@kernel
def _sort(experts: Integers, places: Integers, ends: Integers, blocks: Integers) -> None:
    """A counting sort. Blocks that are left over become empty."""
    for expert in range(len(ends)):
        ends[expert] = 0
    for row in range(len(experts)):
        for expert in experts[row]:
            ends[expert] += 1
    start = used = 0
    for expert in range(len(ends)):
        count, ends[expert] = ends[expert], start
        for block in range(count_blocks(count)):
            first, end = locate_block(block, count)
            blocks[used, 0], blocks[used, 1], blocks[used, 2] = expert, start + first, start + end
            used += 1
        start += count
    for block in range(used, len(blocks)):
        blocks[block, 1] = blocks[block, 2] = 0
    for row in range(len(experts)):
        for choice in range(experts.shape[1]):
            places[row, choice] = ends[experts[row, choice]]
            ends[experts[row, choice]] += 1


@kernel
def _gather(op: RunExperts, row: int) -> None:
    places = op.places[row]
    if len(op.up.encoder):  # rounded once, for all its choices
        encode_row(op.up, op.inputs[row], places[0])
        codes = op.up.codes
        for group in range(codes.shape[1]):
            source = address(codes[places[0], group])
            for place in places[1:]:
                copy_bytes(source, source + (place - places[0]) * codes.strides[0], codes.shape[2])
    else:
        for place in places:
            for column in range(0, op.sorted_rows.shape[1], LANES):
                store(op.sorted_rows[place], column, load(op.inputs[row], column))


@kernel
def run_experts(op: RunExperts, thread: PoolThread, step: DecoderStep) -> None:
    rows, choices, spare = step.rows, op.places.shape[1], op.spare[thread.rank]
    blocks = op.blocks[: _most_blocks(rows * choices, len(op.ends))]
    for _ in phase(thread, 1):
        _sort(op.choices.experts[:rows], op.places, op.ends, blocks)
    for row in phase(thread, rows):
        _gather(op, row)

    for task in phase(thread, len(blocks) * op.up.panels):
        block, panel = divmod(task, op.up.panels)
        expert, first, end = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        if first < end:
            multiply_panel(op.up, expert, panel, op.sorted_rows[first:end], first, spare, OVERWRITE)
            activate_panel(panel, op.activation, spare, spare[:0], op.inner[first:end])
    encode(thread, op.down, op.inner[: rows * choices])
    for task in phase(thread, len(blocks) * op.down.panels):
        block, panel = divmod(task, op.down.panels)
        expert, first, end = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        if first < end:
            target = op.sorted_rows[first:end, panel * PANEL :]
            multiply_panel(op.down, expert, panel, op.inner[first:end], first, target, OVERWRITE)

    for row in phase(thread, rows):
        outputs, places, weights = op.outputs[row], op.places[row], op.choices.weights[row]
        for column in range(0, op.width, LANES):
            total = load(outputs, column) if op.adds else broadcast(0.0)
            for choice in range(choices):
                total = fma(load(op.sorted_rows[places[choice]], column), weights[choice], total)
            store_first(outputs, column, total, op.width - column)
