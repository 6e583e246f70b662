"""`steadyloop ls`: list the runs under a folder."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from steadyloop.analysis.listing import DEPTH, Summary, list_runs, varying_config
from steadyloop.cli.common import add_formats, brief, moment, show_csv, show_json, show_table
from steadyloop.trackers.console import Console
from steadyloop.trackers.wording import duration, number

MAX_SETTINGS = 8  # columns of the table; JSON and CSV have them all
MAX_ATTACHED = 4  # likewise
_FIELDS = ("folder", "status", "step", "progress", "watched", "best", "starts", "updated", "problem")
SUMMARY = "list runs with their status, best value and differing settings"
DESCRIPTION = "List the runs under a folder, sweeps' trials included, with the settings that vary among them."
EXAMPLES = ["", "runs --status crashed --status stopped", "runs/sweep --sort best", "runs --csv > runs.csv"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", default=".", metavar="DIR", help="where to look (default: here)")
    add("--depth", type=int, default=DEPTH, metavar="N", help="levels to look down (default: %(default)s)")
    statuses = ["running", "stalled", "stopped", "crashed", "failed", "finished", "unreadable"]
    add("--status", action="append", choices=statuses, help="list only these; may be repeated")
    add("--sort", choices=["name", "best", "updated"], default="name", help="what comes first (default: name)")
    add_formats(parser)


def execute(arguments: argparse.Namespace) -> None:
    runs = list_runs(arguments.folder, arguments.depth)
    if wanted := set(arguments.status or ()):
        runs = [run for run in runs if run.status in wanted or (run.status == "stalled" and "running" in wanted)]
    if arguments.sort == "best":
        runs.sort(key=lambda run: (run.best is None, str(run.watched), (run.best or 0) * (-1 if run.maximize else 1)))
    elif arguments.sort == "updated":
        runs.sort(key=lambda run: -(run.updated or 0))
    varying = varying_config(runs)
    if arguments.json:
        show_json([as_dict(run) for run in runs])
    elif arguments.csv:
        show_csv(as_rows(runs, varying))
    elif runs:
        _show(runs, varying)
    else:
        kind = " or ".join(arguments.status) + " " if arguments.status else ""
        Console().say(f"There are no {kind}runs within {arguments.depth} levels of {arguments.folder}.")
    for problem in filter(None, (run.problem for run in runs)):
        Console().say(problem, "warning")


def as_dict(run: Summary) -> dict[str, Any]:
    plain = {"folder": str(run.folder), "parent": run.parent and dataclasses.asdict(run.parent)}
    return {field.name: getattr(run, field.name) for field in dataclasses.fields(run)} | plain


def as_rows(runs: Sequence[Summary], settings: Mapping[str, Sequence[Any]]) -> Iterator[list[Any]]:
    logged = list(dict.fromkeys(name for run in runs for name in run.last))
    extra = [name for name in ("check", "parent") if any(getattr(run, name) for run in runs)]
    results = _attached_names(runs)
    later = ["best_step", *(f"{kind}.{name}" for name in results for kind in ("attached", "attached_at"))]
    yield [*_FIELDS, *(f"config.{name}" for name in settings), *(f"last.{name}" for name in logged), *extra, *later]
    for index, run in enumerate(runs):
        own = map(as_dict(run).get, _FIELDS)
        yield [
            *own,
            *(values[index] for values in settings.values()),
            *map(run.last.get, logged),
            *((found := getattr(run, name)) and str(found) for name in extra),
            run.best_step,
            *(found.get(name) for name in results for found in (run.attached, run.attached_at)),
        ]


def _attached_names(runs: Sequence[Summary]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.attached))


def _attached_of(run: Summary, name: str) -> str:
    """With its step, unless the run is still there."""
    if name not in run.attached:
        return "-"
    return number(run.attached[name]) + f" at {run.attached_at[name]}" * (run.attached_at[name] != run.step)


def step_of(run: Summary) -> str:
    return str(run.step) if run.seconds_since_step is None else f"{run.step}, {duration(run.seconds_since_step)} ago"


def best_of(run: Summary) -> str:
    return "-" if run.best is None else f"{brief(run.watched)} {number(run.best)}"


def _show(runs: Sequence[Summary], varying: Mapping[str, Sequence[Any]]) -> None:
    names = list(varying)[:MAX_SETTINGS]
    rows = [["run", "status", "step", "progress", "best", "updated", *map(brief, names)]]
    for index, run in enumerate(runs):
        own = [str(run.folder), run.status, step_of(run), run.progress or "-", best_of(run), moment(run.updated)]
        rows.append(own + ["-" if (value := varying[name][index]) is None else brief(value) for name in names])
    if any(run.parent for run in runs):
        for row, parent in zip(rows, ["from", *(x.parent.brief if x.parent else "-" for x in runs)], strict=True):
            row.insert(6, brief(parent))
    if any(run.check for run in runs):
        for row, check in zip(rows, ["resume", *(run.check or "-" for run in runs)], strict=True):
            row.insert(6, brief(check))
    results = _attached_names(runs)
    rows[0][5:5] = map(brief, results[:MAX_ATTACHED])
    for row, run in zip(rows[1:], runs, strict=True):
        row[5:5] = (_attached_of(run, name) for name in results[:MAX_ATTACHED])
    show_table(rows)
    if len(results) > MAX_ATTACHED:
        Console().say(f"{len(results) - MAX_ATTACHED} more names are attached. --csv and --json have them all.")
    if len(varying) > len(names):
        Console().say(f"{len(varying) - len(names)} more settings vary. --csv and --json have them all.")
