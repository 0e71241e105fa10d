"""A level's figures. Their names are those of the JSON output; times are in seconds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from frontend.cli.bench.plan import Level
from frontend.cli.bench.request import RequestResult


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        return cls(float(np.mean(values)), *np.percentile(values, [50, 90, 99]).tolist()) if len(values) else None


@dataclass(frozen=True)
class Summary:
    """Only requests that succeeded count towards tokens, rates and times. What the server did not count is None."""

    label: str
    concurrency: int | None
    rate: float | None
    requests: int
    succeeded: int
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    requests_per_second: float
    input_tokens_per_second: float | None
    output_tokens_per_second: float | None
    latency: Spread | None
    first_token: Spread | None
    second_token: Spread | None
    between_tokens: Spread | None
    errors: dict[str, int]
    error_examples: dict[str, str]


def summarize(level: Level, outcomes: list[RequestResult]) -> Summary:
    good = [outcome for outcome in outcomes if not outcome.fault]
    faults = [outcome.fault for outcome in outcomes if outcome.fault]
    seconds = max(each.ended_at for each in outcomes) - min(each.sent_at for each in outcomes)
    inputs = _total([each.input_tokens for each in good])
    # Where a stream reports no usage, each of its events is taken for a token.
    outputs = _total(
        [len(each.token_times) or None if each.output_tokens is None else each.output_tokens for each in good]
    )
    return Summary(
        *(str(level), level.concurrency, level.rate, len(outcomes), len(good), seconds, inputs, outputs),
        requests_per_second=len(good) / seconds,
        input_tokens_per_second=inputs and inputs / seconds,
        output_tokens_per_second=outputs and outputs / seconds,
        latency=Spread.of([each.ended_at - each.sent_at for each in good]),
        first_token=Spread.of([each.token_times[0] for each in good if each.token_times]),
        second_token=Spread.of([each.token_times[1] for each in good if len(each.token_times) > 1]),
        between_tokens=Spread.of([gap for each in good for gap in np.diff(each.token_times).tolist()]),
        errors=dict(sorted(Counter(fault.kind for fault in faults).items())),
        error_examples={fault.kind: fault.message for fault in reversed(faults)},
    )


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
