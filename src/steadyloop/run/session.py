"""Open what a run needs, and close it in a way that records how the run ended."""

from __future__ import annotations

import contextlib
import signal
import sys
import traceback
from collections.abc import Sequence

import torch

from steadyloop import randomness
from steadyloop.errors import ResumeError, SteadyloopError, Stopped
from steadyloop.folder import pending
from steadyloop.folder.writing import RunFolder
from steadyloop.run.checkpoints import Checkpoints
from steadyloop.run.environment import deterministic_kernels, pick_device
from steadyloop.run.loops import Loops
from steadyloop.run.meeting import Meeting
from steadyloop.run.parts import Parts
from steadyloop.run.resume import Resume
from steadyloop.run.saver import Saver
from steadyloop.run.signals import Signals, exception_for

_COLD_NOTE = (
    "This happened while steadyloop was resuming the run, before its first new iteration. The loops that had "
    "already run were skipped, so the local variables that they set or added to do not exist. Keep such values "
    "in run.state, use run.mean for averages, or guard these lines with `if not run.replaying`."
)


class Session:
    """One `with Run(...)` block."""

    def __init__(
        self,
        parts: Parts,
        *,
        allow_change: Sequence[str],
        fresh: bool,
        deterministic: bool,
        device: torch.device | str | int | None,
    ) -> None:
        self._parts = parts
        self._leaving = False
        self._signals = Signals(self._defer)
        with contextlib.ExitStack() as stack:
            if deterministic:
                stack.enter_context(deterministic_kernels())
            parts.device = pick_device(device)
            stack.callback(parts.console.close)
            stack.callback(parts.registry.close)
            parts.group.from_main(lambda: self._claim_folder(stack), "the start")
            self.saver = Saver(parts.path, parts.folder, parts.group, parts.keep)
            self.checkpoints = Checkpoints(parts, self.saver)
            stack.callback(self.checkpoints.close)
            resume = Resume(parts, self.checkpoints, allow_change, fresh)
            self.meeting = Meeting(parts, self.saver, self._signals)
            self.loops = Loops(parts, self.meeting, self.checkpoints, resume, self._signals)
            stack.callback(self.loops.close_feed)
            pending.announce(parts.path, self.saver.join)
            stack.callback(pending.withdraw, parts.path)
            stack.callback(self._signals.restore)
            self._signals.install()
            randomness.seed_all(parts.seed)
            self._cleanup = stack.pop_all()

    def _claim_folder(self, stack: contextlib.ExitStack) -> None:
        self._parts.folder = RunFolder(self._parts.path)
        stack.callback(self._parts.folder.close)

    def _defer(self) -> bool:
        if self.loops.unsaved:
            self.meeting.hurry()
        elif not self._leaving:
            self.loops.halt = self.loops.halt or exception_for(self._signals.received or signal.SIGINT)
            return False
        return True

    def close(self, error: BaseException | None) -> None:
        self._leaving = True
        halt = self.loops.halt or (KeyboardInterrupt() if self._signals.insisted else None)
        with self._cleanup:
            if error is None and isinstance(halt, (KeyboardInterrupt, Stopped)):
                self._abort(halt)  # The script caught it, and went on to wind down in its own way.
                return
            if error is not None:
                self._abort(error)
                return
            try:
                self.loops.finish()
            except BaseException as failure:
                self._abort(failure)
                raise
            self._finish()
        # The run is complete, but the process was still told to end, and may have more runs ahead of it.
        if number := self.meeting.signal or self._signals.received:
            raise exception_for(number)

    def _finish(self) -> None:
        parts = self._parts
        if parts.cursor.replaying:
            return
        if parts.watch.name is not None and not parts.watch.seen:
            parts.say(
                f"{parts.watch.name!r} was never logged, so there is no best checkpoint. "
                f"The logged names are {sorted(parts.ledger.means)}.",
                "warning",
            )
        parts.log(f"Finished at step {parts.cursor.step}.")
        self._record("finished")

    def _abort(self, error: BaseException) -> None:
        """Leave without a new checkpoint, and without hiding `error` behind another."""
        parts, failed = self._parts, isinstance(error, Exception)
        self.loops.halt = self.loops.halt or error
        parts.console.close()
        if failed and self.loops.cold and not isinstance(error, (ResumeError, SteadyloopError)):
            if sys.version_info >= (3, 11):
                error.add_note(_COLD_NOTE)
            else:
                parts.console.say(_COLD_NOTE, "error")
        if parts.cursor.replaying:
            return
        with contextlib.suppress(Exception):
            if parts.group.world_size == 1:
                self.meeting.write(parts.ledger.absorb([parts.ledger.drain()]))
        if not self._signals.insisted:
            self.saver.join()
        try:
            self.saver.check()
        except Exception as unsaved:
            if unsaved is not error:
                parts.say(f"The last save failed: {unsaved}", "error")
        details = {}
        if failed:
            parts.log("".join(traceback.format_exception(error)).rstrip())
            details["error"] = f"{type(error).__name__}: {error}"[:2000]
        else:
            where = "from the top" if self.saver.last is None else f"from {self.saver.last.name}"
            parts.say(f"Stopped at step {parts.cursor.step}. The same command continues {where}.")
        with contextlib.suppress(SteadyloopError):
            self._record("failed" if failed else "stopped", **details)

    def _record(self, status: str, **details: str) -> None:
        parts, last = self._parts, self.saver.last
        if parts.folder is not None:
            parts.folder.end(status, {"step": parts.cursor.step, "checkpoint": last and last.name, **details})
