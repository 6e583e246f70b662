"""Skip finished loops, and restore the state at the checkpoint's position."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadyloop.checks.conditions import current_conditions, inexact_reasons, with_pieces_to_come
from steadyloop.data.cycle import Cycle
from steadyloop.data.sampler_state import Stateful
from steadyloop.distributed.group import Group
from steadyloop.errors import DamagedCheckpointError, ResumeError
from steadyloop.folder.checkpoints import STAGES_KEPT
from steadyloop.optim.ema import correction_of
from steadyloop.run.checkpointer import Checkpointer, RestorePoint
from steadyloop.run.cursor import Cursor
from steadyloop.run.pieces import Pieces
from steadyloop.run.replay_log import ReplayLog
from steadyloop.run.resume_plan import ResumePlan
from steadyloop.state.registry import Carried, Registry
from steadyloop.trackers.messages import Messages


class FastForward:
    """Restores what a restarted script needs on its way to `goal`. `arrived` is called with that, once it is there."""

    def __init__(
        self,
        plan: ResumePlan,
        goal: RestorePoint | None,
        group: Group,
        cursor: Cursor,
        replay_log: ReplayLog,
        tracked: Registry,
        checkpointer: Checkpointer,
        messages: Messages,
        pieces: Pieces,
        arrived: Callable[[RestorePoint], None],
    ) -> None:
        self.config_changed = bool(plan.changes)
        self.feed_state: Any = None  # of the stream that was being read at the checkpoint
        self._plan, self._goal, self._group, self._cursor = plan, goal, group, cursor
        self._replay_log, self._tracked, self._checkpointer = replay_log, tracked, checkpointer
        self._messages, self._pieces, self._arrived = messages, pieces, arrived
        self._restored: Path | None = None
        self._ended_stages = sum(loop.ending is not None for loop in cursor.goal.stages) if cursor.goal else 0

    def newest_visible(self) -> int | None:
        """While replaying the lines between two stages: the newest checkpoint that they could see the first time."""
        cursor = self._cursor
        if cursor.goal is None or not 0 < len(cursor.stages) < len(cursor.goal.stages) or cursor.in_loop:
            return None
        path = self._plan.stage_ends.get(len(cursor.stages) - 1)
        return None if path is None else int(path.name.partition("-")[0])

    @property
    def has_own_weights(self) -> bool:
        """Whether the lines that are being replayed follow an outermost loop, and see the objects as it left them."""
        path = self._plan.stage_ends.get(len(self._cursor.stages) - 1)
        return not self._cursor.in_loop and path is not None and path == self._restored

    def enter_segment(self) -> None:
        """Give the lines after a skipped loop, or at the top of an epoch, the values that they had the first time."""
        assert self._goal is not None
        if states := self._replay_log.replay(self._cursor.segment):
            self._tracked.restore_small_states(states, is_added=self._group.rank >= self._goal.meta["world_size"])

    def pass_stage(self, stage: int, *, tentative: bool = False) -> None:
        """Give the lines after a skipped outermost loop the objects as that loop left them.

        After a late break the checkpoint was taken only below those lines, so it may hold more than is tracked yet.
        """
        goal, path = self._goal, self._plan.stage_ends.get(stage)
        if goal is None or stage < self._ended_stages - STAGES_KEPT:
            return
        try:
            if path is None:
                raise DamagedCheckpointError("it is missing")
            with contextlib.suppress(*([ResumeError] if tentative else [])):
                self._checkpointer.restore_objects(self._open(path))
                self._restored = path
        except DamagedCheckpointError as error:
            self._messages.say_once(
                f"The lines after outermost loop {stage} see other weights than they did the first time, since "
                f"the checkpoint at its end cannot be used: {error}",
                "warning",
            )
        if tentative:
            self._restored = None

    def _open(self, path: Path) -> RestorePoint:
        return self._goal if self._goal and path == self._goal.path else RestorePoint.open(path, self._group.rank)

    def arrive(self) -> None:
        """Restore everything at the checkpoint's position, and go live unless the run had finished."""
        cursor = self._cursor
        goal = self._end_of_extended_loop() if cursor.extended else self._goal
        assert goal is not None
        # A script that was finished and has gained a loop has just rebuilt its state by itself.
        restores = cursor.finished or goal.meta["place"]["after"] != "script"
        self._group.attempt(lambda: self._restore(goal) if restores else None, "the resume")
        self._checkpointer.restore_meta(goal)
        folder = goal.objects.path.parent.parent
        if cursor.finished:
            self._announce_finished(folder)
        else:
            self._announce(folder, goal)
        self._arrived(goal)
        if not cursor.finished:
            self._goal = None
            cursor.go_live()

    def _end_of_extended_loop(self) -> RestorePoint:
        path = self._plan.stage_ends.get(len(self._cursor.stages) - 1)
        if path is None:
            raise ResumeError(
                "Cannot continue the last loop: the checkpoint at its end is gone. Restore it from a copy, or start "
                "a new run from these weights with steadyloop.load."
            )
        point = self._open(path)
        self._replay_log.load(point.rank_state["journal"])
        return point

    def _restore(self, goal: RestorePoint) -> None:
        # `pass_stage` has just done it for a position after a loop, and an ending means that nothing changed since.
        if self._restored != goal.objects.path or self._cursor.in_loop:
            self._checkpointer.restore_objects(self._open(goal.objects.path))
        self._checkpointer.restore_rank_state(goal, self._pieces.draw_alike)
        self.feed_state = goal.rank_state["feed"]

    def _announce(self, folder: Path, goal: RestorePoint) -> None:
        say, objects = self._messages.say, self._tracked.objects
        say(f"Resuming {folder} at step {self._cursor.step}.")
        if self._plan.changes:
            say(self._plan.notice)
        for value in objects.values():
            if isinstance(value, Cycle) and value.notice:
                say(value.notice)
            if correction := correction_of(value):
                say(correction, "warning")
        if carried := [name for name, value in objects.items() if isinstance(value, Carried)]:
            say(f"{carried} were tracked inside an epoch, and start fresh when the script tracks them again.")
        if new := [name for name in objects if name not in goal.meta["objects"] and not self._came_along(name)]:
            say(f"The checkpoint has nothing for {new}, which start fresh.")
        now = current_conditions(self._checkpointer.conditions, self._tracked)
        now = with_pieces_to_come(now, goal.meta["conditions"], self._tracked)
        if reasons := inexact_reasons(goal.meta["conditions"], now):
            say("From here the run is no longer exact bit for bit:\n" + "\n".join(reasons), "warning")

    def _came_along(self, name: str) -> bool:
        """Whether an object that the run has found, and that format 1 does not list, got its state another way."""
        if type(inner := self._tracked.objects[name]) is Stateful:
            return any(inner.owner is value for value in self._tracked.objects.values())
        return name in self._tracked.holders and bool(getattr(inner, "state", 0) or getattr(inner, "last_epoch", 0))

    def _announce_finished(self, folder: Path) -> None:
        early = bool(self._cursor.stages) and self._cursor.stages[-1].ending != "done"
        self._messages.say(
            f"{folder} has already finished, at step {self._cursor.step}. Nothing was trained or logged, and "
            "evaluations that it had made gave their recorded results. "
            + (
                "Its last loop ended early, by break, stop, patience or an exception that the script caught. "
                if early
                else "To go on, raise the last loop's bound. "
            )
            + "To start over, pass fresh=True."
        )
