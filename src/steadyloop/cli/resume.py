"""`steadyloop resume`: show a run's recorded command, and run it once the user agrees."""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys

from steadyloop.analysis.relaunch import agrees, relaunch_of
from steadyloop.cli.common import show
from steadyloop.errors import UsageError

SUMMARY = "run a run's recorded command again"
DESCRIPTION = (
    "Show the command and directory of a run's latest start, and run it there, without a shell, if you agree.\n"
    "The command comes from the folder: read it first if the folder is not your own."
)
EXAMPLES = ["runs/image", "runs/image --yes"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the run's folder")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")


def execute(arguments: argparse.Namespace) -> int:
    plan = relaunch_of(arguments.folder)
    show(
        f"status     {plan.status}",
        f"directory  {shlex.quote(str(plan.directory))}",
        f"command    {shlex.join(plan.command)}",
    )
    if plan.dropped_fresh:
        show("--fresh is left out, since it would start the run over.")
    if not arguments.yes and not agrees("Run it?"):
        show("Nothing was run.")
        return 1
    sys.stdout.flush()
    try:
        if sys.platform == "win32":
            return subprocess.call(plan.command, cwd=plan.directory)
        # The command takes this process's place, so that a scheduler's signals reach the run itself.
        os.chdir(plan.directory)
        os.execvpe(plan.command[0], plan.command, {**os.environ, "PWD": str(plan.directory)})
    except OSError as error:
        raise UsageError(
            f"Cannot run {plan.command[0]!r}: {error.strerror}. Activate the run's environment, or run it by hand."
        ) from error
