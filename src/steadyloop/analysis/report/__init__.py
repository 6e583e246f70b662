"""`report`: one HTML page about a run, several runs or a sweep."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from steadyloop.analysis.export import writing
from steadyloop.analysis.listing import Summary, flat_config, varying_config
from steadyloop.analysis.report.curves import ATTACHED, Columns
from steadyloop.analysis.report.groups import Group, group_runs, mean_curves
from steadyloop.analysis.report.media import MediaSeries, fill
from steadyloop.analysis.report.order import headline, ranked
from steadyloop.analysis.report.page import Page
from steadyloop.analysis.report.runs import Descent, gather, timeline
from steadyloop.errors import UsageError, whole_number
from steadyloop.trackers.wording import printable

BUCKETS = 36_000  # for all curves of a page together, which comes to about 3 MB
MAX_CELL = 500  # characters of one value in a table
MAX_SETTINGS, MAX_LAST_VALUES, MAX_ATTACHED = 100, 4, 8  # columns of the table of runs

Folder = str | os.PathLike[str]


def report(
    folders: Folder | Iterable[Folder],
    output: Folder = "report.html",
    *,
    size_mb: int = 10,
    over: str | Iterable[str] = "seed",
) -> Path:
    """Write an offline HTML report with the runs' curves, and return its path. Safe on live runs; needs no torch.

    Args:
        folders: One folder or several, each a run, a sweep, or a folder with runs below it.
        output: The .html file to write. An existing one is replaced atomically.
        size_mb: Logged images and text are included until the page has this size.
        over: The setting, or several, in which the runs of one group may differ, as in `table`.

    >>> report(["runs/a", "runs/b"], "a-b.html").name
    'a-b.html'
    """
    size = whole_number("size_mb", size_mb, 1) * 1_000_000
    target = Path(output).expanduser()
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The report would be written to {target}. Give a file name that ends in .html.")
    page = Page()
    title, named, notes = gather([folders] if isinstance(folders, str | os.PathLike) else list(folders))
    summaries = list(named.values())
    varying = varying_config(summaries)
    if len(varying) > MAX_SETTINGS:
        notes.append(f"The table has the first {MAX_SETTINGS} of the {len(varying):,} settings that differ.")

    descents = [Descent.of(summary) for summary in summaries]
    places = {descent.id: index for index, descent in enumerate(descents)}
    remarks: list[str] = []
    groups, over = group_runs(summaries, descents, [over] if isinstance(over, str) else list(over), remarks)
    notes += remarks if len(groups) < len(named) else []
    buckets = BUCKETS // (len(named) + sum(len(group.members) > 1 for group in groups))

    names = list(named)
    runs: list[dict[str, Any]] = [{} for _ in names]
    all_series: list[MediaSeries] = []
    attached: set[str] = set()

    def read(index: int) -> Columns:
        name, summary, columns = names[index], summaries[index], Columns(summaries[index].folder)
        marks, problems = timeline(summary, descents[index], columns)
        for note in filter(None, dict.fromkeys([summary.problem, *columns.notes, *problems])):
            notes.append(f"{name}: {note.replace(str(summary.folder), name)}")
        own = {key: MediaSeries(summary.folder, logged) for key, logged in columns.media.items()}
        all_series.extend(own.values())
        attached.update(columns.attached)
        runs[index] = {
            "name": printable(name),
            # Pairs, since JavaScript reorders an object's keys, and treats some as special.
            "curves": list(columns.curves(buckets).items()),
            "media": [(key, series.shown) for key, series in own.items()],
            "parent": next((places.get(x.id) for x in descents[index].parents[-1:]), None),
            "ancestors": descents[index].ancestors(places),
            **marks,
        }
        return columns

    shown_groups = []
    for group in groups:  # Only one group's histories are in memory at a time.
        members = [read(index) for index in group.members]
        shown_groups.append(_group(group, mean_curves(members, buckets) if len(members) > 1 else {}))
        for index in group.left_out:
            read(index)

    watched = list(dict.fromkeys(summary.watched for summary in summaries if isinstance(summary.watched, str)))
    table = _table(summaries, runs, watched, dict(list(varying.items())[:MAX_SETTINGS]))
    for index, run in enumerate(runs):
        run["cells"] = [_cell(values[index]) for _, _, values in table]
    settings = next((flat_config(summary) for summary in summaries if summary.status != "unreadable"), {})
    data = {
        "title": printable(title),
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
        "notes": [printable(note) for note in notes],
        "names": ranked((name for run in runs for name, _ in run["curves"]), watched),
        "attached": sorted(attached),
        "over": [printable(name) for name in over],
        "groups": shown_groups if len(groups) < len(runs) else [],
        "columns": [{"title": printable(heading), "kind": kind} for heading, kind, _ in table],
        "shared": [(printable(key), _cell(x)) for key, x in settings.items() if key not in varying],
        "runs": runs,
    }
    if all_series:
        fill(all_series, size - len(page.render(data)) - 10 * len(all_series))  # Their counts may gain digits.
    with writing(target) as temporary:
        temporary.write_bytes(page.render(data))
    return target


def _group(group: Group, curves: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        "settings": [(printable(name), _cell(x)) for name, x in list(group.settings.items())[:MAX_SETTINGS]],
        "forked_at": group.forked_at,
        "changes": [(step, _cell(text)) for step, text in group.changes],
        "members": group.members,
        "left_out": sorted(group.left_out.items()),
        "curves": list(curves.items()),
    }


def _table(
    summaries: Sequence[Summary], runs: Sequence[dict[str, Any]], watched: list[str], varying: dict[str, list[Any]]
) -> list[tuple[str, str, list[Any]]]:
    """The heading, kind and values of each column."""
    last = headline((name for summary in summaries for name in summary.last), watched)
    attached = ranked((name for summary in summaries for name in summary.attached), ())[:MAX_ATTACHED]
    seconds = [run["seconds"] and sum(run["seconds"].values()) for run in runs]
    parents = [summary.parent and summary.parent.brief for summary in summaries]
    return [
        ("run", "name", [run["name"] for run in runs]),
        ("status", "status", [summary.status for summary in summaries]),
        *([("from", "parent", parents)] if any(parents) else []),
        *((f"best {name}", "value", [x.best if x.watched == name else None for x in summaries]) for name in watched),
        *(column for name in attached for column in _attached_columns(summaries, name)),
        *((name, "setting", values) for name, values in varying.items()),
        *((f"last {name}", "value", [x.last.get(name) for x in summaries]) for name in last[:MAX_LAST_VALUES]),
        ("steps", "count", [summary.step for summary in summaries]),
        ("restarts", "count", [len(run["restarts"]) for run in runs]),
        *([("resume", "status", [x.check or "" for x in summaries])] if any(x.check for x in summaries) else []),
        ("time", "duration", seconds),
    ]


def _attached_columns(summaries: Sequence[Summary], name: str) -> Iterator[tuple[str, str, list[Any]]]:
    yield name + ATTACHED, "value", [x.attached.get(name) for x in summaries]
    if any(x.attached_at.get(name, x.step) != x.step for x in summaries):
        yield f"{name} at step", "count", [x.attached_at.get(name) for x in summaries]


def _cell(value: Any) -> float | str | None:
    """Numbers stay numbers, to sort as such, if JavaScript can hold them."""
    if value is None or (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 2**53):
        return value
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        text = "…"
    return printable(text[:MAX_CELL]) + ("…" if len(text) > MAX_CELL else "")
