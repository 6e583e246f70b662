"""`steadyloop watch`: a live view of the runs under a folder."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
import time
from typing import TYPE_CHECKING

from steadyloop.analysis.listing import DEPTH
from steadyloop.errors import UsageError

if TYPE_CHECKING:
    from steadyloop.analysis.watching.following import Watcher

SUMMARY = "follow runs as they train"
DESCRIPTION = "Show the runs under a folder with progress, time left, curves, stalls and resume verdicts, until Ctrl-C."
EXAMPLES = ["runs", "runs/sweep --metric loss --metric val/acc", "runs --once"]
CORE_SHARE = 0.015  # With many live runs it waits longer than the interval, to stay within this.
_LONGEST_WAIT, _SECONDS_BETWEEN_SIZES, _WIDTH_IN_A_FILE = 60.0, 0.25, 160
_COLOURS = {"title": "\x1b[1m", "good": "\x1b[32m", "bad": "\x1b[31m"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", default=".", metavar="DIR", help="where to look (default: here)")
    add("--depth", type=int, default=DEPTH, metavar="N", help="levels to look down (default: %(default)s)")
    add("--metric", action="append", default=[], metavar="NAME", help="a logged name to draw; may be repeated")
    add("--interval", type=float, default=2.0, metavar="SECONDS", help="between two updates (default: 2)")
    add("--once", action="store_true", help="print the view once, as happens with no terminal")


def execute(arguments: argparse.Namespace) -> None:
    from steadyloop.analysis.watching.following import Watcher
    from steadyloop.analysis.watching.screen import draw

    if not 0.1 <= arguments.interval <= 86400:
        raise UsageError(f"--interval is {arguments.interval:g}. Give a number of seconds from 0.1 to 86400.")
    watcher = Watcher(arguments.folder, arguments.depth, arguments.metric)
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not arguments.once:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(watcher, arguments.interval)
        print()
        return
    width = shutil.get_terminal_size((_WIDTH_IN_A_FILE, 0)).columns
    for line in draw(watcher.runs, watcher.folder, width, None, sys.stdout.encoding or "utf-8"):
        print(line.text)


def _follow(watcher: Watcher, interval: float) -> None:
    """No mode of the terminal is changed, so a kill or Ctrl-Z leaves nothing to put right."""
    print("\n" * (shutil.get_terminal_size().lines - 1), end="")  # What it showed goes to its scrollback.
    _paint(watcher)
    wait = interval
    while True:
        began, size, until = time.process_time(), shutil.get_terminal_size(), time.monotonic() + wait
        while (left := until - time.monotonic()) > 0 and shutil.get_terminal_size() == size:
            time.sleep(min(left, _SECONDS_BETWEEN_SIZES))
        watcher.update()
        _paint(watcher)
        wait = max(interval, min((time.process_time() - began) / CORE_SHARE, _LONGEST_WAIT))


def _paint(watcher: Watcher) -> None:
    from steadyloop.analysis.watching.screen import draw

    columns, rows = shutil.get_terminal_size()
    colours = {} if os.environ.get("NO_COLOR") else _COLOURS
    # The last column and the last row stay free, since writing to them would wrap or scroll.
    lines = draw(watcher.runs, watcher.folder, columns - 1, max(1, rows - 1), sys.stdout.encoding or "utf-8")
    texts = (f"{colours[mood]}{text}\x1b[0m" if mood in colours else text for text, mood in lines)
    print("\x1b[H" + "".join(f"{text}\x1b[K\n" for text in texts) + "\x1b[J", end="", flush=True)
