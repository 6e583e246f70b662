"""Work out the command that continues or replays a run, and ask about it. Nothing here runs it."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from steadyloop.errors import FolderError, UsageError
from steadyloop.folder.reading import read_run
from steadyloop.masking import MASK
from steadyloop.trackers.wording import printable

_KERNEL = re.compile(r"(ipykernel|colab_kernel|xpython)(_launcher)?(\.py)?|spyder_kernels\.console|marimo")
_BOOLEAN = re.compile(r"true|yes|on|false|no|off", re.IGNORECASE)
_FRESH = re.compile(r"(--|\+*)fresh=(?!(false|no|off|0)$).*", re.IGNORECASE)


@dataclass(frozen=True)
class Relaunch:
    """A run's latest command. It comes from the folder, so it is only as trustworthy as that."""

    command: list[str]
    directory: Path
    status: str
    dropped_fresh: bool  # it had --fresh, which would move the run aside


def relaunch_of(folder: str | os.PathLike[str]) -> Relaunch:
    """The command and directory that continue a run, or an error that says how to continue it by hand."""
    run = read_run(folder)
    if run.status == "running":
        raise FolderError(f"{run.folder} is running now, so there is nothing to resume.")
    start, folder = run.starts[-1] if run.starts else {}, run.folder
    if start.get("inherited", here := str(folder.resolve())) != here:
        words = start["command"] if isinstance(start.get("command"), list) else []
        raise UsageError(
            f"{folder} has had no start of its own, and the recorded command would continue {start['inherited']}. "
            f"Start it by hand once, with this folder in place of that one: {printable(shlex.join(map(str, words)))}"
        )
    return command_of(folder, start, run.status)


def command_of(folder: Path, start: Mapping[str, Any], status: str, *, to_replay: bool = False) -> Relaunch:
    """That of one start. If it cannot be used, the remedy is to run another by hand, or `to_replay` to pass one."""

    def refusal(cause: str, by_hand: str, line: str = "python train.py") -> str:
        return f"{cause} " + (f"Give the command at the end, as in: -- {line}" if to_replay else by_hand)

    recorded, directory = start.get("command"), start.get("cwd")
    if not (isinstance(recorded, list) and recorded and all(map(_is_argument, [*recorded, directory])) and recorded[0]):
        raise FolderError(
            refusal(f"{folder} records no usable command and directory.", "Run its script again by hand.")
        )
    # A setting named fresh may be followed by its value, which must not be left behind for another flag.
    pairs = list(itertools.pairwise([*recorded, ""]))
    command = [word for word, following in pairs if word != "--fresh" or _BOOLEAN.fullmatch(following)]
    settings = [
        f"{word}={following}" for word, following in pairs if word == "--fresh" and _BOOLEAN.fullmatch(following)
    ]
    program = _without_interpreter(command)
    launcher = program[1:2] if program[:1] == ["-m"] else [PurePath(word).name for word in program[:1]]
    if any(map(_KERNEL.fullmatch, launcher)):
        raise UsageError(refusal(f"{folder} was started from a notebook.", "Run its cells again, and it continues."))
    if not program or program[0] == "-" or (launcher in (["ipython"], ["ipython3"]) and len(program) == 1):
        cause = f"{folder} was started from typed or piped code."
        raise UsageError(refusal(cause, "Run that again, and it continues."))
    where = printable(shlex.quote(directory or ""))
    secrets = any(MASK in word for word in command)
    if isinstance(size := start.get("world_size"), int) and size > 1:
        line = printable(shlex.join(["torchrun", "--nproc-per-node", str(size), *program]))
        filled = f", with the secrets in place of {MASK}" if secrets else ""
        by_hand = f"Submit the job again, or on one machine run this in {where}{filled}: {line}"
        raise UsageError(
            refusal(f"{folder} ran as {size} processes, and their launcher is not recorded.", by_hand, line)
        )
    line = printable(shlex.join(command))
    if secrets:
        by_hand = f"Put them in place of {MASK} and run in {where}: {line}"
        raise UsageError(refusal("The command's secrets were not recorded.", by_hand, line))
    if fresh := next(filter(_FRESH.fullmatch, [*command, *settings]), None):
        raise UsageError(refusal(f"{fresh!r} may start the run over.", f"Run this without it in {where}: {line}"))
    if not os.path.isdir(directory or ""):  # noqa: PTH112
        cause = f"The run was started in {where}, which is not here."
        raise FolderError(refusal(cause, f"Run this where its code is now: {line}", line))
    return Relaunch(command, Path(directory or ""), status, command != recorded)


def words_of(command: Sequence[str | os.PathLike[str]] | str) -> list[str]:
    """A command that the user gave, as a list or as one string that is split as a shell would."""
    try:
        words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot read the command {command!r} ({error}). Pass a list of strings.") from None
    if not words:
        raise UsageError("This needs a command, as in: -- python train.py")
    return words


def agrees(question: str, preface: Sequence[str] = ()) -> bool:
    """Ask at the terminal, on stderr, since stdout may be wanted for JSON."""
    for line in preface:
        print(printable(line), file=sys.stderr)
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError("There is no terminal to ask on. Add --yes, or in Python yes=True, to go ahead.")
    sys.stdout.flush()
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        return input().strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _is_argument(word: object) -> bool:
    try:
        return isinstance(word, str) and b"\0" not in os.fsencode(word)
    except UnicodeError:
        return False


def _without_interpreter(command: list[str]) -> list[str]:
    """
    >>> _without_interpreter(["python", "-u", "-X", "dev", "-m", "train", "-u"])
    ['-m', 'train', '-u']
    """
    rest = command[1:]
    while rest and rest[0].startswith("-") and rest[0] != "-" and not rest[0].startswith(("-m", "-c")):
        rest = rest[2 if rest[0] in ("-X", "-W") else 1 :]
    return rest
