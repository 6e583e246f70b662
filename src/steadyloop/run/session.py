"""Open what a run needs, and close it in a way that records how the run ended."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from steadyloop import randomness
from steadyloop.distributed import launch, ranks, slurm
from steadyloop.distributed.job import describe, job_of
from steadyloop.errors import SteadyloopError, Stopped, UsageError
from steadyloop.folder import lock, pending
from steadyloop.folder.visibility import wait_until_visible
from steadyloop.folder.writing import RunFolder
from steadyloop.run.checkpoints import Checkpoints
from steadyloop.run.environment import deterministic_kernels, pick_device
from steadyloop.run.listeners import Dismissed, listener_of
from steadyloop.run.loops import Loops
from steadyloop.run.meeting import Meeting
from steadyloop.run.parts import Parts
from steadyloop.run.resume import Resume
from steadyloop.run.saver import Saver
from steadyloop.run.signals import Signals, exception_for
from steadyloop.run.untracked import OptimizerLookout

_COLD_NOTE = (
    "This happened while steadyloop was resuming the run, before its first new iteration. The loops that had "
    "already run were skipped, so the local variables that they set or added to do not exist. Keep such values "
    "in run.state, use run.mean for averages, or guard these lines with `if not run.replaying`."
)
_SAVE_SECONDS_AFTER_A_FAILURE = 3.0  # The other ranks may never finish their part.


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
        mirror: str | None,
        trackers: Any,
        requeue: bool = True,
        loops: Callable[..., Loops] = Loops,
    ) -> None:
        self._parts, self._requeues, self._make_loops = parts, requeue, loops
        self._mirror_url, self._tracker_specs = mirror, trackers
        self._leaving = False
        self._signals = Signals(self._defer)
        with contextlib.ExitStack() as stack:
            if deterministic:
                stack.enter_context(deterministic_kernels())
            stack.callback(self._signals.restore)
            self._join(device)
            stack.callback(self._job.close)
            try:
                # An automatic restart repeats the command, and must not discard what the first attempt did.
                restarted = any(parts.group.exchange(launch.restarted(), "the start"))
                self._open(stack, allow_change, fresh and not restarted)
            except BaseException as error:
                self._job.fail(describe(error))
                raise
            self._cleanup = stack.pop_all()

    def _join(self, device: torch.device | str | int | None) -> None:
        parts, launched = self._parts, launch.detect()
        if ranks.is_initialized() and ranks.world_size() == 1:
            launched = None
        parts.device = pick_device(device, launched.local_rank if launched else None)
        self._job = job_of(launched, parts.device)
        parts.group = self._job.group
        self._job.watch(self._has_passed, self._on_failure_elsewhere)

    def _open(self, stack: contextlib.ExitStack, allow_change: Sequence[str], fresh: bool) -> None:
        parts = self._parts
        stack.callback(parts.console.close)
        stack.callback(parts.registry.close)
        parts.listener = listener_of(parts.path)
        self._agree_on_arguments()
        if parts.listener is not None:
            parts.listener.opened(parts.watch.name, parts.watch.sign > 0)
        parts.group.from_main(lambda: self._claim_folder(stack), "the start")
        wait_until_visible([parts.path / lock.NAME])
        committed = parts.mirror.sync if parts.mirror else lambda: None
        self.saver = Saver(parts.path, parts.folder, self._job.saving_group, parts.keep, committed)
        self.checkpoints = Checkpoints(parts, self.saver)
        stack.callback(self.checkpoints.close)
        resume = Resume(parts, self.checkpoints, allow_change, fresh)
        self.meeting = Meeting(parts, self.saver, self._signals)
        self.loops = self._make_loops(parts, self.meeting, self.checkpoints, resume, self._signals)
        stack.callback(OptimizerLookout(parts).close)
        stack.callback(self.loops.close_feed)
        pending.announce(parts.path, functools.partial(self._prepare_reading, resume, threading.current_thread()))
        stack.callback(pending.withdraw, parts.path)
        self._signals.install()
        randomness.seed_all(parts.seed)

    def _agree_on_arguments(self) -> None:
        """Rank 0's folder and config count, since the others' may hold a time stamp or a local rank."""
        parts = self._parts
        shared = {"seed": parts.seed, "save_every": parts.policy.every_steps, "the watched name": parts.watch.name}
        for rank, theirs in enumerate(everyone := parts.group.exchange(shared, "the start")):
            if differing := [name for name in shared if theirs[name] != everyone[0][name]]:
                raise UsageError(
                    f"{differing[0]} is {everyone[0][differing[0]]!r} on rank 0 and {theirs[differing[0]]!r} on rank "
                    f"{rank}. Give Run the same arguments on all ranks; inside its loops each rank draws differently."
                )
        parts.path, parts.config = parts.group.broadcast((parts.path, parts.config), "the start")

    def _claim_folder(self, stack: contextlib.ExitStack) -> None:
        parts = self._parts
        if self._tracker_specs:
            from steadyloop.trackers.dispatch import Dispatcher

            parts.trackers = Dispatcher(self._tracker_specs, parts.say)
        if self._mirror_url is not None:
            from steadyloop.folder.mirror import Mirror

            parts.mirror = Mirror(self._mirror_url, parts.path, parts.say)
        parts.folder = RunFolder(parts.path)
        stack.callback(parts.folder.close)
        stack.callback(self._close_copies, "failed", wait=False)

    def _close_copies(self, status: str, wait: bool) -> None:
        """The mirror first: after a signal there may be time for only one of them."""
        parts = self._parts
        (mirror, trackers), parts.mirror, parts.trackers = (parts.mirror, parts.trackers), None, None
        try:
            if mirror is not None:
                mirror.close(wait)
        finally:
            if trackers is not None:
                trackers.close(status, wait)

    def _prepare_reading(self, resume: Resume, owner: threading.Thread) -> int | None:
        if threading.current_thread() is owner and self._parts.group.world_size == 1:  # One rank may read alone.
            self.loops.settle_after_break()
        self.saver.join()
        return resume.horizon()

    def _has_passed(self, step: int) -> bool:
        cursor = self._parts.cursor
        loop = cursor.inner or cursor.outer
        return cursor.step > step or (cursor.step == step and bool(loop and loop.kind != "epochs" and loop.running))

    def _defer(self) -> bool:
        if self._parts.group.world_size > 1:  # The request travels with the next meeting.
            return True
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
            if error is None and isinstance(halt, (KeyboardInterrupt, Stopped, Dismissed)):
                self._abort(halt)  # The script caught it, and went on to wind down in its own way.
                return
            if error is not None:
                self._abort(error)
                return
            try:
                self.loops.finish()
                self._finish()
            except BaseException as failure:
                self._abort(failure)
                raise
            # The run is complete, but the process was still told to end, and may have more runs ahead of it.
            number = next(filter(None, self._parts.group.exchange(self._signals.received, "the end")), None)
            self._requeue(number)
        if number:
            raise exception_for(number)

    def _finish(self) -> None:
        parts = self._parts
        if not parts.cursor.replaying:
            if parts.watch.name is not None and not parts.watch.seen:
                parts.say(
                    f"{parts.watch.name!r} was never logged, so there is no best checkpoint. "
                    f"The logged names are {sorted(parts.ledger.means)}.",
                    "warning",
                )
            parts.log(f"Finished at step {parts.cursor.step}.")
            self._record("finished")
        self._close_copies("finished", wait=True)

    def _abort(self, error: BaseException) -> None:
        """Leave without a new checkpoint, and without hiding `error` behind another."""
        parts = self._parts
        alone, by_signal = parts.group.world_size == 1, isinstance(error, (KeyboardInterrupt, Stopped))
        agreed = isinstance(error, Dismissed) or (by_signal and self.meeting.signal is not None)
        together = agreed and not self._signals.insisted
        self.loops.halt = self.loops.halt or error
        parts.console.close()
        if isinstance(error, Exception) and self.loops.cold and not isinstance(error, SteadyloopError):
            self._add_note(error, _COLD_NOTE)
        first_cause = None if together else self._job.fail(describe(error))
        if first_cause is not None and str(error) not in first_cause:
            self._add_note(error, f"The first cause was elsewhere. {first_cause}")
        failure = first_cause or (describe(error) if _is_failure(error) else None)
        if not parts.cursor.replaying:
            with contextlib.suppress(Exception):
                if isinstance(error, Dismissed):  # The row with the deciding value is still open.
                    parts.end_row()
                    self.meeting.hold("the end of a dismissed run")
                elif alone:
                    self.meeting.write(parts.ledger.absorb([parts.ledger.drain()]))
            if not self._signals.insisted:
                self.saver.join(None if alone or together else _SAVE_SECONDS_AFTER_A_FAILURE)
            try:
                self.saver.check()
            except Exception as unsaved:
                if unsaved is not error and first_cause is None:
                    parts.say(f"The last save failed: {unsaved}", "error")
            if failure:
                self._record_failure(failure)
            else:
                self._record_stop(error)
        if by_signal and (alone or together):  # First, since the mirror may take longer than the job has left.
            self._requeue(self.meeting.signal or self._signals.received)
        status = "failed" if failure else "stopped"
        self._close_copies(status, wait=(alone or together) and not self._signals.insisted)

    def _record_stop(self, error: BaseException) -> None:
        parts, step = self._parts, self.loops.step_reached
        where = "from the top" if self.saver.last is None else f"from {self.saver.last.name}"
        if isinstance(error, Dismissed):
            parts.log(f"Pruned at step {step}.")
        else:
            parts.say(f"Stopped at step {step}. The same command continues {where}.")
        with contextlib.suppress(SteadyloopError):
            self._record("stopped")

    def _on_failure_elsewhere(self, cause: str) -> None:
        """Runs on the watchdog's thread, which then ends the process."""
        parts = self._parts
        parts.console.close()
        parts.console.say(f"Ending rank {parts.group.rank}. {cause}", "error")
        if parts.folder is not None and parts.folder.history is not None:
            self._record_failure(cause)

    def _record_failure(self, text: str) -> None:
        self._parts.log(text)
        with contextlib.suppress(SteadyloopError):
            self._record("failed", error=text[-2000:])

    def _record(self, status: str, **details: str) -> None:
        parts, last = self._parts, self.saver.last
        if parts.folder is not None:
            parts.folder.end(status, {"step": self.loops.step_reached, "checkpoint": last and last.name, **details})

    def _requeue(self, number: int | None) -> None:
        if self._parts.group.rank == 0 and self._requeues:
            slurm.requeue_after(number, self._parts.say)

    def _add_note(self, error: BaseException, note: str) -> None:
        if sys.version_info >= (3, 11) and isinstance(error, Exception):
            error.add_note(note)
        else:
            self._parts.console.say(note, "error")


def _is_failure(error: BaseException) -> bool:
    """The rest stop a run: a signal, a sweep's verdict, and `sys.exit(0)`, which may have cut the script short."""
    if isinstance(error, SystemExit) and not isinstance(error, Stopped):
        return error.code not in (0, None)
    return isinstance(error, Exception)
