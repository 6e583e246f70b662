"""Find out where a run continues, and build its parts, each once and from what it needs."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from steadyloop.checks.conditions import fixed_conditions
from steadyloop.checks.loss_guard import LossGuard
from steadyloop.checks.observers import ObservedRun, Observer
from steadyloop.checks.remedies import DROPPED_SAVE
from steadyloop.checks.resume_check import Judge, ResumeCheck, Resumed
from steadyloop.checks.stalls import StallMonitor
from steadyloop.checks.time_limit import TimeLimit
from steadyloop.checks.whereabouts import Locator
from steadyloop.distributed import launch
from steadyloop.distributed.buckets import BucketOrders, bucket_rule
from steadyloop.distributed.device import deterministic_kernels
from steadyloop.distributed.job import describe, job_of
from steadyloop.distributed.signals import Signals, exception_for
from steadyloop.errors import UsageError
from steadyloop.folder import lock, pending
from steadyloop.folder.checkpoint_writer import CheckpointWriter
from steadyloop.folder.visibility import wait_until_visible
from steadyloop.run.batch_source import BatchSource
from steadyloop.run.checkpointer import Checkpointer, RestorePoint
from steadyloop.run.coordinator import Coordinator
from steadyloop.run.cursor import HOW_TO_EVALUATE, Cursor
from steadyloop.run.fast_forward import FastForward
from steadyloop.run.garbage import FewerCollections
from steadyloop.run.loops import Loops
from steadyloop.run.options import RunOptions
from steadyloop.run.pieces import Pieces
from steadyloop.run.recorder import Recorder
from steadyloop.run.replay_log import ReplayLog
from steadyloop.run.requests import Requests
from steadyloop.run.resume_plan import ResumePlan, plan_resume
from steadyloop.run.seeds import Seeds
from steadyloop.run.shutdown import Shutdown
from steadyloop.run.stopping import StopState, is_plain_exit
from steadyloop.run.storage import Storage
from steadyloop.run.topology import Topology
from steadyloop.run.transitions import Transitions
from steadyloop.state.movable import require_movable
from steadyloop.state.registry import Registry
from steadyloop.trackers.console import Console
from steadyloop.trackers.messages import Messages

if TYPE_CHECKING:
    from steadyloop.trackers.dispatch import Dispatcher


class Session:
    """One `with Run(...)` block. `state` is the script's `run.state`."""

    def __init__(
        self, options: RunOptions, console: Console, state: dict[Any, Any], observers: Sequence[Observer]
    ) -> None:
        self._console, self._observers = console, list(observers)
        self._stop = StopState(Signals(self._defer_signal))
        self._storage: Storage | None = None  # on rank 0 alone
        self._trackers: Dispatcher | None = None  # likewise
        self._shutdown: Shutdown | None = None
        self._leaving = False
        self.on_signal: Callable[[FrameType], None] = lambda _: None  # A signal is about to raise in that frame.
        with contextlib.ExitStack() as self._cleanup:
            self._collections = FewerCollections()
            self._cleanup.callback(self._collections.end)
            if options.deterministic:
                self._cleanup.enter_context(deterministic_kernels(only_warn=options.deterministic == "warn"))
            self._cleanup.callback(self._stop.signals.restore)
            self._join(options)
            try:
                self._cleanup.callback(console.close)
                self.options = options.agreed(self.group, launch.restarted())
                for observer in observers:
                    observer.configured(options.watched.name, options.watched.maximize)
                self._plan, self._provenance = self.group.from_main(self._claim_folder, "the start")
                wait_until_visible([self.options.folder / lock.NAME])
                self._build(state)
                self._start()
            except BaseException as error:
                self._job.fail(describe(error))
                raise
            self._cleanup = self._cleanup.pop_all()

    def _join(self, options: RunOptions) -> None:
        self._job = job_of(launch.detect(), options.device, *options.stalls)
        self._cleanup.callback(self._job.close)
        self.group = self._job.group
        self.topology = Topology(self._job.device, self.group.rank, self.group.world_size, options.tensor_parallel)
        self.messages = Messages(self._console, is_main=self.group.rank == 0)
        self._job.watch(self._on_failure_elsewhere)

    def _claim_folder(self) -> tuple[ResumePlan, dict[str, Any]]:
        """On rank 0. Returns where the run continues, and this start's provenance."""
        if self.options.trackers:
            from steadyloop.trackers import dispatch

            self._trackers = dispatch.Dispatcher(self.options.trackers, self.messages.say, self.options.folder)
        self._storage = storage = Storage(self.options, self.messages)
        self._cleanup.callback(storage.folder.close)
        self._cleanup.callback(storage.heartbeat.close)
        if self._trackers is not None:
            self._cleanup.callback(self._trackers.close, "failed", wait=False)
        self._cleanup.callback(storage.close_mirror, wait=False)
        self.messages.log = storage.folder.log
        provenance = storage.prepare() | bucket_rule(storage.folder.record)
        return plan_resume(storage.folder, self.options, self.messages.warn), provenance

    def _build(self, state: dict[Any, Any]) -> None:
        options, topology, group, plan = self.options, self.topology, self.group, self._plan
        stop, storage, messages, observers = self._stop, self._storage, self.messages, self._observers
        folder = storage.folder if storage else None
        goal = RestorePoint.open(plan.checkpoint, topology.rank, plan.ending) if plan.checkpoint else None
        require_movable(goal.meta if goal else {}, topology.processes)
        self.seeds = seeds = Seeds(options.seed, options.reseed)
        self.cursor = cursor = Cursor(
            goal.meta["cursor"] if goal else None, may_shrink=bool(plan.changes) or plan.at_fork
        )
        self.replay_log = log = ReplayLog(
            state, goal.rank_state["journal"] if goal else None, with_draws=not options.reseed
        )
        buckets = BucketOrders(self._provenance, goal.rank_state["extras"] if goal else None, cursor)
        self.tracked = tracked = Registry(lambda: cursor.step, buckets, messages.warn_once)
        self.pieces = pieces = Pieces(topology, group, seeds, cursor, tracked, messages)
        self.source = source = BatchSource(topology, group, seeds, cursor, messages, tracked, state, pieces)
        self.recorder = recorder = Recorder(
            cursor,
            messages,
            topology.device,
            LossGuard(options.allow_nonfinite, options.folder),
            folder,
            self._trackers,
        )
        committed = storage.sync_mirror if storage else lambda: None
        writer = CheckpointWriter(options.folder, folder, self._job.saving_group, options.keep, committed)
        conditions = fixed_conditions(self._provenance, topology.device, topology.processes, topology.stride)
        judge = next((observer for observer in observers if isinstance(observer, Judge)), None)
        self._check = check = ResumeCheck(
            folder,
            writer,
            state,
            options.config | options.skips.stored(),
            conditions,
            messages,
            options.require_exact,
            stop.halt,
            judge,
        )
        self.checkpointer = checkpointer = Checkpointer(
            options,
            group,
            cursor,
            log,
            tracked,
            recorder,
            messages,
            writer,
            conditions,
            plan.next_serial,
            check,
            self._job.board,
        )
        self.coordinator = sync = Coordinator(
            group, cursor, stop, recorder, checkpointer, check, pieces, on_cpu=topology.device.type == "cpu"
        )
        self._fast_forward = forward = FastForward(
            plan, goal, group, cursor, log, tracked, checkpointer, messages, pieces, self._arrived
        )
        self.requests = Requests(cursor, tracked, stop, checkpointer, sync, messages, observers)
        self.transitions = Transitions(
            pieces,
            seeds,
            cursor,
            log,
            tracked,
            stop,
            recorder,
            checkpointer,
            sync,
            forward,
            source,
            messages,
            observers,
            TimeLimit(options.time_limit),
            check,
        )
        self.loops = Loops(
            topology,
            cursor,
            log,
            stop,
            recorder,
            sync,
            forward,
            source,
            self.transitions,
            self.requests,
            observers,
            check,
            options.skips,
            self._collections.end,
        )
        self._shutdown = shutdown = Shutdown(
            self._job, cursor, stop, recorder, checkpointer, sync, storage, messages, options, check
        )
        locator = Locator(cursor, writer, recorder.stopwatch, lambda: shutdown.begun)
        beat = storage.heartbeat.post if storage else lambda _: None
        observers += [check, StallMonitor(options.stalls, self._job, stop.signals, locator, messages.stalled, beat)]
        for close in (tracked.close, checkpointer.close, source.close, pieces.close):
            self._cleanup.callback(close)

    def _start(self) -> None:
        folder, thread = self.options.folder, threading.current_thread()
        self._job.follow(self.cursor.has_passed)
        seen = ObservedRun(
            folder,
            self.options.seed,
            self.topology.device,
            self.group,
            self.cursor,
            self.tracked,
            self.messages.warn,
            self.source.indices,
            lambda: self.pieces.deal,
        )
        for observer in self._observers:
            observer.run = seen
            observer.opened()
            self._cleanup.callback(observer.close)
        if not self.cursor.replaying:
            if self._plan.at_fork and self._plan.changes:
                self.messages.say(self._plan.notice)
            self._begin(None)
        prepare, row_step = lambda: self._prepare_reading(thread), self.recorder.row_step
        pending.announce(folder, pending.OpenRun(prepare, row_step, lambda: self.has_own_weights))
        self._cleanup.callback(pending.withdraw, folder)
        self._stop.signals.install()
        self.seeds.apply(self.options.seed)

    def _arrived(self, point: RestorePoint) -> None:
        self.source.weight.follow_flags(self.tracked.buckets)
        if not self.cursor.finished:
            self._begin(point)
        elif self._storage is not None:
            self._storage.confirm_finished(self.cursor.step, point.objects.path)

    def _begin(self, point: RestorePoint | None) -> None:
        """From here on this start writes to the folder."""
        if self._storage is not None:
            self._storage.folder.require_renaming()
        restored = point is not None and point.meta["place"]["after"] != "script"
        resumed = Resumed(point.objects.serial, point.meta, point.rank_state, restored) if point else None
        self._check.begin(resumed, bool(self._plan.changes), self._provenance, self._plan.next_serial)
        if self._storage is not None:
            details = {"device": self.checkpointer.conditions["device"], "world_size": self.topology.processes}
            details |= {**self._provenance, "lost_seconds": self.recorder.stopwatch.resuming}
            rows = self._storage.begin(self.cursor.step, point, self._plan, details)
            self.recorder.start_trackers(self.cursor.step, rows)
            self._storage.start_mirror()
        self._check.record([], [])

    def _prepare_reading(self, owner: threading.Thread) -> int | None:
        if threading.current_thread() is owner and self.topology.processes == 1:  # One rank may read alone.
            self.transitions.after_break()
        self.checkpointer.writer.join()
        return self._fast_forward.newest_visible()

    @property
    def has_own_weights(self) -> bool:
        return not self.cursor.replaying or self._fast_forward.has_own_weights

    @property
    def error(self) -> BaseException | None:
        """What has ended the run, also if the script has caught it."""
        return self._stop.error

    @property
    def was_in_loop(self) -> bool:
        """Whether an exception that has just been raised may have come through one of the run's loops."""
        return self.cursor.in_loop or self.checkpointer.is_holding or self._stop.error is not None

    def take_signals_again(self) -> None:
        self._stop.signals.install()

    def _defer_signal(self, interrupted: FrameType | None) -> bool:
        if self.topology.processes > 1:  # The request travels with the next synchronization.
            return True
        if self.transitions.has_unsaved_work:
            self.coordinator.hurry()
        elif not self._leaving:
            self._stop.halt(exception_for(self._stop.signals.received or signal.SIGINT))
            if interrupted is not None:
                self.on_signal(interrupted)
            return False
        return True

    def _on_failure_elsewhere(self, cause: str) -> None:
        """Runs on the watchdog's or the stall monitor's thread, which then ends the process."""
        self._console.close()
        self._console.say(f"Ending rank {self.group.rank}. {cause}", "error")
        if self._shutdown is not None:
            self._shutdown.record_failure(cause)

    def close(self, error: BaseException | None) -> None:
        assert self._shutdown is not None
        self._leaving = True
        with self._cleanup:
            if (error := error if error is not None else self._stop.caught_interruption()) is not None:
                if is_plain_exit(error) and self.cursor.replaying and not self.cursor.stages:
                    self.messages.warn(f"The script has left before any of the run's loops. {HOW_TO_EVALUATE}")
                dropped = DROPPED_SAVE if self.checkpointer.owed and is_plain_exit(error) else None
                self._shutdown.abort(UsageError(dropped) if dropped else error, resuming=self.loops.resuming)
                if dropped:
                    raise UsageError(dropped) from error
                return
            try:
                self.transitions.finish()
                self._shutdown.finish()
            except BaseException as failure:
                self._shutdown.abort(failure, resuming=self.loops.resuming)
                raise
            number = self._shutdown.pass_on_signal()
        if number:
            raise exception_for(number)
