"""Delete those of a run's checkpoints that a sparser rule would not have kept."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from steadyloop.analysis.relaunch import agrees
from steadyloop.analysis.replay.forks import require_at_rest
from steadyloop.checkpoint.store import discard, sweep
from steadyloop.errors import DamagedCheckpointError, FolderError, UsageError, whole_number
from steadyloop.folder.checkpoints import CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.record import read_record
from steadyloop.folder.rotation import Rotation, parse_keep
from steadyloop.folder.writing import RunFolder


class Cost(NamedTuple):
    path: Path
    size: int  # in bytes
    own: int  # those of them that no fork shares, and that deleting it frees
    stays: bool
    is_kept: bool  # by the run's own `keep_every`


@dataclass
class Thinning:
    """Each checkpoint of a run with its cost, oldest first."""

    checkpoints: list[Cost]

    @property
    def deleted(self) -> list[Path]:
        """Those that go."""
        return [x.path for x in self.checkpoints if not x.stays]

    @property
    def freed(self) -> int:
        """The bytes that this frees."""
        return sum(x.own for x in self.checkpoints if not x.stays)


def thin(
    folder: str | os.PathLike[str],
    keep: int | Literal["thinned"] = "thinned",
    keep_every: int | None = None,
    *,
    dry_run: bool = False,
    yes: bool = False,
) -> Thinning:
    """Delete checkpoints of a run that is not running, by the rules of `Run(keep=, keep_every=)`.

    The last, the best, named ones, and what a resume from any that stays needs are never deleted.

    Args:
        folder: The run's folder.
        keep: How many recent checkpoints stay, or "thinned" for older ones too, ever more sparsely.
        keep_every: Those at multiples of this step stay as well. The run's own `keep_every` does not count.
        dry_run: Only work out what would go.
        yes: Do not ask before deleting checkpoints that the run's `keep_every` has kept.

    Returns:
        The `checkpoints` with their costs, which were `deleted`, and the bytes `freed`.

    >>> thin("runs/a", keep=1, dry_run=True).deleted
    []
    """
    path = Path(folder).expanduser()
    plan = plan_thinning(path, keep, keep_every)
    if not dry_run:
        kept = sum(x.is_kept and not x.stays for x in plan.checkpoints)
        if kept and not yes and not agrees(f"Delete {kept} checkpoints that keep_every has kept?"):
            raise UsageError("Nothing was deleted. To keep those, pass keep_every= here too.")
        carry_out(path, plan, lambda: plan_thinning(path, keep, keep_every, is_ours=True))
    return plan


def plan_thinning(folder: Path, keep: Any, keep_every: int | None, is_ours: bool = False) -> Thinning:
    every = None if keep_every is None else whole_number("keep_every", keep_every, 1)
    directory = CheckpointDirectory(folder)

    def is_kept(meta: Mapping[str, Any]) -> bool:
        return every is not None and meta["step"] % every == 0

    def refuse(path: Path, error: Exception) -> None:
        cause = str(error).partition(" Restore it from")[0]
        raise DamagedCheckpointError(f"{cause} Nothing was deleted. Restore {path} from a backup, or delete it first.")

    rotation = Rotation(directory, parse_keep(keep), is_kept)
    read_record(folder)
    if not is_ours:
        require_at_rest(folder, "thin")
    found, needed = list(directory.newest_first(refuse)), rotation.needed()
    stays = [saved for saved in found if saved.serial in needed]
    for saved in stays if not is_ours and len(stays) < len(found) else ():  # The others may be all that is whole.
        try:
            saved.files.verify()
        except DamagedCheckpointError as error:
            refuse(saved.path, error)
    return Thinning([_cost(saved, saved.serial in needed) for saved in reversed(found)])


def _cost(saved: SavedCheckpoint, stays: bool) -> Cost:
    files = [path.lstat() for path in saved.path.rglob("*") if path.is_file()]
    return Cost(
        saved.path,
        sum(x.st_size for x in files),
        sum(x.st_size for x in files if x.st_nlink == 1),
        stays,
        "kept" in saved.meta,
    )


def carry_out(folder: Path, plan: Thinning, plan_again: Callable[[], Thinning]) -> None:
    if not plan.deleted and not any(CheckpointDirectory(folder).path.glob(".*.tmp")):
        return
    with contextlib.closing(RunFolder(folder)) as held:
        if plan_again().deleted != plan.deleted:
            raise FolderError(f"{folder} was started meanwhile, so nothing was deleted. Thin it again.")
        with held.writing():
            sweep(held.checkpoints.path)
            for path in reversed(plan.deleted):  # Each needs only older ones, so a kill leaves all the rest usable.
                discard(path)
