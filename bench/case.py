"""What a benchmark case is: some runs to interleave, and the rows of the table that they fill."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .lab import Lab

Figures = Mapping[str, float]
"""What one run measured, by metric."""

CPU = "ns CPU per delivery"


@dataclass(frozen=True)
class Row:
    """One line of the table: the median of `metric` in the run named `ours`.

    With `peer`, the line says how many times better that is than another run; `target` is the
    least that passes. With `base`, it says what multiple of another run's figure it is; `at_most`
    and `at_least` then bound that multiple. Otherwise they bound the figure itself.
    """

    title: str
    metric: str
    unit: str
    ours: str = "Tickwell"
    peer: str | None = None
    target: float | None = None
    higher_is_better: bool = False
    base: str | None = None
    at_most: float | None = None
    at_least: float | None = None
    floor: str | None = None
    """A run that does the least possible, shown beside the others."""

    def has_target(self) -> bool:
        return (self.target, self.at_most, self.at_least) != (None, None, None)


@dataclass(frozen=True)
class Case:
    """Runs that take turns, each in a fresh `Lab`, for `rounds` rounds."""

    name: str
    section: str
    """The heading that the rows stand under."""
    runs: Mapping[str, Callable[[Lab], Figures]]
    rows: Sequence[Row]
    rounds: int = 3
    note: str = ""
    """A sentence or two, printed under the table, on what exactly is measured."""
    by_default: bool = field(default=True, kw_only=True)
    """False for a case that runs only when it is named."""
