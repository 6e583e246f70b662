"""Write snapshots as checkpoints on a background thread, one at a time."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from steadyloop.checkpoint import store
from steadyloop.checkpoint.blocks import PIECE, is_finite
from steadyloop.checkpoint.reading import Checkpoint
from steadyloop.checkpoint.snapshot import Snapshot
from steadyloop.distributed.group import Group
from steadyloop.errors import DamagedCheckpointError, NonFiniteError, how_to_explain, in_the_loop
from steadyloop.folder.checkpoints import ENDING, CheckpointDirectory, part_name
from steadyloop.folder.metadata import WeightsMeta, check_new_meta
from steadyloop.folder.rotation import Keep, Rotation
from steadyloop.folder.visibility import wait_until_visible
from steadyloop.folder.writing import RunFolder


@dataclass
class Save:
    """A checkpoint on its way to the disk."""

    meta: WeightsMeta
    objects: Snapshot
    weights: dict[str, list[str]]  # the entries of each part of `objects` that must be finite
    compare: Callable[[], dict[str, str]] = dict  # drops what equals rank 0's, and names what binds an object to a rank
    rank_state: Snapshot | None = None  # what a resume needs besides
    unless_same_as: Path | None = None  # the checkpoint to add an ending to, if it has the same objects


class CheckpointWriter:
    """Runs saves. An error in one is raised on the training thread, by the next `check` or `wait`."""

    def __init__(
        self, path: Path, folder: RunFolder | None, group: Group, keep: Keep, committed: Callable[[], None]
    ) -> None:
        """Only rank 0 has a `folder`. `committed` is called there, on the writing thread, after each checkpoint."""
        self._committed = committed
        self.last: Path | None = None  # the newest checkpoint to resume from
        self._directory, self._folder, self._group = CheckpointDirectory(path), folder, group
        self._rotation = Rotation(self._directory, keep)
        self._done = threading.Event()
        self._done.set()
        self.error: BaseException | None = None
        self.keeps_all = False  # While a resume may yet be refused, nothing is rotated away or mirrored.
        self.longest = 0.0  # the seconds that the slowest save took

    @property
    def busy(self) -> bool:
        return not self._done.is_set()

    def continue_from(self, checkpoint: Path) -> None:
        self.last = checkpoint

    def submit(self, save: Save) -> None:
        self.wait()
        done = threading.Event()
        # A daemon, so that a second Ctrl-C need not wait for it. An unfinished save is never committed.
        threading.Thread(target=self._run, args=(save, done), name="steadyloop-save", daemon=True).start()
        self._done = done

    def join(self, timeout: float | None = None) -> None:
        self._done.wait(timeout)

    def wait(self) -> None:
        self.join()
        self.check()

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def _run(self, save: Save, done: threading.Event) -> None:
        began = time.monotonic()
        try:
            self._write(save)
            self.longest = max(self.longest, time.monotonic() - began)
        except BaseException as error:
            self.error = error
        finally:
            for snapshot in filter(None, (save.objects, save.rank_state)):
                snapshot.release()
            done.set()

    def _write(self, save: Save) -> None:
        group, meta = self._group, save.meta
        target = self._directory.path_for(meta["serial"], meta["step"], meta["best"])
        snapshots = [save.objects, save.rank_state]
        found = group.attempt(lambda: (save.compare(), self._examine(save)), "the check before a save")
        if per_rank := {name: key for bound, _ in reversed(found) for name, key in bound.items()}:
            meta["per_rank"] = per_rank
        if all(is_same for _, is_same in found) and save.unless_same_as:
            target, snapshots = save.unless_same_as / ENDING, [save.rank_state]
        staging = store.staging_path(target)

        def write() -> dict[str, Any]:
            shared = group.world_size > 1
            written = [store.write_parts(staging, one, shared=shared) for one in snapshots if one is not None]
            return {part: entry for entries in written for part, entry in entries.items()}

        try:
            ranks = group.attempt(write, "a save")
            entries = {part: entry for entries in ranks for part, entry in entries.items()}
            group.from_main(lambda: self._commit(staging, target, entries, meta), "the commit of a save")
        except Exception:
            if self._folder is not None and self._folder.lock.is_ours:
                store.sweep(staging.parent)
            raise
        if "place" in meta and target.name != ENDING:
            self.last = target

    def _examine(self, save: Save) -> bool:
        """Refuse what is ruined or unreadable, and say whether the objects equal those of `unless_same_as`."""
        if self._folder is not None:
            self._folder.lock.check()  # before any rank writes a file
            check_new_meta(save.meta)
        for snapshot in filter(None, (save.objects, save.rank_state)):
            for part in snapshot.parts:
                snapshot.check_readable(part)
        for part in save.objects.parts:
            blocks = save.objects.blocks(part)
            for key in save.weights.get(part, ()):
                names = (key, f"{key}.{PIECE}") if key else ("value", PIECE)
                if not all(is_finite(blocks[name]) for name in names if isinstance(blocks.get(name), torch.Tensor)):
                    step = save.meta["step"]
                    raise NonFiniteError(
                        f"{part}{'.' if key else ''}{key} holds NaN or infinite values at step {step}"
                        f"{in_the_loop(step)}, so it was not saved, and the last good checkpoint is kept. "
                        + how_to_explain(self._directory.path.parent)
                    )
        if save.unless_same_as is None:
            return False
        try:
            base = Checkpoint.open(save.unless_same_as)
            parts = {part_name(name, self._group.rank) for name in save.meta["objects"]} & set(base.parts)
            is_alike = base.meta["objects"] == save.meta["objects"] and parts == set(save.objects.parts)
            return is_alike and all(base.digest(part) == save.objects.digest(part) for part in parts)
        except DamagedCheckpointError:  # or not yet visible on this machine
            return False

    def _commit(self, staging: Path, target: Path, entries: dict[str, Any], meta: WeightsMeta) -> None:
        folder = self._folder
        assert folder is not None
        if self._group.world_size > 1:
            wait_until_visible(staging / name for entry in entries.values() for name in entry["files"])
        with folder.writing():
            folder.sync()  # The checkpoint counts on the rows before it.
            store.commit(staging, target, entries, meta, before_rename=folder.lock.check)
        if "place" in meta:
            folder.note_save()
        if not self.keeps_all:
            folder.lock.check()
            self._rotation.committed(target, meta)
            self._committed()
