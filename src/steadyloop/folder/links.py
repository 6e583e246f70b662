"""Refuse what stands in the place of a run's file: a link leads out of the folder, and a pipe would hang."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from steadyloop.errors import FolderError


def require_regular(path: Path) -> Path:
    """Returns the path if it is a regular file or absent. Whoever opens it reports any other trouble."""
    try:
        mode = path.lstat().st_mode
    except OSError:
        return path
    if not stat.S_ISREG(mode):
        raise _refusal(path, "a link" if stat.S_ISLNK(mode) else "not a regular file")
    return path


def require_inside(run_folder: Path, relative: str) -> Path:
    """Returns the path if no step of it below the run folder is a link."""
    path = run_folder
    for name in relative.split("/"):
        if os.path.islink(path := path / name):  # noqa: PTH114 (Path.is_symlink raises for a name that is too long.)
            raise _refusal(path, "a link")
    return path


def _refusal(path: Path, kind: str) -> FolderError:
    return FolderError(
        f"{path} is {kind}, which steadyloop never writes. Replace it by what it stands for, or remove it."
    )
