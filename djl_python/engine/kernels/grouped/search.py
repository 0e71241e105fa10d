"""The inner loop of rounding float weights to grouped codes: try scales, and measure what each loses."""

from djl_python.engine.kernels.compiler import entry_point
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.vectors import ROUNDER, broadcast, fma, load, maximum, store, where_less


@entry_point
def measure(weights: Floats, scales: Floats, offsets: Floats, lowest: float, highest: float, sums: Floats) -> None:
    """`weights` are `[size, groups]`, so that each lane has a group. Scales and offsets are `[tries, groups]`.

    With levels q and errors e, `sums` become those of e², e·q, e, q² and q, each as `[tries, groups]`.
    """
    for group in range(0, weights.shape[1], LANES):
        for attempt in range(len(scales)):
            scale, offset = load(scales[attempt], group), load(offsets[attempt], group)
            factor = where_less(scale * scale, 1e-36, 0.0, 1.0 / scale)
            ee = eq = e = qq = q = broadcast(0.0)
            for row in weights:
                value = load(row, group) + offset
                level = maximum(value * factor, lowest)
                level = where_less(level, highest, level, highest) + ROUNDER - ROUNDER
                error = value - level * scale
                ee, eq, e = fma(error, error, ee), fma(error, level, eq), e + error
                qq, q = fma(level, level, qq), q + level
            for index, total in enumerate((ee, eq, e, qq, q)):
                store(sums[index, attempt], group, total)
