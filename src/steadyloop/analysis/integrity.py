"""Check a run folder for corruption, without torch and without changing it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from steadyloop.errors import CheckpointError, FolderError
from steadyloop.folder import attached, history
from steadyloop.folder.checkpoints import CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.media import media_path
from steadyloop.folder.reading import read_run


@dataclass
class Integrity:
    """What `check_run` found. The run is intact if there are no `problems`."""

    rows: int = 0
    whole: list[SavedCheckpoint] = field(default_factory=list)  # the undamaged checkpoints, oldest first
    problems: list[str] = field(default_factory=list)


def check_run(folder: str | os.PathLike[str]) -> Integrity:
    """Check a run's `folder` for corrupt checkpoints, damaged metrics and missing media, and return the `problems`.

    A half-written last line of the history is not a problem, nor is a checkpoint that a live run deletes meanwhile.

    >>> check_run("runs/a").problems
    []
    """
    run, result = read_run(folder), Integrity()

    def note(path: Path, error: Exception) -> None:
        if os.path.lexists(path):
            result.problems.append(str(error))

    # Listed before the history is read, so that a live run's checkpoints count on no row that comes later.
    for saved in CheckpointDirectory(run.folder).newest_first(note):
        try:
            saved.files.verify()
            if (ending := saved.ending()) is not None:
                ending.files.verify()
        except CheckpointError as error:
            note(saved.path, error)
        else:
            result.whole.insert(0, saved)
    resumable = [saved for saved in result.whole if saved.resumable]
    has_saved = any(start.get("saved") for start in run.starts)
    if has_saved and not resumable and not result.problems and run.status != "running":
        result.problems.append(f"{run.folder} has lost the checkpoints that it saved. Restore them from a copy.")
    try:
        _check_history(run.folder, result, resumable[-1] if resumable else None)
    except FolderError as error:
        result.problems.append(str(error))
    try:
        attached.read_attached(run.folder)
    except FolderError as error:
        result.problems.append(str(error))
    return result


def _check_history(folder: Path, result: Integrity, newest: SavedCheckpoint | None) -> None:
    missing, first = 0, None
    step, disorder = 0, None
    for row in history.read_history(folder):
        result.rows += 1
        if row["step"] < step and disorder is None:
            disorder = f"row {result.rows} goes back from step {step} to {row['step']}"
        step = row["step"]
        for value in row.values():
            if isinstance(value, dict) and not os.path.isfile(path := media_path(folder, value)):  # noqa: PTH113
                missing, first = missing + 1, first or path
    if disorder:
        result.problems.append(
            f"The steps in {folder / history.NAME} are out of order: {disorder}. Two jobs may have written to the "
            "folder at once. Restore it from a copy, or start again with fresh=True."
        )
    if missing:
        result.problems.append(f"Logged files are missing: {missing}, the first being {first}. Restore them.")
    if newest is not None and (expected := newest.meta["history"]["rows"]) > result.rows:
        result.problems.append(
            f"{folder / history.NAME} has {result.rows} rows, but had {expected} at step {newest.step}. "
            "Restore it from a copy."
        )
