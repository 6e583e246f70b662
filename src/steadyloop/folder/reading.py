"""Read a run folder, also while a run is writing to it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from steadyloop.errors import CheckpointError, DamagedCheckpointError, UsageError
from steadyloop.folder.attached import read_attached
from steadyloop.folder.checkpoints import CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.history import read_history
from steadyloop.folder.lineage import Parent, parents_of
from steadyloop.folder.lock import is_locked
from steadyloop.folder.pending import wait_for_writes
from steadyloop.folder.record import read_record
from steadyloop.folder.redirect import follow

T = TypeVar("T")
_ATTEMPTS = 20


def read_state(folder: Path) -> tuple[dict[str, Any], str]:
    """A run's record, and its status as `read_run` gives it."""
    wait_for_writes(folder)
    record = read_record(folder)
    # A resumed run holds the lock before it writes its status, and a run that ends does the reverse.
    if is_locked(folder):
        return record, "running"
    record = read_record(folder) if record["status"] == "running" else record
    return record, "crashed" if record["status"] == "running" else record["status"]


class RunView:
    """A read-only view of a run folder. The history and the checkpoints are read on first use."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = follow(Path(folder).expanduser())
        record, status = read_state(self.folder)
        self.status: str = status
        """One of "running", "stopped", "crashed", "failed" and "finished"."""
        self.config: dict[str, Any] = record["config"]
        self.seed: int = record["seed"]
        self.starts: list[dict[str, Any]] = record["starts"]
        """The command, versions, host and commit of each start, and how it ended."""
        self.lineage: list[Parent] = parents_of(record)
        """The runs that it was forked, rewound or copied from, oldest first, with `how`, `id`, `folder` and `step`."""

    def __repr__(self) -> str:
        return f"<run {str(self.folder)!r}, {self.status}>"

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The logged metrics: a dict for each row, with `step`, `epoch`, `time` and the logged names."""
        return list(read_history(self.folder))

    @cached_property
    def attached(self) -> list[dict[str, Any]]:
        """What `sl.attach` has added, by step: rows with `step`, `time` and the names. Within a step the later wins."""
        return read_attached(self.folder)

    @cached_property
    def checkpoints(self) -> list[SavedCheckpoint]:
        """Oldest first, each with its `path`, `step`, `epoch`, `names`, and whether it is a `best` one."""
        return CheckpointDirectory(self.folder).all()

    def load(self, which: str | int = "last", *, rank: int = 0) -> dict[str, Any]:
        """Return a checkpoint's state dicts by tracked name, on the CPU. `which` chooses it, as in `sl.load`.

        Where the ranks' states differ, as with an expert on each, `rank` says whose.
        """

        def states(saved: SavedCheckpoint) -> dict[str, Any]:
            if rank not in range(count := saved.meta["world_size"]):
                raise UsageError(
                    f"rank is {rank!r}, but {saved.path} has the ranks 0 to {count - 1}. Pass one of those."
                )
            return {name: saved.read(name, rank) for name in saved.meta["objects"]}

        return self.read(which, states)

    def read(self, which: str | int, reader: Callable[[SavedCheckpoint], T]) -> T:
        """Return `reader(checkpoint)` for the checkpoint `which`. If a live run deletes it meanwhile, choose again."""
        newest_serial = wait_for_writes(self.folder)
        newest_serial = newest_serial if which in ("last", "best") else None
        damaged: dict[Path, Exception] = {}
        for _ in range(_ATTEMPTS):
            saved = self._find(which, damaged, newest_serial)
            try:
                result = reader(saved)
            except DamagedCheckpointError as error:
                if saved.path.exists():
                    if which != "last":
                        raise
                    damaged[saved.path] = error
            else:
                for path, reason in damaged.items():
                    if which == "last" and path.exists():
                        warnings.warn(f"Using {saved.path.name}, since {path.name} is damaged: {reason}", stacklevel=3)
                return result
        raise CheckpointError(f"The checkpoints in {self.folder} keep changing. Try again, or stop the run first.")

    def _find(self, which: str | int, damaged: dict[Path, Exception], newest_serial: int | None) -> SavedCheckpoint:
        present: list[SavedCheckpoint] = []
        unreadable: dict[Path, Exception] = {}
        for saved in CheckpointDirectory(self.folder).newest_first(unreadable.__setitem__):
            if saved.path in damaged or (newest_serial is not None and saved.serial > newest_serial):
                continue
            if _matches(saved, which):
                lost = {path: error for path, error in unreadable.items() if path.exists()}
                if which == "best" and any(path.name.endswith("-best") for path in lost):
                    break  # An earlier best is not the best.
                damaged |= lost
                return saved
            present.append(saved)
        if not all(map(os.path.lexists, unreadable)):  # One was rotated away meanwhile.
            return self._find(which, damaged, newest_serial)
        if reasons := [*damaged.values(), *unreadable.values()]:
            raise DamagedCheckpointError(f"{self.folder} has no whole checkpoint {which!r}. {reasons[0]}")
        choices: list[str | int] = sorted({saved.step for saved in present})
        choices += [name for saved in present for name in saved.names]
        hint = f"Choose from {choices}." if choices else "It has no checkpoints yet."
        if which == "best":
            hint = "Pass maximize= or minimize= to Run, and log that name, to keep one."
        raise CheckpointError(f"{self.folder} has no checkpoint {which!r}. {hint}")


def _matches(saved: SavedCheckpoint, which: str | int) -> bool:
    if isinstance(which, str):
        return {"last": saved.resumable, "best": saved.best}.get(which, which in saved.names)
    return saved.step == which


def read_run(folder: str | os.PathLike[str]) -> RunView:
    """Open a run's `folder` for reading. This is safe while the run trains, and executes no code from the folder.

    Returns:
        A view with `config`, `history`, `checkpoints`, `load()` and `status`: "running", "stopped" (by a signal),
        "crashed" (killed), "failed" (by an exception) or "finished".

    >>> run = read_run("runs/a")
    >>> run.status, run.config, run.history[-1]["step"]
    ('finished', {'lr': 0.1}, 3)
    """
    return RunView(folder)
