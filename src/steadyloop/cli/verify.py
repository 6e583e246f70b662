"""`steadyloop verify`: find out whether a script resumes exactly."""

from __future__ import annotations

import argparse
import sys

from steadyloop.cli.visiting import ending_the_script_too, show_text
from steadyloop.errors import UsageError
from steadyloop.trackers.wording import printable

SUMMARY = "find out whether a script resumes exactly"
DESCRIPTION = "Run a script twice unbroken and once with kills, in scratch folders, and compare the results."
EXAMPLES = """examples:
  steadyloop verify -- python train.py --lr 1e-3
  steadyloop verify --steps 200 -- torchrun --nproc-per-node 2 train.py
  steadyloop verify --from runs/a -- python train.py runs/a

exit status:
  0  exact
  1  two unbroken runs differ, or a resume differs
  2  wrong arguments
  3  the script failed
  4  the script hung
  5  the script opened no Run
  6  nothing was shown: the script ended or paused too early, or trained nothing"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.set_defaults(runs_other_code=True, refuse=parser.error)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="end each Run after N steps, or once it has trained (default: 50)")
    add("--from", dest="from_run", metavar="RUN", help="begin at this run's newest checkpoint, in a copy")
    add("--timeout", type=float, metavar="SECONDS", help="give up after this long without a step (default: 600)")
    add("--scratch", metavar="DIR", help="where the temporary runs go (default: the system's choice)")
    add("-v", "--verbose", action="store_true", help="show the script's output")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what starts the training")


def execute(arguments: argparse.Namespace) -> int:
    from steadyloop.analysis.verify import verify

    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    given = {
        name: value for name in ("steps", "timeout", "from_run") if (value := getattr(arguments, name)) is not None
    }
    try:
        with ending_the_script_too():
            verdict = verify(words, **given, scratch=arguments.scratch, verbose=arguments.verbose, progress=_show)
    except UsageError as error:
        arguments.refuse(printable(str(error)))
    show_text(verdict)
    return verdict.exit_code


def _show(text: str) -> None:
    print(f"{text} ...", file=sys.stderr, flush=True)
