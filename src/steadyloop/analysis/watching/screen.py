"""Lay out followed runs as lines that fit a terminal."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from steadyloop.analysis.watching.following import Followed
from steadyloop.trackers.wording import duration, number, printable

_BLOCKS, _PLAIN_BLOCKS = "▁▂▃▄▅▆▇█", "_.,-~=*#"
_CURVE_CELLS, _BAR_CELLS, _LEAST_NAME_CELLS = 20, 10, 16
_COLUMNS = ("run", "status", "step", "progress", "done", "bar", "left", "resume", "best")
_FIRST_TO_GO = ("bar", "best", "progress", "resume", "left", "step", "done")
_MOODS = {"running": "good", **dict.fromkeys(["stalled", "failed", "crashed", "unreadable"], "bad")}


class Line(NamedTuple):
    """The text is printable. `mood` is "title", "good", "bad" or empty."""

    text: str
    mood: str = ""


def spark(points: Sequence[tuple[int, float]], cells: int, blocks: str = _BLOCKS) -> str:
    """A curve along the steps, from its lowest mean to its highest. `!` is for NaN and the infinities.

    >>> spark([(1, 4.0), (2, 2.0), (3, math.nan), (4, 1.0)], 20)
    '█▃!▁'
    >>> spark([(0, 4.0), (0, 1.0)], 20)  # A script that counts only epochs stays at step 0.
    '█▁'
    """
    if not points:
        return ""
    if points[0][0] == points[-1][0]:
        points = list(enumerate(value for _, value in points))
    cells, first, last = min(cells, len(points)), min(points)[0], max(points)[0]
    bins: dict[int, list[float]] = {}
    for step, value in points:
        bins.setdefault((step - first) * cells // (last - first + 1), []).append(value)
    means = [sum(x / 2 / len(values) for x in values) for _, values in sorted(bins.items())]  # Halves cannot overflow.
    finite = list(filter(math.isfinite, means))
    low, high = min(finite, default=0), max(finite, default=0)
    spread = high - low if high - low > 1e-12 * abs(high) else math.inf
    return "".join(blocks[round((x - low) / spread * (len(blocks) - 1))] if math.isfinite(x) else "!" for x in means)


def draw(runs: Sequence[Followed], root: Path, width: int, height: int | None, encoding: str = "utf-8") -> list[Line]:
    """A line for each run, and while there is room its curves and its trouble below that."""
    return _Screen(root, width, encoding).draw(runs, height)


class _Screen:
    def __init__(self, root: Path, width: int, encoding: str) -> None:
        self._root, self._width, self._encoding = root, width, encoding
        self._blocks = _BLOCKS if self._safe(_BLOCKS) == _BLOCKS else _PLAIN_BLOCKS

    def _safe(self, text: str) -> str:
        return printable(text).encode(self._encoding, "backslashreplace").decode(self._encoding)

    def draw(self, runs: Sequence[Followed], height: int | None) -> list[Line]:
        counts = Counter(run.summary.status for run in runs)
        title = ", ".join(f"{count} {status}" for status, count in counts.items()) or "no runs yet"
        lines = [Line(f"{time.strftime('%H:%M:%S')}  {title} in {self._root}")]
        room = math.inf if height is None else height - 2
        shown = runs if len(runs) <= room else runs[: max(1, int(room) - 1)]
        header, *rows = self._table(shown)
        lines += [Line(header, "title")] * bool(runs)
        room -= len(shown) + (len(shown) < len(runs))
        for run, row in zip(shown, rows, strict=True):
            lines.append(Line(row, "bad" if run.summary.check == "differs" else _MOODS.get(run.summary.status, "")))
            below = [line for line in (_trouble(run), self._curves(run)) if line.text] if room > 0 else []
            lines += below[: int(min(room, len(below)))]
            room -= len(below)
        if hidden := len(runs) - len(shown):
            lines.append(Line(f"and {hidden} more, which `steadyloop ls` lists"))
        return [line._replace(text=_cut(self._safe(line.text), self._width)) for line in lines[:height]]

    def _table(self, runs: Sequence[Followed]) -> list[str]:
        rows = [{name: self._safe(text) for name, text in self._facts(run).items()} for run in runs]
        columns = [name for name in _COLUMNS if any(row[name] for row in rows)]
        rows.insert(0, {name: "" if name == "bar" else name for name in columns})
        widths = {name: max(cell_len(row[name]) for row in rows) for name in columns}

        def left_for_names() -> int:
            return self._width - sum(cells + 2 for name, cells in widths.items() if name != "run")

        for name in _FIRST_TO_GO if runs else ():
            if left_for_names() < min(widths["run"], _LEAST_NAME_CELLS):
                widths.pop(name, None)
        if runs and widths["run"] > (cells := max(4, left_for_names())):
            widths["run"] = cells
            for row, name in zip(rows[1:], _shorten([row["run"] for row in rows[1:]], cells), strict=True):
                row["run"] = name
        return ["  ".join(set_cell_size(row[name], cells) for name, cells in widths.items()).rstrip() for row in rows]

    def _facts(self, run: Followed) -> dict[str, str]:
        summary, pace = run.summary, run.beat.pace if run.beat else None
        fraction = pace.fraction if pace else None
        left = pace.seconds_left if pace and summary.status == "running" else None
        filled = round(_BAR_CELLS * (fraction or 0))
        return {
            "run": str(summary.folder.relative_to(self._root) if summary.folder != self._root else summary.folder),
            "status": summary.status,
            "step": "" if summary.status == "unreadable" else str(summary.step),
            "progress": pace.progress if pace else summary.progress,
            "done": "" if fraction is None else f"{int(100 * fraction + 1e-9)}%",
            "bar": "" if fraction is None else (self._blocks[-1] * filled).ljust(_BAR_CELLS, self._blocks[0]),
            "left": "" if left is None else duration(left),
            "resume": (summary.check or "")[:20],
            "best": "" if summary.best is None else number(summary.best),
        }

    def _curves(self, run: Followed) -> Line:
        """Shorter curves, and then fewer, until they fit."""
        curves = list(run.curves().items())
        labels = [self._safe(f"{name} {number(run.summary.last[name])}") for name, _ in curves]
        for count in range(len(curves), 0, -1):
            cells = (self._width - sum(cell_len(label) + 3 for label in labels[:count])) // count
            if cells >= _CURVE_CELLS // 2 or count == 1:
                sparks = [spark(points, max(1, min(cells, _CURVE_CELLS)), self._blocks) for _, points in curves[:count]]
                return Line("".join(f"  {label} {curve}" for label, curve in zip(labels, sparks, strict=False)))
        return Line("")


def _trouble(run: Followed) -> Line:
    summary = run.summary
    notes = [
        f"no step for {duration(summary.seconds_since_step or 0)}; see its log" * (summary.status == "stalled"),
        run.error * (summary.status == "failed"),
        "a resume differed; see `steadyloop show`" * (summary.check == "differs"),
        summary.problem,
    ]
    return Line("".join(f"  {note}" for note in notes if note), "bad")


def _cut(text: str, cells: int) -> str:
    return text if cell_len(text) <= cells else set_cell_size(text, max(0, cells - 2)) + ".."[:cells]


def _shorten(names: Sequence[str], cells: int) -> list[str]:
    """Keep the ends of long names, or where that makes them alike the part from which they differ."""
    ends = [name if cell_len(name) <= cells else _cut(name[::-1], cells)[::-1] for name in names]
    long = [name for name in names if cell_len(name) > cells]
    if len(set(ends)) == len(set(names)) or not long:
        return ends
    shared = next((at for at, column in enumerate(zip(*long, strict=False)) if len(set(column)) > 1), 0)
    start = max(0, shared - cells // 3)
    return [_cut(".." * bool(start) + name[start:] if name in long else name, cells) for name in names]
