"""Read the command line, run the subcommand, and turn our errors into short messages."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from steadyloop.cli.common import say_error
from steadyloop.cli.train import add_all_flags
from steadyloop.errors import SteadyloopError
from steadyloop.trackers.console import Console
from steadyloop.version import __version__

# Each is a module with SUMMARY, DESCRIPTION, EXAMPLES (a list of arguments, or the whole epilog),
# `add_arguments(parser)`, and `execute(arguments)`, which may return an exit status.
COMMANDS = [
    *("train", "new", "sweep", "resume", "verify"),
    *("replay", "explain", "audit", "fork", "rewind", "thin"),
    *("ls", "watch", "show", "diff", "check", "table", "report", "export", "sync", "profile", "completion"),
]
_STYLE: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}

EXAMPLES = """\
examples:
  steadyloop train image                             train, or continue after a kill
  steadyloop ls runs                                 see how each run stands
  steadyloop diff runs/a runs/b                      find where two runs part
  steadyloop export runs/image -o model.safetensors  take the weights out

Each command has a --help of its own."""


class _Parser(argparse.ArgumentParser):
    """A command that `takes_command` has arguments of its own first, and gets all after `--` as `words`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not (self.get_default("takes_command") and args and "--" in args):
            return super().parse_known_args(args, namespace)
        at = args.index("--")
        parsed, unknown = super().parse_known_args(args[:at], namespace)
        parsed.words = list(args[at + 1 :])
        return parsed, unknown


def build_parser(all_recipes: bool = True) -> argparse.ArgumentParser:
    """Without `all_recipes`, only the recipe that a command line names is imported for its flags."""
    parser = argparse.ArgumentParser(
        prog="steadyloop",
        description="Training that you can kill: repeat the command and it ends with the same bits.",
        epilog=EXAMPLES,
        **_STYLE,
    )
    # A command whose status 1 is an answer, such as "different", sets another `error_status`. In one that
    # `runs_other_code`, a user's or a client library's, warnings keep their place and a closed pipe may be that code's.
    parser.set_defaults(error_status=1, runs_other_code=False, build_parser=build_parser)
    parser.add_argument("--version", action="version", version=f"steadyloop {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, parser_class=_Parser)
    for name in COMMANDS:
        module = importlib.import_module(f"steadyloop.cli.{name}")
        if isinstance(epilog := module.EXAMPLES, list):
            epilog = "examples:" + "".join(f"\n  steadyloop {name} {example}".rstrip() for example in epilog)
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.DESCRIPTION, epilog=epilog, **_STYLE
        )
        command.set_defaults(execute=module.execute)
        module.add_arguments(command)
    if all_recipes:
        add_all_flags(commands.choices["train"])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        return _run(build_parser(all_recipes=False).parse_args(argv))
    except KeyboardInterrupt:
        return 130


@contextlib.contextmanager
def _short_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: Console().say(str(message), "warning")
        yield


def _run(arguments: argparse.Namespace) -> int:
    try:
        with contextlib.nullcontext() if arguments.runs_other_code else _short_warnings():
            status: int | None = arguments.execute(arguments)
        sys.stdout.flush()
    except SteadyloopError as error:
        say_error(error, arguments)
        return int(arguments.error_status)
    except BrokenPipeError:
        if not arguments.runs_other_code:
            # A reader such as `head` has left, and Python would complain again as it flushes on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        raise
    return status or 0
