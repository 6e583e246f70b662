"""`steadyloop audit`: find out whether today's code still repeats a run."""

from __future__ import annotations

import argparse
import dataclasses

from steadyloop.cli.common import show_json
from steadyloop.cli.visiting import SCRATCH, add_visit_arguments, show_text, visiting
from steadyloop.folder.probes import STEPS_KEPT

SUMMARY = "find out whether today's code and packages still repeat a run"
DESCRIPTION = (
    "Replay a few steps from the top of the script and from each kept checkpoint, and compare them with the run.\n"
    f"{SCRATCH}\n"
    "Exits with 0 if all give the same bits, 1 if not, and 2 if the run cannot be audited."
)
EXAMPLES = """examples:
  steadyloop audit runs/a
  steadyloop audit runs/a --steps 50 --windows 3
  git bisect run steadyloop audit runs/a -- python train.py"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(error_status=2)
    add = parser.add_argument
    add("--steps", type=int, default=STEPS_KEPT, metavar="N", help="the length of a window (default: %(default)s)")
    add("--windows", type=int, metavar="N", help="replay at most N windows (default: one for each checkpoint)")
    add("--json", action="store_true", help="print JSON")
    add_visit_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from steadyloop.analysis.replay.auditing import audit

    with visiting(arguments) as options:
        result = audit(arguments.folder, arguments.steps, windows=arguments.windows, **options)
    if arguments.json:
        show_json({"same": bool(result), **dataclasses.asdict(result)})
    else:
        show_text(result)
    return int(not result)
