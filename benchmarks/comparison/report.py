"""The comparison as a Markdown table, and as a chart."""

import itertools
import statistics
from typing import NamedTuple

_COLOURS = {"Rollserve": "#1f6feb", "peer": "#8c959f"}
_LEFT, _BAR, _ROW, _PANEL = 64, 250, 44, 440


class Row(NamedTuple):
    """Medians, in tokens per second."""

    weights: str
    workload: str
    ours: float
    peer: str
    theirs: float
    limit: float
    ratios: list[float]  # of each round

    @classmethod
    def summarize(cls, weights, workload, rounds):
        """Each round has a rate for "ours", "limit" and each peer that still contends."""
        medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[-1]}
        ours, limit = medians.pop("ours"), medians.pop("limit")
        peer = max(medians, key=medians.get)
        return cls(weights, workload, ours, peer, medians[peer], limit, [each["ours"] / each[peer] for each in rounds])


def print_ratio(name, pairs):
    """Each pair is our rate and the one that it is compared with, from one round."""
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(first / second for first, second in pairs)
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"{name}: {ours:.1f} against {theirs:.1f} tokens/s, {statistics.median(ratios):.2f} times ({spread})")


def table(rows):
    lines = ["| Weights | Workload | Rollserve | Faster peer | Ratio | By round | Of the limit |", "|---" * 7 + "|"]
    for row in rows:
        cells = (
            *(row.weights, row.workload, f"{row.ours:.1f}", f"{row.theirs:.1f} ({row.peer})"),
            *(f"{row.ours / row.theirs:.2f}", ", ".join(f"{each:.2f}" for each in row.ratios)),
            f"{row.ours / row.limit:.0%}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows):
    """A panel for each precision. Every pair of bars has its own scale."""
    panels, shapes = [list(group) for _, group in itertools.groupby(rows, lambda row: row.weights)], []
    for column, panel in enumerate(panels):
        left = column * _PANEL + _LEFT
        shapes.append(
            f'<text x="{left}" y="24" font-weight="bold">{panel[0].weights} weights, tokens per second</text>'
        )
        for line, row in enumerate(panel):
            top = 38 + line * _ROW
            shapes.append(f'<text x="{left - 8}" y="{top + 21}" text-anchor="end">{row.workload}</text>')
            bars = (row.ours, "Rollserve", f"Rollserve, {row.ours / row.theirs:.2f}x"), (row.theirs, "peer", row.peer)
            for (rate, kind, label), y in zip(bars, (top, top + 17), strict=True):
                width = round(_BAR * rate / max(row.ours, row.theirs))
                shapes.append(f'<rect x="{left}" y="{y}" width="{width}" height="15" fill="{_COLOURS[kind]}"/>')
                shapes.append(f'<text x="{left + 4}" y="{y + 12}" fill="white">{rate:.1f}</text>')
                shapes.append(f'<text x="{left + width + 6}" y="{y + 12}">{label}</text>')
    size = f'width="{len(panels) * _PANEL}" height="{44 + len(panels[0]) * _ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
