"""Let a reader see a folder as the run that this same process has open on it would expect."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

# `load(run.folder, "best")` often directly follows the line that began to write that checkpoint.
_writers: dict[Path, Callable[[], int | None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)


def announce(folder: Path, prepare: Callable[[], int | None]) -> None:
    _writers[folder.resolve()] = prepare


def withdraw(folder: Path) -> None:
    _writers.pop(folder.resolve(), None)


def wait_for_writes(folder: Path) -> int | None:
    """Returns the serial number up to which to look for "last" and "best", if the run is replaying."""
    prepare = _writers.get(folder.resolve())
    return prepare() if prepare else None
