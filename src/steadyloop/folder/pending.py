"""Let a reader wait for what a run in this same process has yet to write."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

# `load(run.folder, "best")` often directly follows the line that began to write that checkpoint.
_writers: dict[Path, Callable[[], None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)


def announce(folder: Path, wait: Callable[[], None]) -> None:
    _writers[folder.resolve()] = wait


def withdraw(folder: Path) -> None:
    _writers.pop(folder.resolve(), None)


def wait_for_writes(folder: Path) -> None:
    if wait := _writers.get(folder.resolve()):
        wait()
