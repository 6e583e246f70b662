"""A table's numbers, and what it has to say about them."""

from __future__ import annotations

import io
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from steadyloop.analysis.spreadsheet import write_csv
from steadyloop.analysis.tables import formats


@dataclass
class Cell:
    """One metric over the runs of one group."""

    mean: float | None  # None if no run has the metric
    std: float | None  # the sample deviation; None for fewer than two runs
    n: int
    values: list[float]
    runs: list[Path]  # where each value is from
    steps: list[int]
    difference: float | None = None  # this mean less the baseline's
    interval: tuple[float, float] | None = None  # Welch's 95% confidence interval for the difference


@dataclass
class Group:
    """The runs that have the same settings."""

    settings: dict[str, Any]  # those that differ between the groups, and that this group has
    metrics: dict[str, Cell]
    runs: list[Path]
    is_baseline: bool = False


@dataclass
class Exclusion:
    """A run that was left out, of the whole table or of one metric."""

    folder: Path
    reason: str
    metric: str | None = None

    def __str__(self) -> str:
        return f"Left out{f' of {self.metric}' if self.metric else ''}: {self.folder} ({self.reason})."


@dataclass
class Table:
    """What `sl.table` returns. Printing it gives the table, with the exclusions and notes below."""

    metrics: list[str]
    over: list[str]
    at: str  # "last", or what was best, such as "highest val/acc"
    at_end: list[str]  # the metrics that were taken from the end instead, since they have no other value
    settings: list[str]  # the names of those that differ between the groups
    groups: list[Group]
    excluded: list[Exclusion]
    notes: list[str]

    @property
    def remarks(self) -> list[str]:
        """The exclusions and the notes, as sentences."""
        return [*map(str, self.excluded), *(f"Note: {note}" for note in self.notes)]

    def __str__(self) -> str:
        return formats.text(self)

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def to_markdown(self) -> str:
        """Return a pipe table, with the remarks as a list below it."""
        return formats.markdown(self)

    def to_latex(self) -> str:
        """Return a `tabular` for the booktabs package, with the remarks as comments."""
        return formats.latex(self)

    def to_csv(self) -> str:
        """Return the unrounded numbers, a line for each group. The remarks become a warning."""
        if self.remarks:
            warnings.warn("\n".join(self.remarks), stacklevel=2)
        write_csv(file := io.StringIO(), formats.csv_rows(self))
        return file.getvalue()

    def to_dict(self) -> dict[str, Any]:
        """Return everything as dicts and lists, with the folders as text."""

        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(plain, value))
            return str(value) if isinstance(value, Path) else value

        return asdict(self, dict_factory=lambda pairs: {name: plain(value) for name, value in pairs})
