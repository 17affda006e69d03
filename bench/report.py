"""Turns the kept results into the tables and the chart of docs/performance.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import median
from typing import NotRequired, TypedDict

from .case import Case, Row

BEGIN, END = "<!-- results: written by python3 -m bench -->", "<!-- end of results -->"
FIRST_SECTIONS = (
    "Targets",
    "One client's harm",
    "Growth at ten times the size",
    "Slow subscribers",
)

HEADLINES = (
    ("desk-images", "cpu"),
    ("desk-equities", "cpu"),
    ("desk-watchlists", "cpu"),
    ("desk-recorded", "cpu"),
    ("desk-orders", "cpu"),
    ("fanout-10", "cpu"),
    ("latency", "p50"),
    ("stall", "peak"),
    ("durable", "rate"),
    ("bridge", "rate"),
)
"""The cases that the page opens with, each by the metric of one of its comparisons with a peer."""


class Result(TypedDict):
    """One case's last outcome."""

    setting: str
    """The date, the machine and the versions."""
    seconds: int
    runs: dict[str, list[dict[str, float]]]
    discarded: list[str]
    skipped: NotRequired[dict[str, str]]
    """The reason, by run."""


@dataclass(frozen=True)
class Line:
    """A row with its case's result."""

    row: Row
    result: Result

    def samples(self, run: str | None) -> list[float]:
        runs = self.result["runs"].get(run or "", [])
        return [figures[self.row.metric] for figures in runs if self.row.metric in figures]

    def judged(self) -> float | None:
        """What the target applies to: an advantage, a multiple or the figure itself."""
        other = self.row.peer or self.row.base
        if not self.samples(self.row.ours) or (other and not self.samples(other)):
            return None
        ours = median(self.samples(self.row.ours))
        if not other:
            return ours
        theirs = median(self.samples(other))
        top, bottom = (
            (ours, theirs) if self.row.base or self.row.higher_is_better else (theirs, ours)
        )
        return top / bottom if bottom else None

    def target(self) -> str:
        row, value = self.row, self.judged()
        least = row.at_least if row.target is None else row.target
        times = "×" if row.peer or row.base else ""
        if least is not None:
            bound, met = f"≥ {least:,g}{times}", value is not None and value >= least
        elif row.at_most is not None:
            bound, met = f"≤ {row.at_most:,g}{times}", value is not None and value <= row.at_most
        else:
            return ""
        verdict = "**not measured**" if value is None else "met" if met else "**missed**"
        return f"{bound}: {verdict}"

    def figure(self, run: str) -> str:
        samples = self.samples(run)
        if run in self.result.get("skipped", {}):
            return "skipped"
        if not samples:
            return "no valid run"
        low, high = number(min(samples)), number(max(samples))
        return number(median(samples)) + (f" ({low}–{high})" if low != high else "")

    def cells(self) -> dict[str, str]:
        row, value = self.row, self.judged()
        other = row.peer or row.base
        return {
            "Case": row.title,
            "Unit": row.unit,
            "Tickwell": self.figure(row.ours),
            "Beside": f"{other}: {self.figure(other)}" if other else "",
            "Floor": self.figure(row.floor) if row.floor else "",
            "Advantage": f"{value:.2f}×" if row.peer and value is not None else "",
            "Multiple": f"{value:.2f}×" if row.base and value is not None else "",
            "Target": self.target(),
        }


def number(value: float) -> str:
    """Whole from 100 up, and three significant digits below."""
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.{min(4, 2 - math.floor(math.log10(abs(value))))}f}"


def lines_of(cases: Iterable[Case], results: Mapping[str, Result]) -> list[Line]:
    return [Line(row, results[case.name]) for case in cases for row in case.rows]


def table(lines: Sequence[Line]) -> str:
    rows = [line.cells() for line in lines]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    grid = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in grid)


def markdown(cases: Sequence[Case], results: Mapping[str, Result]) -> str:
    """The tables of cases that all have a result."""
    parts = []
    for section in dict.fromkeys([*FIRST_SECTIONS, *(case.section for case in cases)]):
        if members := [case for case in cases if case.section == section]:
            parts += [f"## {section}", table(lines_of(members, results))]
            notes = [f"- `{case.name}`: {case.note}" for case in members if case.note]
            for case in members:
                if discarded := results[case.name]["discarded"]:
                    notes.append(f"- `{case.name}`: runs discarded: {', '.join(discarded)}.")
                for run, reason in results[case.name].get("skipped", {}).items():
                    notes.append(f"- `{case.name}`: {run} was skipped, as {reason}.")
            parts += ["\n".join(notes)] if notes else []
    settings: dict[str, list[str]] = {}
    for case in cases:
        result = results[case.name]
        setting = f"{result['setting']}; `--seconds {result['seconds']}`"
        settings.setdefault(setting, []).append(f"`{case.name}`")
    where = (f"- {setting}: {', '.join(names)}." for setting, names in settings.items())
    return "\n\n".join([*parts, "## Where these were measured", "\n".join(where)])


def headlines(cases: Sequence[Case], results: Mapping[str, Result]) -> str:
    lines = {
        (case.name, row.metric): Line(row, results[case.name])
        for case in cases
        for row in reversed(case.rows)
        if row.peer
    }
    chosen = [lines[headline] for headline in HEADLINES if headline in lines]
    return f"## The ten that matter\n\n{table(chosen)}\n\n" if chosen else ""


def splice(page: str, generated: str) -> str:
    return f"{page[: page.index(BEGIN)]}{BEGIN}\n\n{generated}\n\n{page[page.index(END) :]}"


def chart(cases: Sequence[Case], results: Mapping[str, Result]) -> str:
    """A bar for each advantage in the first section, with a tick at its target."""
    lines = lines_of((case for case in cases if case.section == FIRST_SECTIONS[0]), results)
    bars = [(line.row, value) for line in lines if line.row.peer and (value := line.judged())]
    left, width, step, top = 460, 380, 28, 44
    scale = width / max([1, *(max(value, row.target or 0) for row, value in bars)])
    height = top + step * len(bars) + 8
    title = "Times better than the peer. A tick marks the target, and the dashed line parity."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {left + width + 16} {height}" '
        'font-family="sans-serif" font-size="13" role="img">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">{title}</text>',
    ]
    for index, (row, value) in enumerate(bars):
        y, target = top + index * step, row.target or 0
        colour = "#2b7bba" if value >= target else "#d9822b"
        name = escape(f"{row.title} ({row.peer})")
        label = f'{name} <tspan font-weight="bold">{value:.1f}×</tspan>'
        parts += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{left}" y="{y}" width="{value * scale:.0f}" height="18" fill="{colour}"/>',
            f'<path d="M{left + target * scale:.0f} {y - 3}v24" stroke="#000" stroke-width="2"/>',
        ]
    parity = f"M{left + scale:.0f} {top - 6}V{height - 8}"
    parts.append(f'<path d="{parity}" stroke="#666" stroke-dasharray="3"/>')
    return "\n".join([*parts, "</svg>", ""])
