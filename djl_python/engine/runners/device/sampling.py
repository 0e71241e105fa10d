"""The rule of `kernels/sampling.py` in torch, with no wait for the device.

Weights are summed as integers. A parallel sum of floats has no fixed order, and every rank must pick the same token.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from djl_python.engine.kernels.sampling import IS_FILTERED, MIN_P, SOURCE, TEMPERATURE, TOP_K, TOP_P, TYPICAL_P, UNIFORM
from djl_python.engine.runners.device.plan import SamplingInputs
from djl_python.engine.runners.device.transfers import upload
from djl_python.engine.sampler import Edits, Shift

_ROWS_AT_ONCE = 256
_WEIGHT_OF_BEST = 2.0**40  # a million such sum to less than 2**63


class SampledTensors(NamedTuple):
    """A row for each draw."""

    tokens: torch.Tensor  # -1 where the logits are broken
    logprobs: torch.Tensor
    best_tokens: torch.Tensor  # the alternatives, best first
    best_logprobs: torch.Tensor
    logits: torch.Tensor  # with no columns, unless they are kept


def sample(logits: torch.Tensor, inputs: SamplingInputs) -> SampledTensors:
    starts = range(0, len(inputs.given), _ROWS_AT_ONCE)
    parts = [_sample_some(logits, inputs, slice(start, start + _ROWS_AT_ONCE)) for start in starts]
    return parts[0] if len(parts) == 1 else SampledTensors(*map(torch.cat, zip(*parts, strict=True)))


def _sample_some(logits: torch.Tensor, inputs: SamplingInputs, rows: slice) -> SampledTensors:
    """The host reads `wanted` to skip what no row asks for. `settings` is the same on the device, by column."""
    wanted, given = inputs.settings[rows], upload(inputs.given[rows, None], logits.device)
    settings = upload(wanted.T[:, :, None], logits.device)

    def own(by_row: dict[int, Any]) -> dict[int, Any]:
        return {row - rows.start: value for row, value in by_row.items() if rows.start <= row < rows.stop}

    raw = logits[settings[SOURCE, :, 0].long()].float()
    scores = _mask(_adjust(raw, own(inputs.edits)), own(inputs.masks))
    peaks, tokens = scores.max(1, keepdim=True)
    normalizers = raw.logsumexp(1, keepdim=True)
    is_sound = normalizers.isfinite() & peaks.isfinite()

    keys = scores
    if wanted[:, TEMPERATURE].any():
        is_greedy = settings[TEMPERATURE] == 0
        keys = (scores - peaks) / settings[TEMPERATURE].float().clamp(min=1e-30)
        keys = _filter(keys.nan_to_num(-torch.inf, 0, -torch.inf), wanted, settings)
        sums = _weights(keys).cumsum(1)
        drawn = (sums <= (settings[UNIFORM] * sums[:, -1:]).long().minimum(sums[:, -1:] - 1)).sum(1, keepdim=True)
        tokens, keys = tokens.where(is_greedy, drawn), scores.where(is_greedy, keys)
    tokens = tokens.where(given < 0, given)

    reported = raw
    if wanted[:, IS_FILTERED].any():
        reported = keys.where(settings[IS_FILTERED] != 0, raw)
        normalizers = reported.logsumexp(1, keepdim=True)
    best = reported.topk(min(inputs.alternatives, reported.shape[1]))
    return SampledTensors(
        tokens.where(is_sound, -1)[:, 0],
        (reported.gather(1, tokens) - normalizers)[:, 0],
        best.indices,
        best.values - normalizers,
        reported if inputs.keeps_logits else reported.new_empty(len(reported), 0),
    )


def _weights(keys: torch.Tensor) -> torch.Tensor:
    return (keys.exp() * _WEIGHT_OF_BEST).long()


def _filter(keys: torch.Tensor, wanted: NDArray[np.float64], settings: torch.Tensor) -> torch.Tensor:
    """`keys` are log weights, with 0 for the best. What is ruled out becomes -inf, and ties at a cutoff all stay."""
    width, sampled = keys.shape[1], wanted[wanted[:, TEMPERATURE] > 0]
    if sampled[:, MIN_P].any():
        keys = keys.where(keys >= settings[MIN_P].log(), -torch.inf)
    if len(cut := sampled[(sampled[:, TOP_K] > 0) | (sampled[:, TOP_P] < 1)]):
        depth = min(width, int(np.where(cut[:, TOP_K] > 0, cut[:, TOP_K], width).max()))
        best = keys.topk(depth).values
        kth = best.gather(1, settings[TOP_K].long().clamp(1, depth) - 1)
        keys = keys.where((keys >= kth) | (settings[TOP_K] <= 0), -torch.inf)
        if (cut[:, TOP_P] < 1).any():
            keys = _keep_best(keys, keys, best, _weights(best), settings[TOP_P])
    if (sampled[:, TYPICAL_P] < 1).any():
        weights = _weights(keys)
        mean = (weights * keys.where(weights > 0, 0).double()).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        closeness = -(keys - mean.float()).abs()
        ranked, order = closeness.sort(descending=True)
        keys = _keep_best(keys, closeness, ranked, weights.gather(1, order), settings[TYPICAL_P])
    return keys


def _keep_best(
    keys: torch.Tensor, merits: torch.Tensor, ranked: torch.Tensor, weights: torch.Tensor, share: torch.Tensor
) -> torch.Tensor:
    """Keep the tokens of highest merit, until they have `share` of the weight. `weights` go with `ranked` merits."""
    target = (share * _weights(keys).sum(1, keepdim=True)).ceil().long()
    last = (weights.cumsum(1) < target).sum(1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    return keys.where((merits >= ranked.gather(1, last)) | (share >= 1), -torch.inf)


def _adjust(raw: torch.Tensor, edits: dict[int, Edits]) -> torch.Tensor:
    if not edits:
        return raw
    scores = raw.clone().view(-1)

    def flatten(shifts: Iterable[tuple[int, Shift]]) -> tuple[torch.Tensor, torch.Tensor]:
        places, amounts = [np.zeros(0, np.int64)], [np.zeros(0, np.float32)]
        for row, (ids, amount) in shifts:
            places.append(row * raw.shape[1] + ids)
            amounts.append(np.broadcast_to(np.float32(amount), ids.shape))
        return upload(np.concatenate(places), raw.device), upload(np.concatenate(amounts), raw.device)

    def add(stage: dict[int, list[Shift]]) -> None:
        for turn in range(max(map(len, stage.values()))):  # no place comes twice in a turn
            places, amounts = flatten((row, shifts[turn]) for row, shifts in stage.items() if turn < len(shifts))
            scores[places] += amounts

    add({row: each.before for row, each in edits.items()})
    places, penalties = flatten((row, each.repeats) for row, each in edits.items())
    seen = scores[places]
    scores[places] = torch.where(seen > 0, seen / penalties, seen * penalties)
    add({row: each.after for row, each in edits.items()})
    return scores.view_as(raw)


def _mask(scores: torch.Tensor, masks: dict[int, bytes]) -> torch.Tensor:
    if not masks:
        return scores
    rows, width = scores.shape
    packed = np.full((rows, -(-width // 8)), 0xFF, np.uint8)
    for row, allowed in masks.items():
        packed[row] = np.frombuffer(allowed[: packed.shape[1]].ljust(packed.shape[1], b"\0"), np.uint8)
    bits = upload(packed, scores.device)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=scores.device) & 1
    return scores.where(bits.view(rows, -1)[:, :width].bool(), -torch.inf)
