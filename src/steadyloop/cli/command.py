"""Read the command line, run the subcommand, and turn our errors into short messages."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from steadyloop.cli import train
from steadyloop.errors import ResumeError, SteadyloopError
from steadyloop.trackers.console import Console
from steadyloop.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="steadyloop",
        description="Training that you can kill: repeat the command and it ends with the same bits.",
        epilog=train.examples("image"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"steadyloop {__version__}")
    train.add_to(parser.add_subparsers(title="commands", required=True))
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except SteadyloopError as error:
        lines = [str(error), *getattr(error, "__notes__", ())]
        if isinstance(error, ResumeError):  # Its own remedies are worded for a script.
            lines.append("With this command: repeat the earlier flags, give another --folder, or add --fresh.")
        Console().say("\n".join(lines), "error")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
