"""The causal convolution and the scan of recurrent layers.

Both go token by token, in prefill as in decode, so a state depends on the tokens alone and not on where a prompt was
cut. A task works on a copy of its part of one sequence's state, and saves that wherever the step asks.
"""

import math
from typing import NamedTuple

from djl_python.engine.kernels.activations import activate
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.decoder import DecoderStep, StateBatch
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.thread_pool import PoolThread, phase
from djl_python.engine.kernels.vectors import Vector, broadcast, fma, load, store, store_first

CHANNELS_AT_ONCE = 128


@kernel
def _restore(slots: Floats, slot: int, offset: int, state: Floats) -> None:
    for index in range(0, len(state), LANES):
        store(state, index, load(slots[slot], offset + index) if slot >= 0 else broadcast(0.0))


@kernel
def _save(state: Floats, batch: StateBatch, run: int, save: int, row: int, slots: Floats, offset: int) -> int:
    """Make the saves that are due after `row`, and return the next one."""
    while save < batch.runs[run, 4] and batch.saves[save, 0] == row:
        target = slots[batch.saves[save, 1], offset:]
        for index in range(0, len(state), LANES):
            store(target, index, load(state, index))
        save += 1
    return save


class Convolve(NamedTuple):
    cache: Floats  # [slots, floats]
    offset: int  # in a slot, of the last inputs: [parts, taps - 1, CHANNELS_AT_ONCE]
    source: Floats
    column: int
    weights: Floats  # [taps, channels padded with zeros to whole parts]; the last tap is on the current token
    biases: Floats
    activation: int
    scratch: Floats  # [threads, (taps - 1) * CHANNELS_AT_ONCE]
    target: Floats


@kernel
def convolve(op: Convolve, thread: PoolThread, step: DecoderStep) -> None:
    runs, parts, history = step.states.runs, len(op.biases) // CHANNELS_AT_ONCE, op.scratch[thread.rank]
    earlier = len(op.weights) - 1
    for task in phase(thread, len(runs) * parts):
        run, part = divmod(task, parts)
        offset, save = op.offset + part * len(history), runs[run, 3]
        _restore(op.cache, runs[run, 2], offset, history)
        for row in range(runs[run, 0], runs[run, 1]):
            for lane in range(0, CHANNELS_AT_ONCE, LANES):
                channel = part * CHANNELS_AT_ONCE + lane
                given = load(op.source[row], op.column + channel)
                total = fma(given, load(op.weights[earlier], channel), load(op.biases, channel))
                for tap in range(earlier - 1, -1, -1):
                    older = load(history, tap * CHANNELS_AT_ONCE + lane)
                    store(history, tap * CHANNELS_AT_ONCE + lane, given)
                    given, total = older, fma(older, load(op.weights[tap], channel), total)
                store(op.target[row], channel, activate(op.activation, total))
            save = _save(history, step.states, run, save, row, op.cache, offset)


class FindRates(NamedTuple):
    """For each head, turn two logits into how much of the state stays, and how strongly the token is written."""

    source: Floats
    step_column: int
    step_biases: Floats
    lowest_step: float
    highest_step: float
    decays: Floats  # in one step of time
    strength_column: int  # or -1, where the strength is the step
    rates: Floats  # for each row, the two of each head


@kernel
def find_rates(op: FindRates, thread: PoolThread, step: DecoderStep) -> None:
    for row in phase(thread, step.rows):
        source, rates = op.source[row], op.rates[row]
        for head in range(len(op.decays)):
            logit = float(source[op.step_column + head] + op.step_biases[head])
            time = logit if logit > 20 else math.log1p(math.exp(logit))
            time = min(max(time, op.lowest_step), op.highest_step)
            fading = op.decays[head] * time
            rates[2 * head] = 0.0 if fading > 60 else math.exp(-fading)  # subnormal numbers are slow
            is_step = op.strength_column < 0
            rates[2 * head + 1] = time if is_step else 1 / (1 + math.exp(-float(source[op.strength_column + head])))


