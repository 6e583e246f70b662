"""The latest and the best values of a history, so that a reader need not go through all of it.

A digest holds up to a mark in the history, and is used only while that mark matches the file. Each checkpoint has one,
and a file has a later one. With neither, the rows themselves give the same answer.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyloop.checkpoint.schema import Maybe, check, is_count
from steadyloop.errors import FolderError
from steadyloop.folder import history
from steadyloop.folder.record import reading_json

NAME = "metrics.digest.json"
EVERY_BYTES = 64 * 1024  # of history, between two writes of the file
_MARK = dict.fromkeys(history.START, is_count)
_SCHEMA = {"watched": Maybe(str), "maximize": bool, "best": Maybe((is_count, str)), "last": [(str, str)]}


@dataclass
class Digest:
    """What the rows so far come to. `watched` is the name given as `maximize` or `minimize`."""

    watched: str | None = None
    maximize: bool = False
    best: float | None = None
    best_step: int | None = None  # of the first row with that value
    latest: dict[str, Any] = field(default_factory=dict)  # all rows, each laid over those before it

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """A run calls this with all its rows, hence the plain loops."""
        name, sign, update = self.watched, 1 if self.maximize else -1, self.latest.update
        for row in rows:
            update(row)
        if not name:
            return
        rows = [row for row in rows if name in row]
        values = [row[name] for row in rows]
        if set(map(type, values)) == {float} and not math.isnan(top := (max if self.maximize else min)(values)):
            rows = [rows[values.index(top)]]
        for row in rows:
            value = number(row[name])
            if value is not None and not math.isnan(value) and (self.best is None or sign * value > sign * self.best):
                self.best, self.best_step = value, row["step"]

    @property
    def last(self) -> dict[str, float]:
        """The latest value of each name, except for media."""
        numbers = {name: number(value) for name, value in self.latest.items() if name not in history.POSITION}
        return {name: value for name, value in numbers.items() if value is not None}

    def stored(self) -> dict[str, Any]:
        """Plain JSON, with the numbers as text."""
        best = None if self.best is None else [self.best_step, repr(self.best)]
        last = [[name, repr(value)] for name, value in self.last.items()]
        return {"watched": self.watched, "maximize": self.maximize, "best": best, "last": last}

    @classmethod
    def from_stored(cls, stored: Any) -> Digest:
        check(stored, _SCHEMA, "the digest")
        step, best = (stored["best"][0], float(stored["best"][1])) if stored["best"] else (None, None)
        return cls(stored["watched"], stored["maximize"], best, step, {name: float(x) for name, x in stored["last"]})


def number(value: Any) -> float | None:
    """A logged value as a number, or None for media. NaN and the infinities are text in the file."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def write_digest(folder: Path, digest: Digest, mark: Mapping[str, int]) -> None:
    """It is not synced, and a failure is passed over, since the history has all that it says."""
    with contextlib.suppress(OSError):
        (temporary := folder / f".{NAME}.tmp").unlink(missing_ok=True)
        with temporary.open("x", encoding="ascii") as file:
            file.write(json.dumps({"history": mark, "digest": digest.stored()}))
        temporary.replace(folder / NAME)


def watched_in(starts: Sequence[Mapping[str, Any]], metas: Sequence[Mapping[str, Any]]) -> tuple[str | None, bool]:
    """The watched name, and whether it should rise. Formats before 3 say so only in checkpoints, the newest last."""
    if starts and isinstance(name := starts[-1].get("watched", 0), (str, type(None))):
        return name, starts[-1].get("maximize") is True
    watch: dict[str, Any] = metas[-1]["watch"] if metas else {"name": None}
    return watch["name"], watch["name"] is not None and watch["sign"] > 0


def _recorded(
    folder: Path, watched: str | None, maximize: bool, metas: Iterable[Mapping[str, Any]]
) -> tuple[Digest, int]:
    """The furthest digest that fits the history, in the file or in checkpoints' `metas`, and the offset of its end."""
    entries = list(metas)
    with contextlib.suppress(FolderError), reading_json(folder / NAME, "run folder") as entry:
        check(entry, {"history": _MARK}, "it")
        entries.append(entry)
    for entry in sorted(entries, key=lambda entry: -entry["history"]["bytes"]):
        with contextlib.suppress(ValueError, OSError, OverflowError):
            digest = Digest.from_stored(entry.get("digest"))
            if (digest.watched, digest.maximize) == (watched, maximize) and history.has_mark(folder, entry["history"]):
                return digest, entry["history"]["bytes"]
    return Digest(watched, maximize), 0


def read_digest(
    folder: Path,
    watched: str | None,
    maximize: bool,
    metas: Iterable[Mapping[str, Any]] = (),
    memory: dict[str, Any] | None = None,
) -> Digest:
    """That of the whole history. A caller that asks again and again passes one `memory`, which is empty at first."""
    digest, offset = _recorded(folder, watched, maximize, [*metas, memory] if memory else metas)
    for rows, mark in history.skim(folder, offset):
        digest.add(rows)
        if memory is not None:
            memory |= {"history": mark, "digest": digest.stored()}
    return digest
