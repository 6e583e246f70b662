"""Work out the command that continues a run. Nothing here runs it."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path, PurePath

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
    start = run.starts[-1] if run.starts else {}
    recorded, directory = start.get("command"), start.get("cwd")
    if not (isinstance(recorded, list) and recorded and all(map(_is_argument, [*recorded, directory])) and recorded[0]):
        raise FolderError(f"{run.folder} records no usable command and directory. Run its script again by hand.")
    # A setting named fresh may be followed by its value, which must not be left behind for another flag.
    pairs = list(itertools.pairwise([*recorded, ""]))
    command = [word for word, following in pairs if word != "--fresh" or _BOOLEAN.fullmatch(following)]
    settings = [
        f"{word}={following}" for word, following in pairs if word == "--fresh" and _BOOLEAN.fullmatch(following)
    ]
    program = _without_interpreter(command)
    launcher = program[1:2] if program[:1] == ["-m"] else [PurePath(word).name for word in program[:1]]
    if any(map(_KERNEL.fullmatch, launcher)):
        raise UsageError(f"{run.folder} was started from a notebook. Run its cells again, and it continues.")
    if not program or program[0] == "-" or (launcher in (["ipython"], ["ipython3"]) and len(program) == 1):
        raise UsageError(f"{run.folder} was started from typed or piped code. Run that again, and it continues.")
    where = printable(shlex.quote(directory or ""))
    secrets = any(MASK in word for word in command)
    if isinstance(size := start.get("world_size"), int) and size > 1:
        line = printable(shlex.join(["torchrun", "--nproc-per-node", str(size), *program]))
        raise UsageError(
            f"{run.folder} ran as {size} processes, and their launcher is not recorded. Submit the job again, or on "
            f"one machine run this in {where}{f', with the secrets in place of {MASK}' if secrets else ''}: {line}"
        )
    line = printable(shlex.join(command))
    if secrets:
        raise UsageError(
            f"The command's secrets were not recorded. Put them in place of {MASK} and run in {where}: {line}"
        )
    if fresh := next(filter(_FRESH.fullmatch, [*command, *settings]), None):
        raise UsageError(f"{fresh!r} may start the run over. Run this without it in {where}: {line}")
    if not os.path.isdir(directory or ""):  # noqa: PTH112
        raise FolderError(f"The run was started in {where}, which is not here. Run this where its code is now: {line}")
    return Relaunch(command, Path(directory or ""), run.status, command != recorded)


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
