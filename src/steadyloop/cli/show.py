"""`steadyloop show`: describe one run."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any

from steadyloop.analysis.listing import flat_config, section, summarize
from steadyloop.cli.common import add_formats, brief, moment, show, show_csv, show_json, show_table
from steadyloop.cli.ls import as_dict, as_rows, best_of, step_of
from steadyloop.errors import FolderError
from steadyloop.folder.reading import read_run
from steadyloop.folder.record import read_record
from steadyloop.folder.skips import Skips
from steadyloop.trackers.console import Console
from steadyloop.trackers.protocol import POSITION_KEYS
from steadyloop.trackers.wording import number

MAX_STARTS, MAX_ATTACHED = 10, 50
SUMMARY = "describe a run"
DESCRIPTION = "Show a run's status, progress, settings, latest values, attached results, checkpoints and starts."
EXAMPLES = ["runs/image", "runs/image --json"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the run's folder")
    add_formats(parser)


def execute(arguments: argparse.Namespace) -> None:
    summary, run = summarize(arguments.folder), read_run(arguments.folder)
    if summary.problem:
        Console().say(summary.problem, "warning")
    if arguments.csv:
        show_csv(as_rows([summary], {name: [value] for name, value in flat_config(summary).items()}))
        return
    attached = []
    with contextlib.suppress(FolderError):  # The summary's problem says why.
        attached = run.attached
    if arguments.json:
        checkpoints = [
            {"path": x.path, "step": x.step, "names": x.names, "best": x.best, "bytes": x.files.size}
            for x in run.checkpoints
        ]
        lineage = list(map(dataclasses.asdict, run.lineage))
        details = {"checkpoints": checkpoints, "lineage": lineage, "start_details": run.starts}
        show_json(as_dict(summary) | details | {"attached_rows": attached})
        return
    latest = run.starts[-1] if run.starts else {}
    command, error = latest.get("command"), str(section(latest, "end").get("error", "")).strip()
    best_at = "" if summary.best_step is None else f" at step {summary.best_step}"
    facts = {
        "run": str(summary.folder),
        "status": summary.status,
        "error": error.rpartition("\n")[2],
        "step": f"{step_of(summary)} ({summary.progress})" if summary.progress else step_of(summary),
        "skips": str(skips) if (skips := Skips.recorded(read_record(run.folder))).spans else "",
        "resume": summary.check or "",
        "best": "" if summary.best is None else best_of(summary) + best_at,
        "updated": moment(summary.updated),
        "command": shlex.join(map(str, command)) if isinstance(command, list) else "",
        "directory": str(latest.get("cwd") or ""),
    }
    show_table(fact for fact in facts.items() if fact[1])
    _show_section("lineage", [[str(parent)] for parent in reversed(run.lineage)])
    _show_section("config", [[name, brief(value, 100)] for name, value in flat_config(summary).items()])
    _show_section("latest values", [[name, number(value)] for name, value in summary.last.items()])
    results = {(row["step"], name): row[name] for row in attached for name in row if name not in POSITION_KEYS}
    rows = [[name, number(value), f"at step {step}"] for (step, name), value in results.items()]
    title = "attached" if len(rows) <= MAX_ATTACHED else f"the last {MAX_ATTACHED} of {len(rows)} attached values"
    _show_section(title, rows[-MAX_ATTACHED:])
    rows = [[x.path.name, f"{x.files.size / 1e6:,.2f} MB", ", ".join(map(str, x.names))] for x in run.checkpoints]
    _show_section("checkpoints", rows)
    alarms = [str(x.get("check_detail")) for x in run.starts if x.get("check") == "differs"]
    _show_section("the last resume that differed", [[line] for text in alarms[-1:] for line in text.splitlines()])
    rows = [_start(start, summary.status if start is latest else "crashed") for start in run.starts[-MAX_STARTS:]]
    _show_section(
        "starts" if len(run.starts) <= MAX_STARTS else f"the last {MAX_STARTS} of {len(run.starts)} starts", rows
    )


def _show_section(title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows:
        show("", title)
        show_table(rows, indent="  ")


def _start(start: dict[str, Any], otherwise: str) -> list[str]:
    end, git = section(start, "end"), section(start, "git")
    return [
        moment(start.get("time")),
        f"from step {start.get('step', 0)}",
        f"{end.get('status')} at {end.get('step')}" if end else otherwise,
        brief(start.get("check", "")),
        brief(start.get("host", "")),
        f"{start.get('world_size', 1)} x {brief(start.get('device', ''))}",
        " + ".join(filter(None, [str(git.get("commit") or "")[:10], str(start.get("patch") or "")])),
        "inherited" * ("inherited" in start),
    ]
