"""`table`: the mean and the deviation of metrics over seeds, for each setting."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from steadyloop.analysis.tables.cautions import cautions
from steadyloop.analysis.tables.entries import Entry, common_watch, gather, known_names, read_values, unreadable
from steadyloop.analysis.tables.estimates import deviation_of, mean_of, welch_margin
from steadyloop.analysis.tables.grouping import find_baseline, group, split_settings
from steadyloop.analysis.tables.result import Cell, Exclusion, Group, Table
from steadyloop.analysis.tables.values import Watch
from steadyloop.errors import SteadyloopError, UsageError

Folder = str | os.PathLike[str]


def table(
    folders: Folder | Iterable[Folder],
    metric: str | Iterable[str],
    over: str | Iterable[str] = "seed",
    at: Literal["last", "best"] = "last",
    *,
    baseline: Mapping[str, Any] | Folder | None = None,
    ignore: str | Iterable[str] = (),
    maximize: str | None = None,
    minimize: str | None = None,
) -> Table:
    """Group finished runs by their settings, and give each group's mean, sample deviation and count. Needs no torch.

    Unfinished, failed, unreadable and duplicate runs are left out, and named in the result's `excluded`.

    Args:
        folders: One folder or several, each a run or a folder with runs below it.
        metric: The name of a logged or attached number, or several.
        over: The settings to average over, by dotted name. "seed" is the config's and the one given to `Run`.
        at: "last" takes each metric's last value, and "best" its value at the step where the watched one was best.
        baseline: Settings that pick one group, or the folder of one of its runs. The other groups get their
            difference from it, with Welch's 95% confidence interval.
        ignore: Settings that do not tell groups apart, such as a time stamp. Patterns are as in `allow_change`.
        maximize: With `at="best"`, the name to select on, instead of the one that the runs watch.
        minimize: The same, for a name that is best when lowest.

    >>> result = table(["runs/a", "runs/b"], "loss")
    >>> [(group.settings, group.metrics["loss"].n) for group in result.groups]
    [({'lr': 0.1}, 1), ({'lr': 0.2}, 1)]
    """
    metrics, over, ignore = _names("metric", metric), _names("over", over), _names("ignore", ignore, least=0)
    watch = _chosen_watch(at, maximize, minimize)
    paths = [Path(x).expanduser() for x in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    excluded: list[Exclusion] = []
    notes: list[str] = []
    finished = _require_any(gather(paths, excluded, notes), excluded)
    needs_own = at == "best" and watch is None
    watch = common_watch(finished) if needs_own else watch
    entries = []
    for entry in finished:
        if needs_own and entry.watch is None:
            excluded.append(Exclusion(entry.folder, "not known to watch a value; give --maximize or --minimize"))
            continue
        try:
            read_values(entry, metrics, watch, notes)
            entries.append(entry)
        except SteadyloopError as error:
            excluded.append(unreadable(entry.folder, error))
    _require_metrics(_require_any(entries, excluded), metrics)
    split_settings(entries, over, ignore, notes)
    names, members = group(entries, excluded)
    groups = [_summed_up(runs, names, metrics) for runs in members]
    if baseline is not None:
        _compare(groups, groups[find_baseline(baseline, members, names)])
    counted = [entry for runs in members for entry in runs]
    excluded += [Exclusion(x.folder, reason, name) for x in counted for name, reason in x.lacks.items()]
    excluded.sort(key=lambda exclusion: exclusion.folder)
    notes += cautions(members, names, metrics, watch)
    at_end = [name for name in metrics if any(name in x.at_end for x in counted)]
    return Table(metrics, over, str(watch or "last"), at_end, names, groups, excluded, list(dict.fromkeys(notes)))


def _names(argument: str, given: Any, least: int = 1) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(names) < least or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"{argument} is {given!r}. Give a name, or a list of names.")
    return list(dict.fromkeys(names))


def _chosen_watch(at: str, maximize: str | None, minimize: str | None) -> Watch | None:
    if at not in ("last", "best"):
        raise UsageError(f"at is {at!r}. Pass 'last' or 'best'.")
    if (maximize and minimize) or ((maximize or minimize) and at != "best"):
        raise UsageError("--maximize and --minimize say which step is best. Give one of them, along with --at best.")
    return Watch(name, bool(maximize)) if (name := maximize or minimize) else None


def _require_any(entries: list[Entry], excluded: Sequence[Exclusion]) -> list[Entry]:
    if not entries:
        lines = ["There is no finished run to make a table of. Check the paths, or resume the runs.", *excluded[:20]]
        raise UsageError("\n".join(map(str, lines)))
    return entries


def _require_metrics(entries: Sequence[Entry], metrics: Sequence[str]) -> None:
    for name in metrics:
        if not any(name in entry.values for entry in entries):
            known = known_names(entries)
            choices = difflib.get_close_matches(name, known, 20, cutoff=0)
            elsewhere = "Use --at last, select on a logged name, or attach it at the best step."
            remedy = elsewhere if name in known else f"Choose from {choices}."
            raise UsageError(
                f"No run has a value for {name!r} ({entries[0].folder}: {entries[0].lacks[name]}). {remedy}"
            )


def _summed_up(runs: Sequence[Entry], names: Sequence[str], metrics: Sequence[str]) -> Group:
    cells = {}
    for name in metrics:
        found = {entry.folder: entry.values[name] for entry in runs if name in entry.values}
        values, steps = [x.number for x in found.values()], [x.step for x in found.values()]
        cells[name] = Cell(mean_of(values), deviation_of(values), len(values), values, list(found), steps)
    settings = {name: runs[0].settings[name] for name in names if name in runs[0].settings}
    return Group(settings, cells, [entry.folder for entry in runs])


def _compare(groups: Sequence[Group], baseline: Group) -> None:
    baseline.is_baseline = True
    for name, theirs in baseline.metrics.items():
        for ours in (other.metrics[name] for other in groups if other is not baseline):
            if ours.mean is not None and theirs.mean is not None:
                ours.difference = ours.mean - theirs.mean
                if (margin := welch_margin(ours.values, theirs.values)) is not None:
                    ours.interval = ours.difference - margin, ours.difference + margin
