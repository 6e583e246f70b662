"""Copy a real run as of one checkpoint, for `verify --from`. The run is only read, and may be training meanwhile."""

from __future__ import annotations

import shutil
from pathlib import Path

from steadyloop.errors import DamagedCheckpointError, SteadyloopError, UsageError
from steadyloop.folder import checkpoints, lock
from steadyloop.folder.branching import copy_tree
from steadyloop.folder.checkpoints import CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.record import read_record

_ATTEMPTS = 5


def copy_run(source: Path, target: Path, *, inside_loop: bool = False) -> int | None:
    """Returns the step of the newest checkpoint, or of the newest one inside a loop, or None if there is none."""
    try:
        read_record(source)
        for _ in range(_ATTEMPTS - 1):
            try:
                return _copy_run(source, target, inside_loop)
            except (FileNotFoundError, DamagedCheckpointError):  # A live run has deleted the checkpoint.
                continue
        return _copy_run(source, target, inside_loop)
    except SteadyloopError as error:
        raise UsageError(f"Cannot verify from {source}. {error}") from None
    except OSError as error:
        raise UsageError(f"Cannot copy {source}: {error}. Make it readable, or choose a larger scratch.") from None


def _copy_run(source: Path, target: Path, inside_loop: bool) -> int | None:
    directory = CheckpointDirectory(source)
    chosen, _ = directory.choose()
    every = directory.all()
    if inside_loop:
        chosen = next((saved for saved in reversed(every) if _is_inside_loop(saved)), None)
    if chosen is None:
        return None
    shutil.rmtree(target, ignore_errors=True)
    (target / checkpoints.NAME).mkdir(parents=True)
    for saved in every:
        is_needed = saved.names or saved.best or saved.ends_stage is not None
        if saved.serial == chosen.serial or (saved.serial < chosen.serial and is_needed):
            copy_tree(saved.path, target / checkpoints.NAME / saved.path.name, source)
    SavedCheckpoint.open(target / checkpoints.NAME / chosen.path.name).files.verify()
    # After the checkpoint, which counts on the rows before it.
    for path in source.iterdir():
        if path.name not in (checkpoints.NAME, lock.NAME, "trackers") and not path.name.endswith(".tmp"):
            copy_tree(path, target / path.name, source)
    return chosen.step


def _is_inside_loop(saved: SavedCheckpoint) -> bool:
    return saved.resumable and saved.meta["place"]["after"] not in ("loop", "script")
