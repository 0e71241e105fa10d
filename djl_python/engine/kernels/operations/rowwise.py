"""Operations in which each row is a task of its own."""

from typing import NamedTuple

from djl_python.engine.kernels.activations import activate, clamp, soft_cap
from djl_python.engine.kernels.closures import call
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.decoder import DecoderStep
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.norms import layer_norm, rms_norm
from djl_python.engine.kernels.panels import address
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.vectors import broadcast, load, store, store_first

EMBEDDED = -1  # as a token: the caller has written its embedding to the target

COPY, ADD, MULTIPLY, MULTIPLY_BY_FIRST, CLAMP = range(5)


class ReadEmbeddings(NamedTuple):
    read_column: Integers  # a closure. A token is a column, so a tied model holds its embeddings once.
    by_position: int
    scale: float
    width: int
    target: Floats


@kernel
def embed(op: ReadEmbeddings, thread: PoolThread, step: DecoderStep) -> None:
    for row in phase(thread, step.rows):
        index, target = (step.batch.positions if op.by_position else step.batch.tokens)[row], op.target[row]
        if index != EMBEDDED:
            call(address(op.read_column), (index, target))
            for column in range(0, op.width, LANES):
                store(target, column, load(target, column) * op.scale)
        for column in range(op.width, len(target)):  # sums may have left a NaN there
            target[column] = 0


class Normalize(NamedTuple):
    source: Floats
    source_column: int
    weights: Floats  # [groups, size]
    biases: Floats  # the same for LayerNorm, and empty for RMS norm
    epsilon: float
    target: Floats
    target_column: int


@kernel
def normalize(op: Normalize, thread: PoolThread, step: DecoderStep) -> None:
    groups, size = op.weights.shape
    for row in phase(thread, step.rows):
        for group in range(groups):
            source = op.source[row, op.source_column + group * size :]
            target = op.target[row, op.target_column + group * size :]
            if len(op.biases):
                layer_norm(source, op.weights[group], op.biases[group], op.epsilon, target)
            else:
                rms_norm(source, op.weights[group], op.epsilon, target)


class Runs(NamedTuple):
    """Evenly spaced runs of each row, such as one for each head."""

    rows: Floats
    column: int = 0
    stride: int = 0


class Combine(NamedTuple):
    """`target = how(target, activation(source) * number)`, or for CLAMP, `source` kept within `±number`."""

    how: int
    source: Runs
    target: Runs
    width: int
    number: float = 1.0
    activation: int = 0
    runs: int = 1


@kernel
def combine(op: Combine, thread: PoolThread, step: DecoderStep) -> None:
    for row in phase(thread, step.rows):
        for run in range(op.runs):
            source = op.source.rows[row, op.source.column + run * op.source.stride :]
            target = op.target.rows[row, op.target.column + run * op.target.stride :]
            for column in range(0, op.width, LANES):
                given = broadcast(source[0]) if op.how == MULTIPLY_BY_FIRST else load(source, column)
                value = clamp(given, op.number) if op.how == CLAMP else activate(op.activation, given) * op.number
                if op.how == ADD:
                    value = load(target, column) + value
                elif op.how in (MULTIPLY, MULTIPLY_BY_FIRST):
                    value = load(target, column) * value
                store_first(target, column, value, op.width - column)


class KeepLogitRows(NamedTuple):
    rows: Floats


@kernel
def keep_logit_rows(op: KeepLogitRows, thread: PoolThread, step: DecoderStep) -> None:
    """Move them to the top. They rise, so one thread can do that in place."""
    kept = step.batch.logit_rows
    for _ in phase(thread, int(0 < len(kept) < step.rows)):
        for row in range(len(kept)):
            source, target = op.rows[kept[row]], op.rows[row]
            for column in range(0, len(target), LANES):
                store(target, column, load(source, column))


class ScaleLogits(NamedTuple):
    width: int
    scale: float
    cap: float  # or 0


@kernel
def scale_logits(op: ScaleLogits, thread: PoolThread, step: DecoderStep) -> None:
    for row in phase(thread, step.rows):
        for column in range(0, op.width, LANES):
            scaled = load(step.logits[row], column) * op.scale
            store(step.logits[row], column, soft_cap(scaled, op.cap) if op.cap else scaled)
