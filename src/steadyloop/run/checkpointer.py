"""Save a run's state as checkpoints, and restore it from one."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from steadyloop import randomness
from steadyloop.checkpoint import manifest
from steadyloop.checkpoint.json_text import JsonItems
from steadyloop.checkpoint.objects import load_random_state, surely_saved
from steadyloop.checkpoint.snapshot import Snapshotter
from steadyloop.checks.compiled_shapes import CompiledShapes
from steadyloop.checks.conditions import current_conditions
from steadyloop.checks.resume_check import ResumeCheck
from steadyloop.config.snapshot import differences
from steadyloop.distributed.board import Board
from steadyloop.distributed.group import Group
from steadyloop.errors import CheckpointError, ResumeError
from steadyloop.folder.checkpoint_writer import CheckpointWriter, Save
from steadyloop.folder.checkpoints import REST, SavedCheckpoint, part_name
from steadyloop.folder.metadata import PositionMeta, RankState, ResumeMeta, WeightsMeta
from steadyloop.folder.visibility import wait_until_visible
from steadyloop.run.cursor import Cursor
from steadyloop.run.options import RunOptions
from steadyloop.run.recorder import Recorder
from steadyloop.run.replay_log import ReplayLog
from steadyloop.run.save_rules import BestValue, SaveSchedule
from steadyloop.run.seeds import Seeds
from steadyloop.state.gradients import GRADIENTS
from steadyloop.state.metric_shares import restore_shares
from steadyloop.state.rank_states import RankStates
from steadyloop.state.registry import Registry
from steadyloop.state.restoring import Restore
from steadyloop.state.saved_state import Containers, SavedState
from steadyloop.trackers.messages import Messages


@dataclass(frozen=True)
class RestorePoint:
    """A checkpoint as one rank reads it. The tracked objects stay on the disk until they are restored."""

    objects: SavedCheckpoint
    path: Path  # of what follows: the checkpoint's own, or that of the script's ending within it
    meta: ResumeMeta
    rank_state: RankState

    @classmethod
    def open(cls, path: Path, rank: int, ending: Path | None = None) -> RestorePoint:
        objects = _open_when_visible(path, rank)
        saved = objects if ending is None else _open_when_visible(ending, rank)
        rank_state = saved.read_rest(rank, devices=True)
        return cls(objects, saved.path, cast(ResumeMeta, saved.meta), cast(RankState, rank_state))


def _open_when_visible(path: Path, rank: int) -> SavedCheckpoint:
    """Rank 0 has chosen it, and a network file system may show it to the others a little later."""
    wait_until_visible([path / manifest.NAME] if rank else [])
    saved = SavedCheckpoint.open(path)
    wait_until_visible([path / (manifest.file_stem(part) + manifest.JSON) for part in saved.files.parts if rank])
    return saved


class Checkpointer:
    """The owner of when to save, of the best value, and of the save that is pending.

    State is copied on the training thread, and `writer` takes the copy to the disk.
    """

    def __init__(
        self,
        options: RunOptions,
        group: Group,
        cursor: Cursor,
        replay_log: ReplayLog,
        tracked: Registry,
        recorder: Recorder,
        messages: Messages,
        writer: CheckpointWriter,
        conditions: Mapping[str, Any],
        next_serial: int,
        check: ResumeCheck,
        board: Board,
    ) -> None:
        self.schedule, self.best = SaveSchedule(options.save_every), BestValue(options.watched)
        self.writer, self.conditions, self._check = writer, conditions, check
        self._options, self._group, self._cursor, self._replay_log = options, group, cursor, replay_log
        self._tracked, self._recorder, self._messages = tracked, recorder, messages
        self._serial = next_serial
        self._longest_pause = 0.0
        self.owed = False  # The script has asked for a checkpoint that is not yet on its way to the disk.
        self._held: Save | None = None
        self._states, self._rank_buffers = RankStates(group.rank, group.world_size, board), Snapshotter()
        self._compiled = CompiledShapes()
        self._earlier_stages = JsonItems()

    @property
    def seconds(self) -> float:
        """The longest that a save has taken to reach the disk."""
        return self._longest_pause + self.writer.longest

    def ask(self, name: str | None) -> None:
        self.schedule.ask(name)
        # After a loop its checkpoint is enough, since a resume runs the following lines again.
        self.owed = self.owed or self._cursor.in_loop or not (name or self._cursor.stages)

    def prepare(self) -> None:
        """Between two steps: shorten the first save's pause. The other ranks copy only what differs from rank 0's."""
        if self._group.rank == 0 and min(self.schedule.at_step, self.schedule.at_time) < math.inf:
            self._states.prepare(surely_saved(self._tracked.members))

    def is_due_by_clock(self, now: float) -> bool:
        """Such a save waits for the one before it, rather than make training wait. Raises that one's error."""
        self.writer.check()
        return (now >= self.schedule.at_time or self._tracked.reads.is_missed) and not self.writer.busy

    def save(self, at_open: Containers, feed: Any) -> None:
        """Take a checkpoint to resume from. The ranks must just have synchronized, so that the history is complete."""
        self._submit(self._take(at_open, feed))

    def hold(self, at_open: Containers, feed: Any, *, in_step: bool = False) -> None:
        """Copy the state at the end of an outermost loop, which may yet turn out to be an exception passing through.

        This neither writes nor, unless all ranks are known to be `in_step`, waits long for others. `release` writes it.
        """
        self._held = self._take(at_open, feed, in_step)

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def release(self) -> None:
        assert self._held is not None
        self._submit(self._held)
        self._held = None

    def save_end(self) -> None:
        """Record the end of the script, within the last checkpoint if the tracked objects are as they were there."""
        save = self._take({}, None)
        if self._cursor.stages and not save.meta["names"]:
            save.unless_same_as = self.writer.last
        self._submit(save)
        self.writer.wait()

    def save_weights(self, *, best: bool = False) -> None:
        """Save the tracked objects as they are now, away from any position to resume from."""
        save = self._take_objects([] if best else self.schedule.take_names(), best)
        if best:
            self.best.checkpoint = save.meta["serial"]
        self.writer.submit(save)

    def _take_objects(self, names: list[str], best: bool, in_step: bool = True) -> Save:
        rank = self._group.rank
        with self._recorder.stopwatch.timing("saving"):
            self.writer.wait()  # Its buffers are about to be reused, which keeps the extra memory to one copy.
            tracked = self._tracked
            snapshot, compare = self._states.take(tracked.objects, tracked.states(), self._serial, in_step=in_step)
        if warning := self._compiled.warning():
            self._messages.say_once(warning, "warning")
        meta = WeightsMeta(
            serial=self._serial,
            step=self._cursor.step,
            epoch=self._cursor.epoch,
            names=names,
            best=best,
            objects=list(self._tracked.objects),
            world_size=self._group.world_size,
        )
        if frozen := self._check.frozen():
            meta["frozen"] = frozen
        self._serial += 1
        return Save(meta, snapshot, {part_name(name, rank): x for name, x in tracked.weight_keys().items()}, compare)

    def _take(self, at_open: Containers, feed: Any, in_step: bool = True) -> Save:
        cursor, rank, began = self._cursor, self._group.rank, time.monotonic()
        save = self._take_objects(self.schedule.take_names(), False, in_step)
        gradients = self._tracked.gradients(is_early=cursor.step == 1 and cursor.in_loop)
        rank_state = RankState(
            random=randomness.get_state(),
            state=SavedState.of(self._replay_log.state, at_open, copy=False).stored(),
            journal=self._replay_log.stored(),
            extras=self._tracked.extras(lambda stage: cursor.stages[stage].done),
            feed=feed,
            prints=self._check.at_checkpoint(),
        )
        parts = {part_name(REST, rank): rank_state, part_name(GRADIENTS, rank): gradients}
        save.rank_state = self._rank_buffers.take(parts)
        save.meta = PositionMeta(
            **save.meta,
            place=cursor.place._asdict(),
            cursor=self._cursor_state(),
            watch=self.best.state_dict(),
            config=self._options.config,
            seed=self._options.seed,
            conditions=current_conditions(self.conditions, self._tracked),
        )
        if self.schedule.every.keeps(cursor.step):
            save.meta["kept"] = True
        self.schedule.restart(cursor.step)
        self._longest_pause = max(self._longest_pause, time.monotonic() - began)
        return save

    def _cursor_state(self) -> dict[str, Any]:
        """A script that writes its epochs with `range` has a stage for each, so the finished ones are encoded once."""
        state = self._cursor.state_dict(first_stage=self._earlier_stages.count)
        for stage in state["stages"][:-1]:
            self._earlier_stages = self._earlier_stages.plus(stage, sort_keys=True)
        return state | {"stages": self._earlier_stages.followed_by(state["stages"][-1:])}

    def _submit(self, save: Save) -> None:
        save.meta = ResumeMeta(**cast(PositionMeta, save.meta), **self._recorder.state_dict())
        self.writer.submit(save)
        self.owed = False

    def restore_objects(self, point: RestorePoint) -> None:
        """Load the tracked objects, with their gradients and what their state dicts leave out."""
        saved, extras = point.objects, point.rank_state["extras"]
        changed = [(change.old, change.new) for change in differences(saved.meta["config"], self._options.config)]
        changes = Restore(self._tracked, saved, extras, self._group, changed).run()
        for warning in restore_shares(self._tracked.modules(), extras, saved, self._group):
            self._messages.say_once(warning, "warning")
        for text, level in changes.messages():
            self._messages.say_once(text, level)

    def restore_rank_state(self, point: RestorePoint, draw_alike: bool = False) -> None:
        """Load `run.state` and the global generators. If the ranks `draw_alike`, an added one takes rank 0's."""
        SavedState.from_stored(point.rank_state["state"]).restore(self._replay_log.state)
        if self._group.rank >= point.meta["world_size"] and not draw_alike:
            share = self._group.rank // self._options.tensor_parallel
            randomness.seed_all(Seeds(self._options.seed).added_rank(self._cursor.step, share))
            return
        try:
            load_random_state(point.rank_state["random"])
        except CheckpointError as error:
            raise ResumeError(
                f"Cannot resume with the random state of {point.path}: {error}. Restore it from a backup."
            ) from error

    def restore_meta(self, point: RestorePoint) -> None:
        """Count on from the checkpoint. Like the two above, this leaves the run's folder as it is."""
        self._recorder.load_state_dict(point.meta)
        self.best.load_state_dict(point.meta["watch"])
        self.schedule.restart(self._cursor.step)
        self.writer.continue_from(point.objects.path)

    def close(self) -> None:
        self._states.close()
        self._rank_buffers.clear()
