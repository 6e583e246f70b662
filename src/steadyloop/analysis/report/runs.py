"""Find and name the runs of a report, and read their descent, restarts, checkpoints, ending and time."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path, PurePath
from typing import Any

from steadyloop.analysis.listing import (
    Summary,
    find_runs,
    flat_config,
    last_end,
    section,
    summarize,
    summarize_or_explain,
)
from steadyloop.analysis.report.curves import Columns
from steadyloop.analysis.report.endings import ending
from steadyloop.errors import FolderError, SteadyloopError, UsageError
from steadyloop.folder import record
from steadyloop.folder.checkpoints import ENDING, CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.lineage import Parent, parents_of
from steadyloop.trackers.wording import duration, printable
from steadyloop.tuning.summary import Sweep, Trial, is_sweep, read_sweep

_ACTIVITIES = ("data", "evaluation", "saving")

_VERDICTS = {word: f" (resume {word})" for word in ("confirmed", "data confirmed", "close", "differs")}


@dataclass
class _TrialSummary(Summary):
    error: str | None = None  # A trial can fail outside its Run.


@dataclass
class Descent:
    """A run's id, starts and parents. It is empty for a run that cannot be read."""

    id: str | None = None
    starts: list[dict[str, Any]] = field(default_factory=list)
    parents: list[Parent] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, summary: Summary) -> Descent:
        try:
            found = record.read_record(summary.folder)
        except SteadyloopError:  # The summary has the reason.
            return cls()
        return cls(record.identity_of(found), found["starts"], parents_of(found), found)

    @property
    def started(self) -> float:
        """When it was last started."""
        return _amount(self.starts[-1].get("time")) if self.starts else 0

    def ancestors(self, places: Mapping[str | None, int]) -> list[dict[str, int]]:
        """Those that are in the report, the nearest first, each with the last step that it shares with this run."""
        shared = accumulate((parent.step for parent in reversed(self.parents)), min)
        pairs = zip(reversed(self.parents), shared, strict=True)
        return [{"run": places[parent.id], "step": step} for parent, step in pairs if parent.id in places]


def gather(folders: Sequence[str | os.PathLike[str]]) -> tuple[str, dict[str, Summary], list[str]]:
    """A title, the runs by a name that leaves out their common path, and notes. A sweep's best trial is first."""
    if not folders:
        raise UsageError("A report needs at least one folder. Give a run, a sweep, or a folder of runs.")
    found: dict[Path, Summary] = {}
    notes: list[str] = []
    for folder in folders:
        for summary in _under(Path(folder).expanduser(), notes):
            found.setdefault(summary.folder.resolve(), summary)
    # Not resolved, so that a link keeps the name that its owner gave it.
    paths = [Path(os.path.normpath(summary.folder.absolute())) for summary in found.values()]
    try:
        root = Path(os.path.commonpath([path.parent for path in paths]))
        names = [path.relative_to(root).as_posix() for path in paths]
    except ValueError:  # on several drives
        root, names = Path(), [path.as_posix() for path in paths]
    title = names[0] if len(names) == 1 else root.name or "runs"
    return title, dict(zip(names, found.values(), strict=True)), notes


def _under(folder: Path, notes: list[str]) -> list[Summary]:
    """Among several runs, one that cannot be read hides no other."""
    paths = find_runs(folder)
    if not paths:
        raise FolderError(f"{folder} holds no run: there is no {record.NAME} in it or below it. Check the path.")
    if paths == [folder]:
        return [summarize(folder)]
    summaries = {path: summarize_or_explain(path) for path in paths}
    if all(summary.status == "unreadable" for summary in summaries.values()):
        raise FolderError(f"No run under {folder} can be read. {summaries[paths[0]].problem}")
    ranked = []
    for parent in filter(is_sweep, dict.fromkeys(path.parent for path in paths)):
        try:
            sweep = read_sweep(parent)
        except FolderError as error:
            notes.append(f"The trials are not ranked. {str(error).replace(str(parent), parent.name)}")
            continue
        for trial in sweep.ranked:
            if trial.folder in summaries:
                ranked.append(_as_trial(summaries.pop(trial.folder), sweep, trial))
            else:
                notes.append(f"{trial.folder.name} ({trial.state}) has no run to show.")
    return [*ranked, *summaries.values()]


