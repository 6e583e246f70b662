"""`sweep`: be one of the workers that train a folder's trials."""

from __future__ import annotations

import contextlib
import inspect
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyloop.distributed import launch, ranks, slurm
from steadyloop.distributed.job import Job, describe, job_of
from steadyloop.distributed.signals import Signals
from steadyloop.errors import SteadyloopError, Stopped, UsageError, import_extra, whole_number
from steadyloop.folder import redirect
from steadyloop.trackers.console import Console
from steadyloop.tuning.attempt import Attempt, Train
from steadyloop.tuning.board import Board
from steadyloop.tuning.space import Space
from steadyloop.tuning.summary import Sweep, Trial, show

EARLY_FAILURES = 5
POLL_SECONDS = 1.0


def sweep(
    train: Train,
    space: Mapping[str, Any],
    folder: str | os.PathLike[str],
    trials: int,
    *,
    sampler: Any = "tpe",
    pruner: Any = "median",
    storage: Any = None,
    seed: int = 0,
    tries: int = 3,
    wait: bool = False,
    progress: bool = True,
) -> Sweep:
    """Run a hyperparameter search, with a run folder for each trial, and return the ranked trials.

    More workers join by making the same call. A trial whose worker was killed resumes from its checkpoint. Under
    torchrun or srun every rank must call this, and together they are one worker.

    Args:
        train: `train(params, folder)` opens a `Run` on that folder, with `maximize` or `minimize` naming the metric.
            The trial's value is the best that it logs.
        space: The search space by name: a list of choices, a range `(low, high)`, `log_range`, `powers_of_two`, a
            fixed value, or a dict of these. A range between two ints yields ints.
        folder: Holds the trials' folders, sweep.json and best.yaml. All workers must share it.
        trials: The total number of trials, failed ones included. Raise it to continue a sweep.
        sampler: "tpe", "random" or an Optuna sampler.
        pruner: "median", "halving", None or an Optuna pruner.
        storage: An Optuna storage or its URL. By default Optuna's `JournalStorage`, in the folder.
        seed: Seeds the sampler. It does not seed the trials' Runs.
        tries: Mark a trial as failed once its worker has died this often in a row with no new checkpoint.
        wait: Wait for other workers' trials too, and take over those whose worker dies.
        progress: Announce each trial, and print the table at the end.

    >>> from steadyloop import Run
    >>> def train(params, folder):
    ...     with Run(folder, params, minimize="loss", progress=False) as run:
    ...         run.log(loss=params["x"] ** 2)
    >>> sweep(train, {"x": [1, 2]}, "runs/squares", trials=2, progress=False).best.params
    {'x': 1}
    """
    _check_train(train)
    if redirect.scratch() is not None:
        raise UsageError("verify cannot check a sweep. Give it a script that calls the train function once.")
    if not isinstance(folder, (str, os.PathLike)):
        raise UsageError(f"folder is {folder!r}. Pass a path such as 'runs/sweep'.")
    checked, path = Space(space), Path(folder).expanduser().absolute()
    trials, tries = whole_number("trials", trials, 1), whole_number("tries", tries, 1)
    import_extra("optuna", "sweep")
    from steadyloop.tuning.study import Study

    study = Study(checked, storage=storage, sampler=sampler, pruner=pruner, seed=whole_number("seed", seed, 0))
    console = Console(progress)
    board = Board(path, checked, study, tries, lambda text: console.say(text, "warning"))
    with _joined(console) as job, _stoppable(job, board, console):
        worker = _Worker(job, board, console, progress)
        job.group.from_main(lambda: board.join(trials), "the start of the sweep")
        while True:
            while trial := job.group.from_main(board.claim, "the next trial"):
                worker.run(train, checked.arguments(trial.params), trial)
            result = job.group.from_main(board.result, "the end of the sweep")
            if result.done or not wait:
                worker.conclude(result)
                return result
            time.sleep(POLL_SECONDS)


class _Worker:
    def __init__(self, job: Job, board: Board, console: Console, progress: bool) -> None:
        self._job, self._board, self._console = job, board, console
        self._speaks = progress and job.group.rank == 0
        self._failures = 0

    def run(self, train: Train, params: dict[str, Any], trial: Trial) -> None:
        settings = "  ".join(f"{name}={show(value)}" for name, value in trial.params.items())
        self._say(f"Trial {trial.number} {'continues' if trial.folder.exists() else 'starts'}: {settings}")
        attempt = Attempt(trial, self._board if self._job.group.rank == 0 else None, self._job, self._console)
        failure = attempt.call(train, params)
        self._job.group.from_main(lambda: self._record(trial.number, attempt, failure), "the record of a trial")

    def _record(self, number: int, attempt: Attempt, failure: str | None) -> None:
        state, value, error = attempt.verdict(failure)
        now = self._board.end(number, state, value, error)
        if error is None:
            self._say(f"Trial {number} {state} with {now.watched} {value:.6g}.")
            return
        self._console.say(f"Trial {number} failed. {error}", "warning")
        self._failures += attempt.raised
        if self._failures >= EARLY_FAILURES and now.best is None and len(now.trials) < now.target:
            raise UsageError(
                f"{self._failures} trials failed and none has succeeded, which points to the script rather than the "
                f"parameters. The last: {error}\nThe same command goes on with the remaining trials."
            )

    def conclude(self, result: Sweep) -> None:
        if self._speaks:
            self._console.print(result)
        if not result.done:
            left = sum(not trial.ended for trial in result.trials)
            self._say(f"Other workers still have {left} of the trials. If one dies, the same command continues it.")
        if result.best is not None:
            self._say(f"The best is trial {result.best.number}. Its config is in {result.best_config}")

    def _say(self, text: str) -> None:
        if self._speaks:
            self._console.say(text)


def _check_train(train: Train) -> None:
    try:
        inspect.signature(train).bind({}, Path())
    except TypeError as error:
        raise UsageError(
            f"train must be a function of (params, folder), which {train!r:.80} is not: {error}."
        ) from None
    except ValueError:  # Compiled functions may have no signature to check.
        pass


@contextlib.contextmanager
def _joined(console: Console) -> Iterator[Job]:
    """One process group for the whole sweep, which the trials' Runs find open and leave open."""
    launched = None if ranks.is_initialized() else launch.detect()
    # A group that the script has opened comes with its own choice of device.
    job = job_of(launched, None if launched else "cpu")
    job.watch(lambda cause: console.say(f"Ending rank {job.group.rank}. {cause}", "error"))
    try:
        yield job
    except BaseException as error:
        job.fail(describe(error))
        raise
    finally:
        job.close()


@contextlib.contextmanager
def _stoppable(job: Job, board: Board, console: Console) -> Iterator[None]:
    """Leave the trial to the next worker on a signal or an error of ours. An open Run has handlers of its own."""
    signals = Signals(defer=lambda _: False)
    signals.install()
    try:
        yield
    except (KeyboardInterrupt, Stopped, SteadyloopError):
        with contextlib.suppress(SteadyloopError):
            board.give_back()
        if job.group.rank == 0:
            slurm.requeue_after(signals.received, console.say)
        raise
    finally:
        board.release()
        signals.restore()
