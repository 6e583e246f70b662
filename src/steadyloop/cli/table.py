"""`steadyloop table`: the mean and the deviation over seeds, for each setting."""

from __future__ import annotations

import argparse
from pathlib import Path

from steadyloop.cli.common import show, show_csv, show_json
from steadyloop.errors import UsageError
from steadyloop.trackers.console import Console
from steadyloop.trackers.wording import printable

SUMMARY = "give the mean and standard deviation over seeds, for each setting"
DESCRIPTION = """\
Group finished runs by their settings, and give each group's mean, sample standard deviation and count.
Unfinished, failed and duplicate runs are left out, and named."""
EXAMPLES = [
    "runs --metric val/acc",
    "runs --metric val/acc --metric test/acc --at best --latex",
    "runs --metric test/acc --over seed --over fold --baseline lr=0.1",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="RUNS", help="runs, or folders with runs below them")
    add("--metric", action="append", required=True, metavar="NAME", help="a logged or attached name; may be repeated")
    add("--over", action="append", metavar="KEY", help="a setting to average over; may be repeated (default: seed)")
    add("--at", choices=["last", "best"], default="last", help="best: where the watched value was best (default: last)")
    add("--maximize", metavar="NAME", help="with --at best, select on this instead of the watched value")
    add("--minimize", metavar="NAME", help="the same, for a name that is best when lowest")
    add("--ignore", action="append", metavar="KEY", help="a setting that does not tell groups apart; may be repeated")
    add("--baseline", action="append", metavar="KEY=VALUE", help="the group to compare with; may be repeated, or a run")
    formats = parser.add_mutually_exclusive_group()
    for name in ("Markdown", "LaTeX", "CSV", "JSON"):
        formats.add_argument(f"--{name.lower()}", action="store_true", help=f"print {name}")


def execute(arguments: argparse.Namespace) -> None:
    from steadyloop.analysis.tables import formats, table

    result = table(
        arguments.folders,
        arguments.metric,
        arguments.over or "seed",
        arguments.at,
        baseline=_baseline(arguments.baseline) if arguments.baseline else None,
        ignore=arguments.ignore or (),
        maximize=arguments.maximize,
        minimize=arguments.minimize,
    )
    if arguments.json:
        show_json(result.to_dict())
    elif arguments.csv:
        show_csv(formats.csv_rows(result))
    else:
        text = result.to_latex() if arguments.latex else result.to_markdown() if arguments.markdown else str(result)
        show(*text.split("\n"))
    if arguments.csv or arguments.latex:  # LaTeX has them only as comments.
        for remark in result.remarks:
            Console().say(printable(remark))


def _baseline(words: list[str]) -> dict[str, str] | str:
    if len(words) == 1 and ("=" not in words[0] or ("/" in words[0] and Path(words[0]).is_dir())):
        return words[0]
    if not all("=" in word for word in words):
        raise UsageError(f"--baseline is {words}. Give one folder, or KEY=VALUE each time.")
    return dict(word.split("=", 1) for word in words)
