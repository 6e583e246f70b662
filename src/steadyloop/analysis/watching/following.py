"""Keep the summaries of the runs under a folder up to date, reading only what has changed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadyloop.analysis.listing import Summary, find_runs, section, summarize
from steadyloop.analysis.watching.curves import Curves
from steadyloop.errors import FolderError, SteadyloopError
from steadyloop.folder import attached, history, lock, record
from steadyloop.folder.heartbeat import Beat, read_beat

LIVE = ("running", "stalled")
SECONDS_BETWEEN_SEARCHES = 10.0  # for runs that have appeared, and for changes to those that are not live
_MAX_CURVES = 3


class Followed:
    """One run. `metrics` are the names to draw, and by default the loss and the watched value."""

    def __init__(self, folder: Path, metrics: Sequence[str] = ()) -> None:
        self.summary = Summary(folder, "unreadable")
        self.beat: Beat | None = None  # while it is live
        self.error = ""  # the last line of what it has failed with
        self._folder, self._metrics = folder, metrics
        self._stamps: list[tuple[int, int, int] | None] = []
        self._start: Any = None
        self._memory: dict[str, Any] = {}
        self._curves: Curves | None = None
        self._are_curves_behind = True

    @property
    def is_live(self) -> bool:
        return self.summary.status in LIVE

    @property
    def is_gone(self) -> bool:
        return self._stamps[0] is None

    def update(self) -> None:
        stamps = [_stamp(self._folder / name) for name in (record.NAME, history.NAME, lock.NAME, attached.NAME)]
        if stamps == self._stamps and not self.is_live and not self.summary.problem:
            return
        try:
            if stamps[:1] != self._stamps[:1]:
                self._read_start()
            self.summary = summarize(self._folder, self._memory)
        except SteadyloopError as error:
            self.summary = Summary(self._folder, "unreadable", problem=str(error))
        self.beat = read_beat(self._folder) if self.is_live else None
        self._stamps, self._are_curves_behind = stamps, True

    def _read_start(self) -> None:
        found = record.read_record(self._folder)
        start = found["starts"][-1] if found["starts"] else {}
        self.error = str(section(start, "end").get("error", "")).strip().rpartition("\n")[2]
        if (identity := (found.get("id"), start.get("time"))) != self._start:  # It cuts the history back.
            self._start, self._memory, self._curves = identity, {}, None

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        """They are read on demand, since most of many runs are not on the screen."""
        names = self._names()
        if self._curves is None or self._curves.names != names:
            self._curves, self._are_curves_behind = Curves(self._folder, names), True
        if self._are_curves_behind and names:
            with contextlib.suppress(OSError, FolderError):  # The summary reports either.
                self._curves.update()
            self._are_curves_behind = False
        return {name: self._curves.points(name) for name in names}

    def _names(self) -> list[str]:
        logged, watched = self.summary.last, self.summary.watched
        if self._metrics:
            return [name for name in dict.fromkeys(self._metrics) if name in logged]
        own = [name for name in logged if not name.startswith(("perf/", "steadyloop/"))]
        losses = [name for name in own if name.rpartition("/")[2] == "loss"] or [x for x in own if "loss" in x.lower()]
        evaluations = [name for name in own if name.startswith(("val/", "valid/", "eval/"))]
        chosen = [*(losses or own)[:1], *(name for name in own if name == watched), *evaluations]
        return list(dict.fromkeys(chosen))[:_MAX_CURVES]


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Watcher:
    """The runs under a folder. One that is not there at first is an error, and one that goes later has no runs."""

    def __init__(self, folder: str | os.PathLike[str], depth: int, metrics: Sequence[str] = ()) -> None:
        self.folder, self._depth, self._metrics = Path(folder).expanduser(), depth, metrics
        self._runs: dict[Path, Followed] = {}
        self._search(find_runs(folder, depth))

    def _search(self, paths: Sequence[Path]) -> None:
        self._runs = {path: self._runs.get(path) or Followed(path, self._metrics) for path in paths}
        self._searched = time.monotonic()
        for run in self._runs.values():
            run.update()

    def update(self) -> None:
        if time.monotonic() - self._searched < SECONDS_BETWEEN_SEARCHES:
            for run in (run for run in self._runs.values() if run.is_live):
                run.update()
            return
        try:
            self._search(find_runs(self.folder, self._depth))
        except FolderError:
            self._search([])

    @property
    def runs(self) -> list[Followed]:
        """The stalled ones, then the running ones, each by name, and then the others, the most recent first."""

        def rank(run: Followed) -> tuple[bool, bool, float]:
            return run.summary.status != "stalled", not run.is_live, 0 if run.is_live else -(run.summary.updated or 0)

        return sorted((run for run in self._runs.values() if not run.is_gone), key=rank)
