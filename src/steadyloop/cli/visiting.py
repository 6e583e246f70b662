"""What the commands that launch a script share: their flags, their progress lines, and ending the script with them."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from steadyloop.cli.common import show
from steadyloop.trackers.wording import printable

SCRATCH = (
    "The recorded command is run once you agree, or give one after --, as a run of several ranks needs.\n"
    "Its Run goes to a scratch folder, but the script's own writes to literal paths are not redirected."
)


def add_visit_arguments(parser: argparse.ArgumentParser, *others: tuple[str, str]) -> None:
    """`others` are further positional arguments, each with its help."""
    positional = " ".join(["RUN", *(name.upper() for name, _ in others)])
    parser.usage = f"%(prog)s {positional} [options] [-- COMMAND...]"
    parser.set_defaults(takes_command=True, words=None)
    add = parser.add_argument
    add("folder", metavar="RUN", help="the run's folder")
    for name, text in others:
        add(name, metavar=name.upper(), help=text)
    add("-y", "--yes", action="store_true", help="do not ask")
    add("--ignore", action="append", default=[], metavar="NAME", help="a logged name or pattern that need not repeat")
    add("--scratch", metavar="DIR", help="where the temporary run goes (default: beside RUN)")
    add("-v", "--verbose", action="store_true", help="show the script's output")


@contextlib.contextmanager
def visiting(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields the keyword arguments that all of these commands' functions take."""
    options = {name: getattr(arguments, name) for name in ("yes", "ignore", "scratch", "verbose")}
    with ending_the_script_too():
        yield options | {"command": arguments.words, "progress": _tell}


@contextlib.contextmanager
def ending_the_script_too() -> Iterator[None]:
    """The script has a session of its own, so these signals would end this process and leave that one."""
    ending = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {x: signal.signal(x, _leave) for x in ending if signal.getsignal(x) == signal.SIG_DFL}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def show_text(result: object) -> None:
    show(*str(result).expandtabs(4).split("\n"))


def _tell(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def _leave(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)
