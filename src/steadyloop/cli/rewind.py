"""`steadyloop rewind`: take a run back to one of its steps."""

from __future__ import annotations

import argparse

from steadyloop.cli.common import show
from steadyloop.cli.visiting import SCRATCH, add_visit_arguments, show_text, visiting

SUMMARY = "take a run back to a step, and keep the rest aside"
DESCRIPTION = (
    "Move a run to RUN.old-1, and put its fork at a step in its place. Nothing is deleted.\n"
    "If it has no checkpoint at that step, its script is replayed to get one.\n"
    f"{SCRATCH}"
)
EXAMPLES = ["runs/a --to 41299", "runs/a --to 41000 --mirror s3://bucket/a"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", type=int, required=True, metavar="N", help="the last step to keep")
    parser.add_argument("--mirror", metavar="URL", help="the mirror to rewind too (default: the recorded one)")
    add_visit_arguments(parser)


def execute(arguments: argparse.Namespace) -> None:
    from steadyloop.analysis.replay.forks import rewind

    with visiting(arguments) as options:
        made = rewind(arguments.folder, arguments.to, mirror=arguments.mirror, **options)
    if made.replay is not None:
        show_text(made.replay)
    show(f"{made.folder} is back at step {made.step}. The earlier run is in {made.parent}.", *made.notes)
    show("The same command as before continues it, and its first start may change the config or skip steps.")
