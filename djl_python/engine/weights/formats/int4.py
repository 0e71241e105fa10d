"""Round float weights to grouped codes, with no calibration.

Each group tries several scales, improves each by least squares, and keeps the best. Where the scheme stores that as a
small integer times the span's scale, the integers on both sides are tried again.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.kernels.grouped.search import measure
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.weights.formats.grouped import GroupedRows

# How far a group's extremes lie beyond the last level, in levels.
_REACH = np.linspace(-0.9, 0.9, 10, dtype=np.float32)[:, None]


def round_to(scheme: Scheme, rows: Floats) -> GroupedRows:
    """For a scheme with float16 scales, and either a zero or offsets of its own."""
    groups = np.pad(rows, ((0, 0), (0, -rows.shape[1] % scheme.span))).reshape(-1, scheme.group)
    search = _Search(scheme, groups)
    scales, offsets = search.fit()
    arrays: dict[str, Any] = {}
    if scheme.factor_bits:
        arrays["scales"], factors = _split(scheme, scales)
        arrays["offsets"], minimums = _split(scheme, offsets)
        factors, minimums, scales, offsets = search.choose(arrays["scales"], factors, arrays["offsets"], minimums)
        arrays |= {"factors": factors, "minimums": minimums} if scheme.minimum_bits else {"factors": factors}
        if not scheme.minimum_bits:
            del arrays["offsets"]
    else:
        arrays["scales"] = _as_half(scales)
        scales = arrays["scales"].astype(np.float32)
    levels = (groups + offsets[:, None]) * _inverse(scales)[:, None] + np.float32(scheme.zero + 0.5)
    arrays["codes"] = levels.clip(0, 2**scheme.bits - 1, out=levels).astype(np.uint8)
    return GroupedRows(scheme, **{name: array.reshape(len(rows), -1) for name, array in arrays.items()})


class _Search:
    def __init__(self, scheme: Scheme, groups: Floats) -> None:
        self._scheme, self._count = scheme, len(groups)
        self._weights = np.ascontiguousarray(np.pad(groups, ((0, -len(groups) % LANES), (0, 0))).T)
        self._most = 2**scheme.bits - 1

    def fit(self) -> tuple[Floats, Floats]:
        """Each group's best scale and offset."""
        low, high = (each[: self._count] for each in (self._weights.min(0), self._weights.max(0)))
        if zero := self._scheme.zero:  # the largest weight gets the level -zero, which has no positive twin
            scales = np.where(-low > high, low, high) / -(zero + _REACH)
            offsets = np.zeros_like(scales)
        else:
            low = np.minimum(low, 0)
            scales = (high - low) / (self._most + _REACH)
            offsets = np.maximum(-low - scales * _REACH / 2, 0)
        for _ in range(2):
            ee, eq, e, qq, q = self._measure(scales, offsets)
            share = 0 if zero else 1 / self._scheme.group  # with an offset, the sums are about their means
            eq, qq = eq - e * q * share, qq - q * q * share
            change = eq * _inverse(qq)
            shift = (e - change * q) * share
            is_allowed = shift <= offsets  # a minimum has no sign
            errors = ee - (e * e * share + change * eq) * is_allowed
            scales, offsets = _best(errors, scales + change * is_allowed, offsets - shift * is_allowed)
        return scales[0], offsets[0]

    def choose(self, scale: NDArray[Any], factors: Floats, offset: NDArray[Any], minimums: Floats) -> list[Any]:
        """The best integers near these factors and minimums, and the scales and offsets that they give."""
        scheme, has_minimums = self._scheme, bool(self._scheme.minimum_bits)
        top = 2**scheme.factor_bits if has_minimums else 2 ** (scheme.factor_bits - 1)
        tries = np.array([(a, b) for a in (0, -1, 1) for b in (0, -1, 1)[: 1 + 2 * has_minimums]], np.float32)
        factors = (np.rint(factors) + tries[:, :1]).clip(0 if has_minimums else -top, top - 1)
        minimums = (np.rint(minimums) + tries[:, 1:]).clip(0, top - 1)
        scales, offsets = (
            fields * np.repeat(each.astype(np.float32), scheme.groups)
            for each, fields in ((scale, factors), (offset, minimums))
        )
        best = _best(
            self._measure(scales, offsets)[0], factors.astype(np.int8), minimums.astype(np.int8), scales, offsets
        )
        return [each[0] for each in best]

    def _measure(self, scales: Floats, offsets: Floats) -> Floats:
        padding, zero = ((0, 0), (0, -self._count % LANES)), float(self._scheme.zero)
        sums = np.empty((5, len(scales), self._weights.shape[1]), np.float32)
        measure(self._weights, np.pad(scales, padding), np.pad(offsets, padding), -zero, self._most - zero, sums)
        return sums[:, :, : self._count]


def _best(errors: Floats, *tried: NDArray[Any]) -> list[Any]:
    """Each as one try."""
    choice = errors.argmin(0)[None]
    return [np.take_along_axis(each, choice, 0) for each in tried]


def _split(scheme: Scheme, values: Floats) -> tuple[NDArray[np.float16], Floats]:
    """A number for each span, and each group's multiple of it."""
    spans, top = values.reshape(-1, scheme.groups), 2 ** (scheme.factor_bits - (not scheme.minimum_bits)) - 1
    common = _as_half(abs(spans).max(1) / top)
    return common, (spans * _inverse(common.astype(np.float32))[:, None]).ravel()


def _as_half(values: Floats) -> NDArray[np.float16]:
    return values.clip(-65504, 65504).astype(np.float16)


def _inverse(values: Floats) -> Floats:
    """0 for 0."""
    inverses: Floats = np.divide(1, values, np.zeros_like(values), where=abs(values) > 1e-18)
    return inverses
