"""Find the runs of a table, read what it needs of each, and say why one does not count."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyloop.analysis.listing import DEPTH, find_runs, last_end, section, summarize
from steadyloop.analysis.tables.result import Exclusion
from steadyloop.analysis.tables.values import Value, Watch, first_value, last_value, only_at_end, open_history
from steadyloop.errors import FolderError, SteadyloopError, UsageError
from steadyloop.folder.attached import read_attached
from steadyloop.folder.checkpoints import CheckpointDirectory
from steadyloop.folder.digest import read_digest, watched_in
from steadyloop.folder.reading import read_state
from steadyloop.tuning.summary import Sweep, is_sweep, load


@dataclass(eq=False)
class Entry:
    """A finished run."""

    folder: Path
    real: Path  # the folder with its links resolved
    record: dict[str, Any]
    watch: Watch | None = None  # its own
    meta: dict[str, Any] | None = None  # its newest checkpoint's, where that was needed
    values: dict[str, Value] = field(default_factory=dict)
    lacks: dict[str, str] = field(default_factory=dict)  # why a metric has no value
    at_end: set[str] = field(default_factory=set)
    settings: dict[str, Any] = field(default_factory=dict)
    repeat: dict[str, Any] = field(default_factory=dict)  # the settings that are averaged over
    changes: list[tuple[int, str]] = field(default_factory=list)  # of the other settings, each with its step

    def _end(self, name: str) -> Any:
        found = last_end(self.record["starts"]).get(name)
        return found if isinstance(found, int | float) else 0

    @property
    def length(self) -> int:
        return int(self._end("step"))

    @property
    def former_ends(self) -> list[Any]:
        """The steps at which it had finished, before it was trained further."""
        ends = (section(start, "end") for start in self.record["starts"])
        return [x.get("step") for x in ends if x.get("status") == "finished" and x.get("step") != self.length]

    @property
    def ended(self) -> float:
        return float(self._end("time"))


def gather(folders: Sequence[Path], excluded: list[Exclusion], notes: list[str]) -> list[Entry]:
    """The finished runs at or below the folders, each once."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if folder.is_file() and len(folders) > 1:  # A shell's runs/* also gives the logs that lie there.
            continue
        if not (runs := find_runs(folder)):
            excluded.append(Exclusion(folder, f"no run within {DEPTH} levels of it"))
        for path in runs:
            if (real := path.resolve()) in found:
                notes.append(f"{path} was given more than once, and counts once.")
            found.setdefault(real, path)
    entries, sweep_at = [], functools.cache(_sweep_at)
    for real, path in found.items():
        if (original := successor_of(real)) and (successor := found.get(original)):
            excluded.append(Exclusion(path, f"replaced by {successor}; rename it to count it"))
            continue
        try:
            record, status = read_state(path)
        except SteadyloopError as error:
            excluded.append(unreadable(path, error))
            continue
        if status == "finished":
            entries.append(Entry(path, real, record))
        else:
            excluded.append(Exclusion(path, _unfinished(real, record, status, sweep_at)))
    return entries


def successor_of(folder: Path) -> Path | None:
    """The folder from which `fresh` or `rewind` has moved this run aside."""
    name = re.sub(r"\.old-\d+$", "", folder.name)
    return None if name in ("", folder.name) else folder.with_name(name)


def unreadable(folder: Path, problem: object) -> Exclusion:
    return Exclusion(folder, f"unreadable: {str(problem).rstrip('.')}")


def _sweep_at(folder: Path) -> Sweep | None:
    with contextlib.suppress(FolderError):
        return load(folder) if is_sweep(folder) else None
    return None


def _unfinished(folder: Path, record: dict[str, Any], status: str, sweep_at: Callable[[Path], Sweep | None]) -> str:
    if status == "running":
        return "still running"
    if (sweep := sweep_at(folder.parent)) and any(x.state == "pruned" and x.folder == folder for x in sweep.trials):
        status = "pruned"
    step = last_end(record["starts"]).get("step")
    return status if step is None else f"{status} at step {step}"


def common_watch(entries: Sequence[Entry]) -> Watch:
    """What the runs watch, if those that watch anything agree."""
    for entry in entries:
        with contextlib.suppress(SteadyloopError):
            checkpoints = CheckpointDirectory(entry.folder).newest_first(lambda path, error: None)
            entry.meta = next((saved.meta for saved in checkpoints if saved.resumable), None)
        name, maximize = watched_in(entry.record["starts"], [entry.meta] if entry.meta else [])
        entry.watch = Watch(name, maximize) if isinstance(name, str) else None
    watches = {entry.watch: entry.folder for entry in reversed(entries) if entry.watch}
    if len(watches) != 1:
        kinds = ", ".join(f"{folder} the {watch}" for watch, folder in watches.items())
        cause = f"The runs watch different values: {kinds}" if watches else "No run is known to watch a value"
        raise UsageError(f"{cause}. Say what is best with --maximize NAME or --minimize NAME, or use --at last.")
    return next(iter(watches))


def read_values(entry: Entry, metrics: Sequence[str], watch: Watch | None, notes: list[str]) -> None:
    """Fill in a value for each metric, or else the reason why there is none."""
    attached, best = read_attached(entry.folder), _best_value(entry, watch, notes) if watch else None
    with open_history(entry.folder) as logged:
        rows = logged.rows_with(watch.name, best) if watch and best else []
        # In a script that counts only epochs, a step does not say which weights gave an attached value.
        later = [row for row in reversed(attached) if best and entry.length and row["step"] == best.step]
        current = [row for row in attached if row["step"] not in entry.former_ends]
        for name in metrics:
            own = first_value(rows, name) if watch else next(logged.newest_first(name), None)
            if watch is None:
                value = last_value(logged, attached, name)
            else:
                value = own if name == watch.name else first_value(later, name) or own
            if value and own and value.step == own.step and repr(value) != repr(own):
                notes.append(
                    f"{name} of {entry.folder} is the {value.number:g} that was attached at step {own.step}, and not "
                    f"the {own.number:g} that was logged there."
                )
            if watch and best and not value and (value := only_at_end(logged, current, name, entry.length)):
                entry.at_end.add(name)
            if value:
                entry.values[name] = value
            elif watch and not best:
                entry.lacks[name] = f"no best step: {watch.name} was never logged, or always NaN"
            elif best and (last := last_value(logged, attached, name)):
                entry.lacks[name] = f"no value at the best step, {best.step}; its last is at step {last.step}"
            else:
                entry.lacks[name] = "no such number was logged or attached"


def _best_value(entry: Entry, watch: Watch, notes: list[str]) -> Value | None:
    digest = read_digest(entry.folder, *watch, [entry.meta] if entry.meta else [])
    if digest.best is None or digest.best_step is None:
        return None
    if entry.meta and (saved := entry.meta["watch"]["best"]) and not math.isclose(float(saved), digest.best):
        notes.append(
            f"The best checkpoint of {entry.folder} has {watch.name} {float(saved):g}, but the table uses the best "
            f"row of its history, with {digest.best:g} at step {digest.best_step}."
        )
    return Value(digest.best, digest.best_step)


def known_names(entries: Sequence[Entry]) -> list[str]:
    """For a message: some names that do have values."""
    names: set[str] = set()
    for entry in itertools.islice(entries, 5):
        with contextlib.suppress(SteadyloopError):
            summary = summarize(entry.folder)
            names.update(summary.last, summary.attached)
    return sorted(names)
