"""What happens as a loop opens, between its iterations, and as it closes: seeding, saving and replaying."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from steadyloop import randomness
from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checks.carried import CarriedVariables
from steadyloop.checks.observers import Observer
from steadyloop.checks.resume_check import ResumeCheck
from steadyloop.checks.time_limit import TimeLimit
from steadyloop.checks.variables import frame_variables
from steadyloop.data.cycle import Cycle
from steadyloop.distributed.signals import PAUSE, TIME_IS_UP, exception_for
from steadyloop.folder import skips
from steadyloop.folder.checkpoints import STAGES_KEPT
from steadyloop.run.batch_source import BatchSource
from steadyloop.run.checkpointer import Checkpointer
from steadyloop.run.coordinator import Coordinator
from steadyloop.run.cursor import Cursor, Ending, Kind, Loop, LoopPath
from steadyloop.run.fast_forward import FastForward
from steadyloop.run.own_draws import FoundGenerator, OwnDraws
from steadyloop.run.pieces import Pieces
from steadyloop.run.recorder import Recorder
from steadyloop.run.replay_log import ReplayLog
from steadyloop.run.seeds import Seeds
from steadyloop.run.stopping import StopState
from steadyloop.state.accelerators import adopt_accelerators
from steadyloop.state.registry import Registry
from steadyloop.state.saved_state import Containers, containers_in
from steadyloop.trackers.messages import Messages


class Transitions:
    """Calls the owners in the right order at each change of position. All ranks make the same calls."""

    def __init__(
        self,
        pieces: Pieces,
        seeds: Seeds,
        cursor: Cursor,
        replay_log: ReplayLog,
        tracked: Registry,
        stop: StopState,
        recorder: Recorder,
        checkpointer: Checkpointer,
        coordinator: Coordinator,
        fast_forward: FastForward,
        source: BatchSource,
        messages: Messages,
        observers: Sequence[Observer],
        time_limit: TimeLimit,
        check: ResumeCheck,
    ) -> None:
        self._pieces, self._seeds, self._cursor, self._replay_log = pieces, seeds, cursor, replay_log
        self._tracked, self._stop, self._recorder, self._checkpointer = tracked, stop, recorder, checkpointer
        self._coordinator, self._fast_forward, self._source = coordinator, fast_forward, source
        self._messages, self._observers = messages, observers
        self._at_open: dict[LoopPath, Containers] = {}
        self._closing = self._pauses_at_first_step = False
        self._check, self._carried = check, CarriedVariables(messages.warn_once)
        self._own_draws = None if seeds.reseeds else OwnDraws(tracked, messages.warn_once)
        self._leaves_at: int | None = None
        self._time_limit, self._first_step = time_limit, cursor.goal.step if cursor.goal else 0

    @property
    def has_unsaved_work(self) -> bool:
        """Whether leaving now would lose training."""
        busy = self._cursor.in_loop or self._checkpointer.is_holding or self._closing
        return busy and not self._cursor.replaying and self._stop.error is None

    def open(self, kind: Kind, bound: int | None, shape: dict[str, Any] | None = None) -> Loop | None:
        """Open a loop, or return None if it has nothing left to yield."""
        cursor = self._cursor
        for observer in self._observers:
            observer.before_loop()
        with self._stop.guard():
            self._end_segment(kind)
            outermost = not cursor.in_loop
            if self._own_draws is not None:
                self._own_draws.adopt(None if outermost else (len(cursor.stages) - 1, cursor.epoch))
            loop = cursor.open(kind, bound, shape)
            self._at_open[loop.path] = containers_in(self._replay_log.state)
            if outermost:
                self._source.begin_stage(loop, self._fast_forward.config_changed)
                self._tracked.adopt_data(variables := frame_variables())
                adopt_accelerators(self._tracked, variables)
                self._tracked.note_stage_start(loop.path[0])
                self._pieces.begin_stage()
                self._warn_of_set_up()
            if loop.record is not None:
                self._skip(loop, loop.record)
                return None
            if kind != "epochs":
                self._seeds.apply(self._seeds.loop(loop.path, self._pieces.drawing_rank))
            if cursor.at_goal:
                self._fast_forward.arrive()
            if outermost and not loop.done:
                self._recorder.rows.reset_means()
                self._checkpointer.best.renew_patience()
            if not cursor.replaying:
                is_between = kind != "epochs" and self._checkpointer.schedule.must_keep(cursor.step)  # two inner loops
                if (is_between and not self._stop.ending_loop) or (cursor.takes_over and loop.path == (0,)):
                    self._checkpointer.save(self._at_open[loop.path], None)
                self._coordinator.begin_loop(loop.path)
                self._recorder.show(force=outermost)
            if self._pauses_at_first_step:
                self.pause()
            return loop

    def _warn_of_set_up(self) -> None:
        if names := self._tracked.unowned_parameters():
            self._messages.say_once(
                f"{names[0]!r} trains a tensor that belongs to nothing tracked, so no checkpoint holds it and a resume "
                "would not be exact. Pass that module or parameter to run.track too.",
                "warning",
            )
        self._source.warn_of_tensor_parallelism()
        if len(self._cursor.stages) > STAGES_KEPT:
            self._messages.say_once(
                f"This script has more than {STAGES_KEPT} outermost loops. It resumes exactly, but on the way the "
                "lines after the earlier ones run with other weights, and stop and patience end only one loop. Write "
                "the epochs as `for epoch in run.epochs(n)`, or guard side effects with `if not run.replaying`."
            )

    def _skip(self, loop: Loop, record: Loop) -> None:
        if record.ending != "late":
            self.close(loop, "done")
            return
        # As the first time, it stays open through the lines that follow.
        if len(loop.path) == 1:
            self._fast_forward.pass_stage(loop.path[0], tentative=True)
        self._replay_log.replay(self._cursor.segment_after(loop))

    def begin_epoch(self, loop: Loop) -> int:
        epoch = self._cursor.begin(loop)
        self._seeds.apply(self._seeds.epoch(loop.path, epoch))
        self._recorder.rows.reset_means()
        self._begin_segment(self._at_open[loop.path])
        return epoch

    def end_epoch(self, loop: Loop) -> None:
        with self._stop.guard():
            if self._cursor.inner is not None:
                self.close(self._cursor.inner, "late")
            self._recorder.end_row()
            self._cursor.advance(loop)
            self._carried.look(self._is_saved)

    def skip_step(self) -> None:
        """In place of the script's lines. What it draws by itself must move on, or the batch would only come later."""
        step = self._cursor.step + 1
        own = 0 if self._seeds.reseeds else int(torch.randint(1 << 62, (), device="cpu"))  # from the script's seed
        randomness.seed_all(self._seeds.skipped(step, self._pieces.drawing_rank) ^ own)
        members = list(self._tracked.members.values())
        within = [part for member in members if isinstance(member, Attributes) for part in member.parts().values()]
        within += [member.generator for member in members if isinstance(member, FoundGenerator)]
        for member in {id(x): x for x in (*members, *within)}.values():
            if isinstance(member, Cycle):
                next(member)
            elif isinstance(member, randomness.GENERATORS):
                randomness.divert(member, step)
        self._recorder.rows.add({skips.LOGGED: 1})

    def after_probed_step(self) -> None:
        self._checkpointer.prepare()
        self._tracked.watch_gradients()
        self._source.look_for_changes()
        self._carried.look(self._is_saved)

    def _is_saved(self, value: Any) -> bool:
        members = self._tracked.members.values()
        return any(value is x or (isinstance(x, Attributes) and value is x.value) for x in members) or any(
            value is x for x in containers_in(self._replay_log.state).values()
        )

    def between_iterations(self, loop: Loop, upcoming: Callable[[], Any] | None = None) -> bool:
        """Synchronize the ranks, save if that is due, and say whether the loop goes on. `upcoming` reads its batch."""
        with self._stop.guard():
            if loop.kind != "epochs" and not self._coordinator.is_agreed():
                return True
            self._check_time()
            self._coordinator.sync("the next iteration")
            if self._stop.ending_loop:
                return False
            step = self._cursor.step
            if self._leaves_at is None and (self._stop.signal or self._checkpointer.schedule.due(step)):
                with self._source.as_before_reading():
                    self._checkpointer.save(self._at_open[loop.path], self._source.state(loop))
                self._coordinator.plan()
                if self._stop.signal:
                    self._checkpointer.writer.wait()
                    self._leaves_at = step + self._check.steps_past_a_stop
            if self._leaves_at is not None and step >= self._leaves_at:
                self._check.peek(upcoming)
                self._obey_signal()
        return True

    def end(self, loop: Loop) -> None:
        """The loop has run out, or was told to stop."""
        with self._stop.guard():
            self._coordinator.sync(f"the end of run.{loop.kind}")
            self.close(loop, "early" if self._stop.ending_loop else "done", in_step=True)
            self._write_held_checkpoint()

    def close(self, loop: Loop, ending: Ending, in_step: bool = False) -> None:
        """Close a loop, with no writing, and no collective unless a replay arrives here. See `hold` for `in_step`."""
        cursor = self._cursor
        if loop.kind == "epochs" and cursor.inner is not None:
            self.close(cursor.inner, "late")
        outermost, was_running, at_open = len(loop.path) == 1, loop.running, self._at_open.pop(loop.path)
        self._closing = True
        cursor.close(loop, ending)
        if was_running:
            self._recorder.end_row()
        feed_state = self._source.state(loop) if outermost else None
        self._source.close()
        skipped = cursor.replaying
        if outermost and skipped:
            self._fast_forward.pass_stage(loop.path[0])
            if cursor.at_goal:
                self._fast_forward.arrive()
        self._begin_segment(at_open, late=loop.ending == "late")
        if outermost and not skipped:
            self._stop.loop_ended()
            self._checkpointer.hold(at_open, feed_state, in_step=in_step)
        if outermost:
            self._tracked.note_stage_end()
        if self._own_draws is not None:
            self._own_draws.after_loop()
        self._closing = False
        self._seeds.apply(self._seeds.after_loop(loop.path))
        for observer in self._observers if outermost else ():
            observer.after_stage(loop.path[0], skipped)

    def _begin_segment(self, at_open: Containers, late: bool = False) -> None:
        if self._cursor.replaying:
            self._fast_forward.enter_segment()
        else:  # Between outermost loops the replay has whole checkpoints.
            objects = self._tracked.small_states() if self._cursor.in_loop else {}
            self._replay_log.record(self._cursor.segment, at_open, objects, late=late)

    def _end_segment(self, kind: Kind | None) -> None:
        """Finish what the lines before a loop of this kind, or before the end of the script, have left open."""
        cursor = self._cursor
        if (stale := cursor.stale(kind or "epochs")) is not None:
            self.close(stale, "late")
        self._tracked.note_set_up()
        if cursor.replaying:
            return
        self._write_held_checkpoint()
        self._recorder.end_row()
        self._coordinator.sync(f"the start of run.{kind}" if kind else "the end of the script", last=kind is None)
        if kind and self._checkpointer.schedule.names:
            self._checkpointer.save_weights()
        if kind and not cursor.in_loop:
            self._obey_signal()

    def after_break(self) -> None:
        """Write the checkpoint of a broken loop now, if the script shows that it has gone on."""
        if self._checkpointer.is_holding and self._stop.error is None and sys.exc_info()[0] is None:
            with self._stop.guard():
                self._write_held_checkpoint()

    def _write_held_checkpoint(self) -> None:
        if self._checkpointer.is_holding:
            self._check_time()
            self._coordinator.sync("the checkpoint after a loop")
            self._recorder.show(force=True)
            self._messages.console.end_loop()
            self._checkpointer.release()
            self._obey_signal()

    def _check_time(self) -> None:
        """Each start takes a step at least, or a slow set-up would requeue the job for ever."""
        if self._time_limit.is_near(self._checkpointer.seconds) and self._cursor.step > self._first_step:
            self._messages.say_once("The time limit is near. Saving and stopping.")
            self._stop.ask_to_exit(TIME_IS_UP)

    def pause(self) -> None:
        """A line that asked between two loops runs again after the resume, and must then let the script pass."""
        if self._cursor.in_loop or self._cursor.step > self._first_step:
            self._coordinator.ask_to_exit(PAUSE)
        self._pauses_at_first_step = not self._cursor.stages  # Only then is there something to continue from.

    def _obey_signal(self) -> None:
        if self._stop.signal:
            self._checkpointer.writer.wait()
            self._coordinator.sync("the stop", last=True)
            raise exception_for(self._stop.signal)

    def finish(self) -> None:
        """The script has ended without an exception."""
        with self._stop.guard():
            self._end_segment(None)
            self._cursor.finish()
            if self._cursor.replaying:
                self._fast_forward.arrive()
                return
            self._checkpointer.save_end()
        for observer in self._observers:
            observer.finished()