def _as_trial(summary: Summary, sweep: Sweep, trial: Trial) -> Summary:
    if summary.status != "unreadable":
        summary = _TrialSummary(**vars(summary), error=trial.error)
        known = flat_config(summary)  # A trial's Run need not have been given its parameters.
        summary.config = summary.config | {name: x for name, x in trial.params.items() if name not in known}
        summary.status = trial.state
        if trial.value is not None:
            summary.watched, summary.maximize, summary.best = sweep.watched, sweep.maximize, trial.value
    return summary


def timeline(summary: Summary, descent: Descent, columns: Columns) -> tuple[dict[str, Any], list[str]]:
    """A run's marks and seconds as the page takes them, and notes on what could not be read."""
    notes: list[str] = []

    def note(path: Path, error: Exception) -> None:
        if path.exists():  # A live run may have rotated it away.
            notes.append(str(error))

    checkpoints: list[SavedCheckpoint] = []
    if summary.status != "unreadable":
        try:
            checkpoints = list(CheckpointDirectory(summary.folder).newest_first(note))
        except SteadyloopError as error:
            notes.append(str(error))
    newest = next((saved for saved in checkpoints if saved.resumable), None)
    if newest is not None:
        try:
            newest = newest.ending() or newest
        except SteadyloopError as error:
            note(newest.path / ENDING, error)
    restarts = [(_amount(x.get("step")), _amount(x.get("lost_seconds")), x) for x in descent.starts[1:]]
    for parent in descent.parents:  # A fork's first start is no restart.
        if first := next((x for x in restarts if x[0] == parent.step and parent.how != "copy"), None):
            restarts.remove(first)
    lost = sum(seconds for _, seconds, _ in restarts)
    best = next((saved for saved in checkpoints if saved.best), None)
    end = last_end(descent.starts)
    untimed = 0.0
    if descent.started and (newest is None or summary.status != "finished"):
        since = max(descent.started, _amount(newest and newest.meta.get("time")))
        untimed = max(since, _amount(end.get("time")), _amount(columns.last_time)) - since
    marks = {
        "restarts": [{"step": step, "text": _restart(start, seconds)} for step, seconds, start in restarts],
        "forks": [
            {"step": x.step, "text": printable(str(replace(x, folder=PurePath(x.folder).name)))}
            for x in descent.parents
        ],
        "checkpoints": [
            {
                "step": _logged_at(saved, summary, columns) if saved.best else saved.step,
                "best": saved is best,
                "text": _describe(saved, saved is best),
            }
            for saved in reversed(checkpoints)
        ],
        "ending": ending(summary.status, summary.step, end.get("error") or getattr(summary, "error", None)),
        "seconds": _seconds(newest, lost, untimed) if descent.starts else None,
    }
    return marks, notes


def _logged_at(best: SavedCheckpoint, summary: Summary, columns: Columns) -> int:
    """The step of the best value's row. One logged inside a step is saved at once, before that step is counted."""
    if summary.watched is None or summary.watched not in columns.numbers:
        return best.step
    steps, values = columns.points(summary.watched)
    near = (steps == best.step) | (steps == best.step + 1)
    sign = -1 if summary.maximize else 1
    found = [(sign * x, int(step)) for step, x in zip(steps[near], values[near], strict=True) if not math.isnan(x)]
    return min(found)[1] if found else best.step


def _restart(start: dict[str, Any], lost: float) -> str:
    return f"lost {duration(lost)}, restarted{_VERDICTS.get(str(start.get('check')), '')}"


def _describe(saved: SavedCheckpoint, best: bool) -> str:
    return " ".join(["best checkpoint" if best else "checkpoint", *map(repr, saved.names)])


def _seconds(saved: SavedCheckpoint | None, lost: float, untimed: float) -> dict[str, float]:
    """Only checkpoints record what the time was spent on. `untimed` has passed since the newest."""
    stored = section(saved.meta, "seconds") if saved else {}
    spent = {name: _amount(stored.get(name)) for name in _ACTIVITIES}
    compute = max(0.0, _amount(stored.get("total")) - sum(spent.values()))
    return {"compute": compute, **spent, "lost": lost, "untimed": untimed}


def _amount(value: Any) -> float:
    """A count of steps or seconds from a file that anything may have edited."""
    return value if isinstance(value, int | float) and 0 <= value < 2**53 else 0