class Scan(NamedTuple):
    """For each head: S = kept · S + key ⊗ strength · value, and the output is Sᵀ query + skip · value.

    That is Mamba-2. The delta rule first takes from the value what S already gives for the key.
    """

    cache: Floats
    offset: int  # in a slot, of the states: [heads, panels of a value, key size, PANEL]
    is_delta_rule: int
    source: Floats
    query_column: int
    key_column: int
    value_column: int
    group: int  # of heads that share a query and a key
    key_size: int  # even
    value_size: int
    rates: Floats
    skips: Floats  # one for each head
    scratch: Floats  # [threads, key size * PANEL]
    target: Floats


@kernel
def _recall(state: Floats, key: Floats) -> tuple[Vector, Vector]:
    """Sᵀ key. Even and odd entries have their own sums, which halves the wait for each."""
    low = high = odd_low = odd_high = broadcast(0.0)
    for index in range(0, len(key), 2):
        at, even, odd = index * PANEL, key[index], key[index + 1]
        low, high = fma(load(state, at), even, low), fma(load(state, at + LANES), even, high)
        odd_low = fma(load(state, at + PANEL), odd, odd_low)
        odd_high = fma(load(state, at + PANEL + LANES), odd, odd_high)
    return low + odd_low, high + odd_high


@kernel
def _update(state: Floats, at: int, kept: float, key: float, value: Vector) -> Vector:
    entries = fma(value, key, load(state, at) * kept)
    store(state, at, entries)
    return entries


@kernel
def _write_and_read(
    state: Floats, kept: float, key: Floats, values: tuple[Vector, Vector], query: Floats
) -> tuple[Vector, Vector]:
    low = high = odd_low = odd_high = broadcast(0.0)
    for index in range(0, len(key), 2):
        at, even, odd, asked, odd_asked = index * PANEL, key[index], key[index + 1], query[index], query[index + 1]
        low = fma(_update(state, at, kept, even, values[0]), asked, low)
        high = fma(_update(state, at + LANES, kept, even, values[1]), asked, high)
        odd_low = fma(_update(state, at + PANEL, kept, odd, values[0]), odd_asked, odd_low)
        odd_high = fma(_update(state, at + PANEL + LANES, kept, odd, values[1]), odd_asked, odd_high)
    return low + odd_low, high + odd_high


@kernel
def scan(op: Scan, thread: PoolThread, step: DecoderStep) -> None:
    runs, panels, state = step.states.runs, (op.value_size + PANEL - 1) // PANEL, op.scratch[thread.rank]
    parts = len(op.skips) * panels
    for task in phase(thread, len(runs) * parts):
        run, part = divmod(task, parts)
        head, panel = divmod(part, panels)
        offset, save, skip = op.offset + part * len(state), runs[run, 3], op.skips[head]
        shared, column = head // op.group * op.key_size, head * op.value_size + panel * PANEL
        _restore(op.cache, runs[run, 2], offset, state)
        for row in range(runs[run, 0], runs[run, 1]):
            source, kept, strength = op.source[row], op.rates[row, 2 * head], op.rates[row, 2 * head + 1]
            key, query = source[op.key_column + shared :][: op.key_size], source[op.query_column + shared :]
            # Past the head's end these are other columns, whose results nobody reads.
            low, high = load(source, op.value_column + column), load(source, op.value_column + column + LANES)
            known_low, known_high = _recall(state, key) if op.is_delta_rule else (broadcast(0.0), broadcast(0.0))
            written = (low - known_low * kept) * strength, (high - known_high * kept) * strength
            read_low, read_high = _write_and_read(state, kept, key, written, query)
            left = op.value_size - panel * PANEL
            store_first(op.target[row], column, fma(low, skip, read_low), left)
            store_first(op.target[row], column + LANES, fma(high, skip, read_high), left - LANES)
            save = _save(state, step.states, run, save, row, op.cache, offset)
