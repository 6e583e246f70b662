"""Call `train` for one trial on all ranks, pass its watched value to the pruner, and judge how it ended."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from steadyloop import errors
from steadyloop.checks.observers import Observer, Pruned, Request, observing
from steadyloop.distributed.job import Job, describe
from steadyloop.distributed.signals import exception_for
from steadyloop.errors import SteadyloopError, UsageError
from steadyloop.folder.history import read_history
from steadyloop.folder.log_file import log_path
from steadyloop.folder.record import read_record
from steadyloop.run.started import abandon_started
from steadyloop.trackers.console import Console
from steadyloop.tuning.board import Board
from steadyloop.tuning.summary import Trial

Train = Callable[[dict[str, Any], Path], object]

LONE_FAILURE_SECONDS = 30.0
# These say nothing about a trial's parameters, and would use up the rest of the trials in the same way.
_NOT_THE_TRIALS = (
    errors.CheckpointError,
    errors.FolderError,
    errors.MissingExtraError,
    errors.RankError,
    errors.ResumeError,
)


class Attempt(Observer):
    """One call of `train`, and the observer of its Run. Only rank 0 has a board."""

    def __init__(self, trial: Trial, board: Board | None, job: Job, console: Console) -> None:
        self.raised = False  # whether `train` failed for another reason than a NaN
        self._trial, self._board, self._job, self._console = trial, board, job, console
        self._watched: tuple[str, bool] | None = None
        self._values: dict[int, float] = {}
        self._pruned = False
        self._fatal: SteadyloopError | None = None  # ends this worker, and leaves the trial to be continued

    def configured(self, watched: str | None, maximize: bool) -> None:
        with self._own_failures():
            if watched is None:
                raise UsageError(
                    f"The Run of trial {self._trial.number} watches nothing, so trials cannot be compared. Pass it a "
                    "logged name, as in Run(folder, maximize='val/acc') or Run(folder, minimize='val/loss')."
                )
            self._watched = watched, maximize
            if self._board is not None:
                self._values = self._board.watch(self._trial.number, watched, maximize)

    def watched_value(self, index: int, value: float) -> Request | None:
        pruned = self.run.group.from_main(lambda: self._report(index, value), "the sweep's verdict")
        return Request.PRUNE if pruned else None

    def _report(self, index: int, value: float) -> bool:
        assert self._board is not None
        while self._values and next(reversed(self._values)) >= index:  # from steps that a kill has undone
            self._values.popitem()
        self._values[index] = value
        with self._own_failures():
            self._pruned = self._board.report(self._trial.number, index, value)
        return self._pruned

    @contextlib.contextmanager
    def _own_failures(self) -> Iterator[None]:
        """These pass through `train`, and must not be taken for its own."""
        try:
            yield
        except SteadyloopError as error:
            self._fatal = error
            raise
        except Exception as error:
            self._fatal = SteadyloopError(
                f"Optuna's storage or pruner failed: {error!r}. Once that is mended, the same command continues."
            )
            raise self._fatal from error

    def call(self, train: Train, params: dict[str, Any]) -> str | None:
        """Train, and return the first rank's error if there was one. All ranks must call it."""
        failure = None
        try:
            with observing(self._trial.folder, self):
                try:
                    train(params, self._trial.folder)
                finally:
                    abandon_started(self._trial.folder, sys.exc_info()[1])
        except Pruned:
            pass
        except _NOT_THE_TRIALS as error:
            self._fatal = self._fatal or error
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"[:2000]
            self.raised = not isinstance(error, FloatingPointError)
            # Our own errors name their cause, which the record of the trial shows.
            if self.raised and self._fatal is None and not isinstance(error, SteadyloopError):
                self._console.say(describe(error), "error")
        with self._ending_if_alone(str(self._fatal) if self._fatal else failure):
            outcomes = self._job.group.exchange((self._fatal, failure), "the end of a trial")
        if fatal := self._fatal or next((fatal for fatal, _ in outcomes if fatal), None):
            raise fatal
        return next((failure for _, failure in outcomes if failure), None)

    @contextlib.contextmanager
    def _ending_if_alone(self, failure: str | None) -> Iterator[None]:
        """After a failure outside the Run, the other ranks may be waiting for this one to open it."""
        if failure is None or self._job.group.world_size == 1:
            yield
            return

        def end() -> None:
            self._job.fail(failure)
            self._console.say(f"Ending, since trial {self._trial.number} failed on some ranks only: {failure}", "error")
            os._exit(1)  # The main thread cannot be interrupted inside a collective.

        timer = threading.Timer(LONE_FAILURE_SECONDS, end)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def verdict(self, failure: str | None) -> tuple[str, float | None, str | None]:
        """The trial's state, value and error, on rank 0."""
        folder = self._trial.folder
        if failure is not None:
            return "failed", None, failure
        if self._watched is None:
            raise UsageError(
                f"train(params, folder) returned without opening a Run on {folder}. Open it on the folder that train "
                "is given, in this process: `with sl.Run(folder, params, maximize='val/acc') as run:`."
            )
        status, (name, maximize) = read_record(folder)["status"], self._watched
        if status == "failed":
            return "failed", None, f"Its Run failed, and train caught the error. See {log_path(folder)}."
        if status != "finished" and not self._pruned:  # train has caught the signal's exception.
            raise exception_for(signal.SIGINT)
        values = list(self._values.values())
        if 0 not in self._values:  # The storage is not the one that the trial began with.
            values += [row[name] for row in read_history(folder) if name in row]
        if not values:
            self.raised = True
            return "failed", None, f"Its Run watches {name!r}, but never logged that. See {log_path(folder)}."
        if not (finite := [value for value in values if math.isfinite(value)]):
            return "failed", None, f"{name!r} was NaN or infinite each time."
        return "pruned" if self._pruned else "finished", float(max(finite) if maximize else min(finite)), None
