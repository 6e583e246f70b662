"""Write CSV whose cells stay what they are in a spreadsheet and on a terminal."""

from __future__ import annotations

import csv
import heapq
import itertools
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from steadyloop.folder.attached import read_attached
from steadyloop.folder.history import read_history
from steadyloop.trackers.protocol import POSITION_KEYS
from steadyloop.trackers.wording import printable

ATTACHED = "steadyloop/attached"  # a column that is 1 in the rows that `sl.attach` has added


def write_csv(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """All text is quoted, so that a spreadsheet that splits on semicolons finds no new cell within it."""
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(cell, row) for row in rows)


def cell(value: Any) -> int | float | str:
    """A number as itself, and anything else as text that is no formula.

    >>> cell(-1.5), cell("=1+1"), cell(None), cell([1, 2])
    (-1.5, "'=1+1", '', '[1, 2]')
    """
    if value is None:
        return ""
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return "-1e999" if value == -math.inf else value  # A spreadsheet would take -inf for a formula.
    text = printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def history_table(folder: Path) -> Iterator[list[Any]]:
    """A header and then each row, with media as its path. Two passes find late names in constant memory.

    An attached row follows the history's rows of its step.
    """
    results = [row | {ATTACHED: 1} for row in read_attached(folder)]
    columns: dict[str, Any] = dict.fromkeys(POSITION_KEYS)
    count = 0
    for row in read_history(folder):
        columns |= row
        count += 1
    columns |= {name: None for row in results for name in row if name != ATTACHED}
    columns |= {ATTACHED: None} if results else {}
    yield list(columns)
    logged = itertools.islice(read_history(folder), count)  # A live run's later rows may have new names.
    for row in heapq.merge(logged, results, key=lambda row: row["step"]):
        yield [value["path"] if isinstance(value := row.get(name), dict) else value for name in columns]
