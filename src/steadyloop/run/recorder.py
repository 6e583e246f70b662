"""Take logged values to the history, the trackers and the progress display."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from steadyloop.checks.loss_guard import LossGuard
from steadyloop.errors import SteadyloopError
from steadyloop.folder import attached, history
from steadyloop.folder.heartbeat import Pace
from steadyloop.folder.metadata import HistoryMeta
from steadyloop.folder.writing import RunFolder
from steadyloop.metrics.rows import Row, RowBuffer
from steadyloop.metrics.stopwatch import Stopwatch
from steadyloop.run.cursor import Cursor
from steadyloop.trackers import wording
from steadyloop.trackers.messages import Messages
from steadyloop.trackers.progress import Progress

if TYPE_CHECKING:
    from steadyloop.trackers.dispatch import Dispatcher

_SECONDS_BETWEEN_DISPLAYS = 0.125


class Recorder:
    """The owner of rows, means, times, the history and the trackers. Only rank 0 has a `folder` and `trackers`."""

    def __init__(
        self,
        cursor: Cursor,
        messages: Messages,
        device: torch.device,
        guard: LossGuard | None = None,
        folder: RunFolder | None = None,
        trackers: Dispatcher | None = None,
    ) -> None:
        self.rows, self.stopwatch = RowBuffer(), Stopwatch()
        # For the display, counted by the loops:
        self.samples = 0
        self.batches: int | None = None
        self._cursor, self._messages, self._device = cursor, messages, device
        self._folder, self._trackers, self._guard = folder, trackers, guard or LossGuard(0)
        self._unshown: list[dict[str, Any]] = []
        self._shown_at = -math.inf
        self._timed_from = 0, 0.0, 0.0  # a stage's number, and the time and fraction at which this start took it up
        self._timed_step = 0

    def end_row(self) -> None:
        self.rows.end_row(self._cursor.step, self._cursor.epoch)

    def row_step(self) -> int:
        """The step of the row that is open."""
        return self._cursor.step + self._cursor.has_passed(self._cursor.step)

    def keep_evaluation(self, values: Mapping[str, float], has_own_weights: bool) -> None:
        """Attach what a replay has had to compute, since the script has gained it. The history has no place for it."""
        values = {name: float(value) for name, value in values.items() if name not in history.POSITION}
        if self._folder is None or not values or not self._cursor.stages:  # Before the loops, `Run` has warned.
            return
        if not has_own_weights:
            self._messages.say_once(
                f"{list(values)} have no recorded result, and are not kept, since a resume may not have the run's "
                "weights at this place. Evaluate after the last loop, or with sl.load and sl.evaluate."
            )
            return
        step, shown = self._cursor.step, ", ".join(wording.values(values))
        try:
            with self._folder.writing():
                if attached.write_row(self._folder.path, step, values):
                    self._messages.say(f"This evaluation is new to the run, and is attached at step {step}: {shown}.")
        except SteadyloopError as error:
            self._messages.warn(f"This evaluation is new to the run, and could not be kept. {error}")

    def note_evaluation(self, values: Mapping[str, float]) -> None:
        """Show an evaluation's results, and never take them for a training loss."""
        self._guard.exempt.update(values)
        if self._folder is not None:
            cursor = self._cursor
            self._messages.console.evaluation(cursor.step, cursor.epoch if cursor.in_epochs else None, values)

    def write(self, ranks: Sequence[Sequence[Row]], keep_equal: bool = False) -> list[dict[str, Any]]:
        """Merge the drained rows of all ranks, write them, and raise if a loss among them is not finite."""
        rows = self.rows.absorb(ranks, keep_equal)
        if self._folder is not None:
            self._folder.append(rows)
            self._unshown += rows
            if self._trackers is not None:
                self._trackers.push(rows)
        for warning in self._guard.check(rows, self.rows.means):
            self._messages.warn(warning)
        return rows

    def start_trackers(self, step: int, rows: int) -> None:
        """The history has been cut back to this many rows."""
        if self._trackers is not None and self._folder is not None and self._folder.record is not None:
            self._trackers.start(self._folder.record, step, rows)

    def close_trackers(self, status: str, wait: bool) -> None:
        if self._trackers is not None:
            self._trackers.close(status, wait)

    def state_dict(self) -> HistoryMeta:
        file = self._folder.history if self._folder else None
        state = HistoryMeta(
            history=file.mark() if file else history.START,
            time=round(time.time(), 3),
            seconds=self.stopwatch.read(),
            means=self.rows.state_dict(),
            nonfinite=self._guard.count,
        )
        if self._folder and file:
            state["digest"] = self._folder.digest.stored()
        return state

    def load_state_dict(self, state: HistoryMeta) -> None:
        self.rows.load_state_dict(state["means"])
        self._guard.count = state["nonfinite"]
        self.stopwatch.continue_from(state["seconds"])

    def show(self, *, force: bool = False) -> None:
        cursor, now = self._cursor, time.monotonic()
        is_due = force or (cursor.in_loop and now - self._shown_at >= _SECONDS_BETWEEN_DISPLAYS)
        if self._folder is None or not cursor.stages or not is_due:
            return
        rows, self._unshown, self._shown_at = self._unshown, [], now
        stage = cursor.stages[-1]
        loop = stage if stage.kind != "epochs" else cursor.inners[-1] if cursor.inners else None
        within = min(1.0, loop.done / self.batches) if loop and self.batches else None
        fields: dict[str, Any] = {"fraction": within}
        if stage.kind == "epochs":
            fraction = (stage.done + (within or 0.0)) / stage.bound if stage.bound else None
            fields = {"epoch": cursor.epoch, "epochs": stage.bound, "fraction": fraction}
        if loop is not None:
            fields |= {"batch": loop.done, "batches": self.batches}
        self._folder.pace = self._pace(fields["fraction"], now)
        if self._device.type == "cuda":
            fields["peak_memory"] = torch.cuda.max_memory_allocated(self._device)
        self._messages.console.update(
            Progress(cursor.step, samples=self.samples, data_seconds=self.stopwatch.data, rows=rows, **fields)
        )

    def _pace(self, fraction: float | None, now: float) -> Pace:
        """The time left goes by this start's mean speed in the outermost loop, with evaluations and saves."""
        count, stage = len(self._cursor.stages), self._cursor.stages[-1]
        unit, bound = ("epoch", stage.bound) if stage.kind == "epochs" else ("step", self.batches)
        done = stage.done + (stage.kind == "epochs" and stage.ending is None)
        text = f"loop {count}, " * (count > 1) + (f"{unit} {min(done, bound)}/{bound}" if bound else f"{unit} {done}")
        if fraction is None or stage.ending is not None:
            return Pace(text[:80], fraction, None)
        # An epoch that a resume enters has no fraction of its own until its batches begin.
        if self._timed_from[0] != count or self._cursor.step == self._timed_step:
            self._timed_from, self._timed_step = (count, now, fraction), self._cursor.step
        _, began, first = self._timed_from
        left = round((1 - fraction) * (now - began) / (fraction - first), 1) if fraction > first else None
        return Pace(text[:80], fraction, left)
