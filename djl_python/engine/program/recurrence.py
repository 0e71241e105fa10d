"""Operations for layers that keep a state."""

import numpy as np

from djl_python.engine.kernels.activations import IDENTITY, SILU
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, allocate, round_up
from djl_python.engine.kernels.operations import recurrence
from djl_python.engine.kernels.operations.recurrence import CHANNELS_AT_ONCE
from djl_python.engine.kernels.operations.rowwise import MULTIPLY, Runs
from djl_python.engine.models.description import Convolution, Norm, Recurrence, ShortConvolution
from djl_python.engine.program.builder import UNLINKED, Builder
from djl_python.engine.weights.linear import Linear

_LENGTH_EPSILON = 1e-6  # on the sum of squares of a delta net's query or key


def lower_short_convolution(
    build: Builder, mixer: ShortConvolution, source: Floats, target: Floats, adds: bool
) -> None:
    size, projected = mixer.convolution.channels, _project(build, mixer.into, source)
    build.combine(MULTIPLY, Runs(projected), Runs(projected, 2 * size), size)
    mixed = _convolve(build, mixer.convolution, Runs(projected, 2 * size), IDENTITY)
    build.combine(MULTIPLY, Runs(projected, size), Runs(mixed), size)
    build.project(mixer.out, mixed, target, adds)


def lower_recurrence(build: Builder, mixer: Recurrence, source: Floats, target: Floats, adds: bool) -> None:
    keys, values, size = mixer.key_heads * mixer.key_size, mixer.value_heads * mixer.value_size, mixer.key_size
    projected = _project(build, mixer.into, source)
    rates = _find_rates(build, mixer, projected)
    if mixer.is_delta_rule:
        mixed = _convolve(build, mixer.convolution, Runs(projected), SILU)
        # A vector of length 1 is an RMS norm over the root of its size. Queries are divided by that once more.
        for column, factor in ((0, 1 / size), (keys, size**-0.5)):
            build.normalize(Norm(None, size, _LENGTH_EPSILON / size, factor=factor), Runs(mixed, column), width=keys)
        read = _scan(build, mixer, mixed, (0, keys, 2 * keys), rates)
        build.normalize(mixer.norm, Runs(read), width=values)
        build.combine(MULTIPLY, Runs(projected, 2 * keys + values), Runs(read), values, activation=SILU)
    else:
        mixed = _convolve(build, mixer.convolution, Runs(projected, values), SILU)
        read = _scan(build, mixer, mixed, (values + keys, values, 0), rates)
        build.combine(MULTIPLY, Runs(projected), Runs(read), values, activation=SILU)
        build.normalize(mixer.norm, Runs(read))
    build.project(mixer.out, read, target, adds)


def _project(build: Builder, into: Linear, source: Floats) -> Floats:
    """The convolution reads whole parts, and must not reach the next row."""
    return build.project(into, source, build.rows("projected", into.outputs + CHANNELS_AT_ONCE))


def _scratch(build: Builder, floats: int) -> Floats:
    scratch: Floats = build.shared(("state", floats), lambda: allocate(build.limits.threads, floats))
    return scratch


def _convolve(build: Builder, convolution: Convolution, source: Runs, activation: int) -> Floats:
    module, channels, taps = convolution.module, convolution.channels, convolution.taps
    weights, padded = build.floats(f"{module}.weight", channels, 1, taps), round_up(channels, CHANNELS_AT_ONCE)
    biases = build.packer.bias(f"{module}.bias", channels) if convolution.has_bias else np.zeros(channels, np.float32)
    record = recurrence.Convolve(
        cache=UNLINKED,
        offset=build.states.add_layer((taps - 1) * padded),
        source=source.rows,
        column=source.column,
        weights=np.pad(weights[:, 0].T, ((0, 0), (0, padded - channels))).copy(order="C"),
        biases=np.pad(biases, (0, padded - channels)),
        activation=activation,
        scratch=_scratch(build, (taps - 1) * CHANNELS_AT_ONCE),
        target=build.rows("convolved", channels),
    )
    build.emit(recurrence.convolve, record, lambda: build.states.slots)
    build.mark_cache_write()
    return record.target


def _find_rates(build: Builder, mixer: Recurrence, projected: Floats) -> Floats:
    heads, steps = mixer.value_heads, mixer.into.outputs - mixer.value_heads
    biases, decays = (
        build.floats(f"{mixer.module}.dt_bias", heads),
        np.exp(build.floats(f"{mixer.module}.A_log", heads)),
    )
    strengths, rates = steps - heads if mixer.is_delta_rule else -1, build.rows("rates", 2 * heads)
    record = recurrence.FindRates(projected, steps, biases, *mixer.step_limits, decays, strengths, rates)
    build.emit(recurrence.find_rates, record)
    return rates


def _scan(build: Builder, mixer: Recurrence, mixed: Floats, columns: tuple[int, int, int], rates: Floats) -> Floats:
    """`columns` are those of queries, keys and values."""
    heads = mixer.value_heads
    record = recurrence.Scan(
        UNLINKED,
        build.states.add_layer(heads * mixer.key_size * round_up(mixer.value_size, PANEL)),
        int(mixer.is_delta_rule),
        mixed,
        *columns,
        group=heads // mixer.key_heads,
        key_size=mixer.key_size,
        value_size=mixer.value_size,
        rates=rates,
        skips=np.zeros(heads, np.float32) if mixer.is_delta_rule else build.floats(f"{mixer.module}.D", heads),
        scratch=_scratch(build, mixer.key_size * PANEL),
        target=build.rows("scanned", heads * mixer.value_size),
    )
    build.emit(recurrence.scan, record, lambda: build.states.slots)
    build.mark_cache_write()
    return record.target
