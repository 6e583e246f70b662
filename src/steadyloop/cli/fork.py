"""`steadyloop fork`: branch a run at any of its steps."""

from __future__ import annotations

import argparse

from steadyloop.cli.common import show
from steadyloop.cli.visiting import SCRATCH, add_visit_arguments, show_text, visiting

SUMMARY = "branch a run at any step"
DESCRIPTION = (
    "Make a new run with RUN's history and whole state at a step. RUN is only read, and may be deleted afterwards.\n"
    "If it has no checkpoint at that step, its script is replayed to get one.\n"
    f"{SCRATCH}"
)
EXAMPLES = ["runs/a runs/cooldown --at 6000", "runs/a runs/b --at 6120 -- torchrun --nproc-per-node 2 train.py"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--at", type=int, required=True, metavar="N", help="the last step that the two runs share")
    add_visit_arguments(parser, ("new", "the fork's folder"))


def execute(arguments: argparse.Namespace) -> None:
    from steadyloop.analysis.replay.forks import fork

    with visiting(arguments) as options:
        made = fork(arguments.folder, arguments.new, arguments.at, **options)
    if made.replay is not None:
        show_text(made.replay)
    show(f"{made.folder} is a fork of {made.parent} at step {made.step}.", *made.notes)
    show("To train it, start your script with that folder. Its first start may change the config.")
