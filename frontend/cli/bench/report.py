"""The figures for people: a table for the terminal, and a page with a chart."""

import math
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table

from frontend.cli.bench.summary import Summary

_RATES = {
    "Requests/s": "requests_per_second",
    "Input tokens/s": "input_tokens_per_second",
    "Output tokens/s": "output_tokens_per_second",
}
_TIMES = {
    "First token": "first_token",
    "Second token": "second_token",
    "Between tokens": "between_tokens",
    "Whole request": "latency",
}


def print_table(summaries: list[Summary], console: Console) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    for summary in summaries:
        table.add_column(summary.label, justify="right")
    for row in _rows(summaries):
        table.add_row(*row)
    console.print(table)
    for kind, message in _examples(summaries).items():
        console.print(f"{kind}: {message!r}", markup=False, emoji=False, highlight=False)  # repr: it is the server's


def render_page(settings: dict[str, Any], summaries: list[Summary]) -> str:
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        settings=settings,
        labels=[summary.label for summary in summaries],
        rows=list(_rows(summaries)),
        examples=_examples(summaries),
        chart=_chart(summaries),
    )


def _rows(summaries: list[Summary]) -> Iterator[list[str]]:
    """Those that no level has a figure for are left out."""
    yield ["Succeeded", *(f"{each.succeeded} of {each.requests}" for each in summaries)]
    for name, key in _RATES.items():
        if any(rates := [getattr(each, key) for each in summaries]):
            yield [name, *map(_format, rates)]
    for name, key in _TIMES.items():
        if any(spreads := [getattr(each, key) for each in summaries]):
            for rank in ("p50", "p90", "p99"):
                yield [f"{name}, {rank} (ms)", *(_format(each and 1000 * getattr(each, rank)) for each in spreads)]
    for kind in sorted(_examples(summaries)):
        yield [f"Errors: {kind}", *(str(each.errors.get(kind, 0)) for each in summaries)]


def _format(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _examples(summaries: list[Summary]) -> dict[str, str]:
    return {kind: message for summary in summaries for kind, message in summary.error_examples.items()}


class _Point(NamedTuple):
    label: str
    throughput: float
    p50: float
    p99: float


def _chart(summaries: list[Summary]) -> dict[str, Any] | None:
    unit = "Output tokens/s" if all(each.output_tokens for each in summaries if each.succeeded) else "Requests/s"
    points = [
        _Point(each.label, getattr(each, _RATES[unit]), 1000 * each.latency.p50, 1000 * each.latency.p99)
        for each in summaries
        if each.latency
    ]
    if not points:
        return None
    across, up = _ticks(max(point.throughput for point in points)), _ticks(max(point.p99 for point in points))
    return {"unit": unit, "points": points, "across": across, "up": up}


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to past `highest`."""
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if highest / (power * factor) <= 6)
    return [step * index for index in range(int(highest / step) + 2)]
