"""Lay a table out for a terminal, Markdown, LaTeX and CSV. Names and settings stay text in each."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from steadyloop.analysis.tables.estimates import CONFIDENCE, rounded
from steadyloop.trackers.wording import printable

if TYPE_CHECKING:
    from steadyloop.analysis.tables.result import Cell, Table

_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After the \\ of the line before, they would be its argument.
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}
_MARKDOWN = {
    **{char: f"\\{char}" for char in "\\`*_[]"},
    **{char: f"&#{ord(char)};" for char in "<>&|$~{}@"},  # Not every dialect takes a backslash before these.
}


def spell(value: Any) -> str:
    """A setting. Text is quoted where it could be taken for something else."""
    if isinstance(value, str) and value == value.strip() and value not in ("", "-"):
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    return json.dumps(value, ensure_ascii=False)


def caption(table: Table) -> str:
    where = "the last value" if table.at == "last" else f"the value at the step with the {table.at}"
    text = f"Mean ± sample standard deviation over {' and '.join(table.over)}, of {where} in each run."
    if any(group.is_baseline for group in table.groups):
        text += f" Differences from the baseline have Welch's {CONFIDENCE:.0%} confidence interval."
    return text


def _summary(cell: Cell, runs: int) -> str:
    if cell.mean is None:
        return "-"
    numbers = rounded([cell.mean] if cell.std is None else [cell.mean, cell.std], cell.std)
    return " ± ".join(numbers) + (f" (n={cell.n})" if cell.n != runs else "")


def _difference(cell: Cell) -> str:
    if cell.difference is None:
        return "-"
    if cell.interval is None:
        return rounded([cell.difference], None, "+")[0]
    low, high = cell.interval
    return "{} [{}, {}]".format(*rounded([cell.difference, low, high], (high - low) / 2, "+"))


def _grid(table: Table, words: Callable[[str], str] = str, numbers: Callable[[str], str] = str) -> list[list[str]]:
    compared = any(group.is_baseline for group in table.groups)
    heads = [*table.settings, "n"]
    for name in table.metrics:
        heads += [f"{name} (at end)" if name in table.at_end else name, *(["difference"] if compared else [])]
    grid = [[words(printable(head)) for head in heads]]
    for group in table.groups:
        row = [words(printable(spell(group.settings[x]))) if x in group.settings else "-" for x in table.settings]
        row.append(str(len(group.runs)))
        for cell in group.metrics.values():
            row.append(numbers(_summary(cell, len(group.runs))))
            if compared:
                row.append("baseline" if group.is_baseline else numbers(_difference(cell)))
        grid.append(row)
    return grid


def _aligned(grid: Sequence[Sequence[str]], between: str) -> list[str]:
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    return [between.join(x + " " * (width - cell_len(x)) for x, width in zip(row, widths, strict=True)) for row in grid]


def text(table: Table) -> str:
    lines = [*map(str.rstrip, _aligned(_grid(table), "  ")), "", caption(table), *table.remarks]
    return "\n".join(map(printable, lines))


def markdown(table: Table) -> str:
    def words(text: str) -> str:
        return printable(text).translate(str.maketrans(_MARKDOWN)).replace("://", "&#58;//")

    head, *rows = _grid(table, words)
    lines = [f"| {line} |" for line in _aligned([head, ["---"] * len(head), *rows], " | ")]
    remarks = [f"- {words(remark)}" for remark in table.remarks]
    return "\n".join([*lines, "", words(caption(table)), "", *remarks]).rstrip()


def latex(table: Table) -> str:
    def words(text: str) -> str:
        return re.sub(r"([-',])(?=\1)", r"\1{}", text.translate(str.maketrans(_LATEX)))  # Pairs would be ligatures.

    def numbers(text: str) -> str:
        text, _, count = text.partition(" (")
        text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text).replace("±", r"\pm").replace(" [", r"\ [")
        text = text.replace("inf", r"\infty").replace("nan", r"\mathrm{NaN}")
        return text if text == "-" else f"${text}$" + (f" (${count[:-1]}$)" if count else "")

    grid = _grid(table, words, numbers)
    head, *rows = (rf"{line} \\" for line in _aligned(grid, " & "))
    columns = "l" * len(table.settings) + "r" * (len(grid[0]) - len(table.settings))
    comments = [f"% {words(printable(line))}" for line in (caption(table).replace("±", "and"), *table.remarks)]
    body = [r"\toprule", head, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}"])


def csv_rows(table: Table) -> Iterator[list[Any]]:
    compared = any(group.is_baseline for group in table.groups)
    parts = ["mean", "std", "n", *(["difference", "low", "high"] if compared else [])]
    yield [*table.settings, *(f"{name}.{part}" for name in table.metrics for part in parts)]
    for group in table.groups:
        row = ["null" if (value := group.settings.get(name, "")) is None else value for name in table.settings]
        for cell in group.metrics.values():
            row += [cell.mean, cell.std, cell.n, cell.difference, *(cell.interval or (None, None))][: len(parts)]
        yield row
