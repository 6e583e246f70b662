"""`steadyloop explain`: find the cause of a NaN or a spike."""

from __future__ import annotations

import argparse
import dataclasses

from steadyloop.cli.common import show_json
from steadyloop.cli.visiting import SCRATCH, add_visit_arguments, show_text, visiting

SUMMARY = "find the cause of a NaN or a spike in the loss"
DESCRIPTION = (
    "Replay a run to its first NaN, or else its largest spike, and say what happened there.\n"
    f"{SCRATCH}\n"
    "Exits with 1 if the replay fails or parts from the run before the trouble, and 2 if it cannot be made."
)
EXAMPLES = ["runs/a", "runs/a --step 41300 --json", "runs/a -- torchrun --nproc-per-node 2 train.py"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(error_status=2)
    parser.add_argument("--step", type=int, metavar="N", help="explain this step, in which run.step is N - 1")
    parser.add_argument("--metric", metavar="NAME", help="the training loss (default: found by its name)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_visit_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from steadyloop.analysis.replay.explain import explain

    with visiting(arguments) as options:
        found = explain(arguments.folder, arguments.step, metric=arguments.metric, **options)
    if arguments.json:
        show_json(dataclasses.asdict(found))
    else:
        show_text(found)
    return int(found.kind in ("script_differs", "replay_failed"))
