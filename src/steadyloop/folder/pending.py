"""Let a reader see a folder as the run that this same process has open on it would expect."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class OpenRun(NamedTuple):
    prepare: Callable[[], int | None]
    row_step: Callable[[], int]  # of the row that `run.log` would add to now
    has_own_weights: Callable[[], bool]  # False where a resume passes lines without the weights that they first saw


# `load(run.folder, "best")` often directly follows the line that began to write that checkpoint.
_writers: dict[Path, OpenRun] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)


def announce(folder: Path, run: OpenRun) -> None:
    _writers[folder.resolve()] = run


def withdraw(folder: Path) -> None:
    _writers.pop(folder.resolve(), None)


def wait_for_writes(folder: Path) -> int | None:
    """Returns the serial number up to which to look for "last" and "best", if the run is replaying."""
    return run.prepare() if (run := open_run(folder)) else None


def open_run(folder: Path) -> OpenRun | None:
    return _writers.get(folder.resolve())
