"""Group the runs that differ only in their seed, and average their curves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from steadyloop.analysis.listing import Summary
from steadyloop.analysis.report.curves import Columns, Numbers, pack_curves
from steadyloop.analysis.report.runs import Descent
from steadyloop.analysis.tables.entries import Entry, successor_of
from steadyloop.analysis.tables.grouping import CHANGED, RUN_SEED, key_of, precedence, split_settings, varying


@dataclass
class Group:
    """Runs with the same settings, by their place in the report."""

    settings: dict[str, Any]  # those that tell it from the other groups
    forked_at: list[int]
    changes: list[tuple[int, str]]  # of settings, by a restart
    members: list[int] = field(default_factory=list)  # the finished runs, one for each seed
    left_out: dict[int, str | int] = field(default_factory=dict)  # the others, with their status or whom they repeat


def group_runs(
    summaries: Sequence[Summary], descents: Sequence[Descent], over: Sequence[str], notes: list[str]
) -> tuple[list[Group], list[str]]:
    """The groups as `table` has them, and what they average over. A fork joins only runs with the same past."""
    entries = {
        index: Entry(summary.folder, summary.folder.resolve(), descent.record | {"config": summary.config})
        for index, (summary, descent) in enumerate(zip(summaries, descents, strict=True))
        if descent.record and summary.status != "unreadable"
    }
    if not entries:
        return [], list(over)
    split_settings(list(entries.values()), over, (), notes)
    kept, averaged = varying([x.settings for x in entries.values()]), varying([x.repeat for x in entries.values()])
    keys = {index: key_of(entry.settings, kept) for index, entry in entries.items()}
    by_id, folders = {descents[index].id: key for index, key in keys.items()}, {x.real for x in entries.values()}

    groups: dict[Any, Group] = {}
    repeats: dict[Any, list[int]] = {}
    for index, entry in entries.items():
        forks = [parent for parent in descents[index].parents if parent.how == "fork"]
        key = (keys[index], tuple((x.step, by_id.get(x.id)) for x in forks))
        if key not in groups:
            steps = [parent.step for parent in forks]
            later = [(step, text) for step, text in entry.changes if step not in steps]
            groups[key] = Group({name: entry.settings.get(name) for name in kept if name != CHANGED}, steps, later)
        if successor_of(entry.real) in folders:
            groups[key].left_out[index] = "replaced"
        elif summaries[index].status == "finished":
            repeats.setdefault((key, key_of(entry.repeat, averaged)), []).append(index)
        else:
            groups[key].left_out[index] = summaries[index].status
    for (key, _), same in repeats.items():
        counted = min(same, key=lambda index: precedence(entries[index]))
        groups[key].members.append(counted)
        groups[key].left_out |= {index: counted for index in same if index != counted}
    if unread := {index: "unreadable" for index in range(len(summaries)) if index not in entries}:
        groups[None] = Group(dict.fromkeys(name for name in kept if name != CHANGED), [], [], left_out={**unread})
    return list(groups.values()), [name for name in averaged if name != RUN_SEED] or list(over)


def mean_curves(members: Sequence[Columns], buckets: int) -> dict[str, dict[str, Any]]:
    """For each name the mean and the sample deviation, at the steps that all the runs with that name have."""
    means, deviations, facts = {}, {}, {}
    for name in dict.fromkeys(name for columns in members for name in columns.numbers):
        curves = [_by_step(*columns.points(name)) for columns in members if name in columns.numbers]
        span = sorted({float(steps[0]) for steps, _ in curves})
        # A score that each run has once, as for its best checkpoint.
        is_score = all(len(steps) == 1 for steps, _ in curves) and any(name in x.attached for x in members)
        if is_score:
            curves = [(np.array(span[-1:]), values) for _, values in curves]
        common = reduce(np.intersect1d, (steps for steps, _ in curves))
        grid = np.stack([values[np.searchsorted(steps, common)] for steps, values in curves])
        with np.errstate(invalid="ignore", over="ignore"):  # One run's NaN is the mean's too.
            means[name] = common, grid.mean(axis=0)
            if len(curves) > 1:
                deviations[name] = grid.std(axis=0, ddof=1)
        logged = len(np.unique(np.concatenate([steps for steps, _ in curves])))
        facts[name] = {"runs": len(curves), "partial": logged - len(common), "span": span if is_score else []}
    return {name: curve | facts[name] for name, curve in pack_curves(means, buckets, deviations).items()}


def _by_step(steps: Numbers, values: Numbers) -> tuple[Numbers, Numbers]:
    """Of several values at one step, the last."""
    unique, places = np.unique(steps[::-1], return_index=True)
    return unique, values[::-1][places]
