"""`steadyloop diff`: say where two runs differ."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from steadyloop.analysis.comparison import diff_runs
from steadyloop.cli.common import add_which, show

MAX_LINES = 20
SUMMARY = "find where two runs differ"
DESCRIPTION = (
    "Compare two runs' settings, histories and saved state, and show other code, versions and hardware.\n"
    "Exits with 0 if the first three are equal, 1 if not, and 2 if the runs cannot be compared."
)
EXAMPLES = ["runs/a runs/b", "runs/a runs/b --ignore out_dir --ignore 'data.*'", "runs/a runs/b --which best --all"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(error_status=2)
    add = parser.add_argument
    add("a", metavar="A", help="a run's folder")
    add("b", metavar="B", help="another run's folder")
    add_which(parser)
    add("--ignore", action="append", default=[], metavar="KEY", help="a setting that may differ; may be repeated")
    add("--strict", action="store_true", help="also exit with 1 for other code, versions or hardware")
    add("--all", action="store_true", help=f"list every difference, not {MAX_LINES} of each kind")


def execute(arguments: argparse.Namespace) -> int:
    found = diff_runs(arguments.a, arguments.b, arguments.which, arguments.ignore)

    def section(title: str, items: Sequence[object]) -> None:
        shown = items if arguments.all else items[:MAX_LINES]
        if shown:
            show(title, *(f"  {item}" for item in shown))
        if len(shown) < len(items):
            show(f"  and {len(items) - len(shown)} more, which --all lists")

    lineage = [f"{side} was {parent}" for side, parent in zip("AB", found.parents, strict=True) if parent]
    section("lineage", lineage + [f"They share their first {found.shared} steps."] * (found.shared is not None))
    for topic in ("config", "code", "versions", "hardware"):
        section(f"{topic} (A -> B)", getattr(found, topic))
    section("history", [found.parting] if found.parting else [])
    a, b = found.steps
    if a != b:
        ours, theirs = ("has no checkpoint" if step is None else f"is at step {step}" for step in (a, b))
        section("state", [f"not compared: A {ours}, and B {theirs}. --which STEP picks one that both have."])
    section(f"state at step {a}", found.state)
    if not found.equal:
        only_config = not (found.parting or found.state) and a == b
        show("different" + (": only in the config, and the results agree" if only_config else ""))
        return 1
    what = "history; neither has a checkpoint" if a is None else f"history and state at step {a}"
    if arguments.strict and not found.same_conditions:
        show(f"different: only in code, versions or hardware, with the same config, {what}")
        return 1
    show(f"equal: the same config, {what}")
    return 0
