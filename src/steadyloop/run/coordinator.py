"""Synchronize the ranks' rows and requests now and then, instead of at every step."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from steadyloop.checks.resume_check import ResumeCheck
from steadyloop.distributed.group import Group
from steadyloop.folder.probes import Probe
from steadyloop.metrics.rows import Cell, Row, reduce_by_name
from steadyloop.run.checkpointer import Checkpointer
from steadyloop.run.cursor import Cursor, LoopPath
from steadyloop.run.pieces import Pieces
from steadyloop.run.recorder import Recorder
from steadyloop.run.stopping import StopState, StopVote

# Reading the logged values waits for an accelerator, so that happens less often than on the CPU.
SECONDS, SECONDS_ON_CPU = 1.0, 0.25


class Report(NamedTuple):
    """What a rank sends to the others."""

    rows: list[Row]
    cells: dict[str, Cell]
    stop: StopVote
    probes: list[Probe]
    # Only rank 0's count, since they depend on the clock:
    save: bool
    pace: int


class Coordinator:
    """The loops call `sync` when `at_step` or `at_time` is reached, at their ends, and before a save."""

    def __init__(
        self,
        group: Group,
        cursor: Cursor,
        stop: StopState,
        recorder: Recorder,
        checkpointer: Checkpointer,
        check: ResumeCheck,
        pieces: Pieces,
        on_cpu: bool,
    ) -> None:
        self.at_step: float = 0
        self.at_time = math.inf
        self._group, self._cursor, self._stop = group, cursor, stop
        self._recorder, self._checkpointer, self._check = recorder, checkpointer, check
        self._pieces = pieces
        self._seconds = SECONDS_ON_CPU if on_cpu else SECONDS
        self._agreed_step: float = 0
        self._loop = (0, 0)
        self._paces: dict[tuple[int, int], int] = {}
        self._last = (0, time.monotonic())

    def hurry(self) -> None:
        """Synchronize after this iteration. Every rank must ask at the same step."""
        self.at_step = self._agreed_step = 0

    def end_loop(self) -> None:
        """End the outermost loop after this iteration. Every rank must ask at the same step."""
        self._stop.end_loop()
        self.hurry()

    def ask_to_end_loop(self) -> None:
        """The same, but any rank may ask alone."""
        self._stop.ask_to_end_loop()
        self.at_step = 0

    def ask_to_exit(self, number: int) -> None:
        """Save and exit after this iteration. Any rank may ask alone."""
        self._stop.ask_to_exit(number)
        self.at_step = 0

    def is_agreed(self) -> bool:
        """Whether all ranks will join the `sync` that this rank's batch loop is about to call.

        A rank that asks to stop cannot know if the others do, and must not leave them waiting in DDP. If all do,
        they stop at this step. If not, the request waits for the next planned one.
        """
        if self._cursor.step >= self._agreed_step or self._group.unanimous(self._cursor.step):
            return True
        self.at_step = self._agreed_step
        return False

    def begin_loop(self, path: LoopPath) -> None:
        """Loops differ in speed, so each has its own pace, which it keeps from epoch to epoch."""
        self._loop = (path[0], path[-1])
        self._paces = {loop: pace for loop, pace in self._paces.items() if loop[0] == path[0]}
        self._last = (self._cursor.step, time.monotonic())
        self.plan()

    def _pace(self, now: float) -> int:
        """How many steps take about a second."""
        pace, (step, then) = self._paces.get(self._loop, 1), self._last
        if steps := self._cursor.step - step:
            seconds = min(SECONDS, self._checkpointer.schedule.every.seconds)
            pace = max(1, min(10 * pace, round(steps * seconds / max(now - then, 1e-6))))
            self._last = (self._cursor.step, now)
        return pace

    def sync(self, purpose: str, cells: dict[str, Cell] | None = None, *, last: bool = False) -> dict[str, Cell]:
        """Write the finished rows and agree on requests. Returns `cells`, pooled over the ranks."""
        cursor, now = self._cursor, time.monotonic()
        save = self._checkpointer.is_due_by_clock(now)
        rows, probes = self._recorder.rows.drain(), self._check.drain()
        own = Report(rows, cells or {}, self._stop.vote(), probes, save, self._pace(now))
        reports = self._group.exchange(own, f"{purpose} at step {cursor.step} ({cursor.place})")
        self._stop.agree([report.stop for report in reports])
        self._paces[self._loop] = reports[0].pace
        if reports[0].save:
            self._checkpointer.schedule.ask()
        keep_equal = self._pieces.count is not None
        written = self._recorder.write([report.rows for report in reports], keep_equal)
        self._check.record([probe for report in reports for probe in report.probes], written, last=last)
        self.plan()
        self._recorder.show()
        return reduce_by_name([report.cells for report in reports], keep_equal)

    def plan(self) -> None:
        """Fix the next `sync`. One process goes by its clock; several need a step that all know."""
        schedule, stop, now = self._checkpointer.schedule, self._stop, time.monotonic()
        alone = self._group.world_size == 1
        paced = math.inf if alone else self._cursor.step + self._paces.get(self._loop, 1)
        self.at_step = self._agreed_step = min(schedule.at_step, paced)
        if alone:
            self.at_time = now + min(self._seconds, max(schedule.at_time - now, 0.01))
        # After the assignment above, so that a signal that comes in between is not lost.
        if schedule.asked or stop.ending_loop or stop.signal or (alone and stop.signals.received):
            self.hurry()
