"""Train `scripts/visited.py`, and look at what a visit to its past leaves."""

import os

from support.processes import command, run_to_end, started


def script(folder, *flags):
    return command("visited.py", folder, *flags)


def trained(folder, *flags, **variables):
    run_to_end(script(folder, *flags), env=os.environ | variables)
    return folder


def cut_short(folder, *flags, **variables):
    with started(script(folder, *flags), env=os.environ | variables) as process:
        process.communicate()
    return folder


def everything_in(folder):
    """Each file and folder, the lock too."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
