"""`Run`: the interface that a training script talks to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NoReturn, TextIO, TypeVar

import torch
from torch import nn

from steadyloop.checks.config_changes import ConfigChanges
from steadyloop.checks.observers import Observer, attached_to
from steadyloop.checks.stalls import StallLimits
from steadyloop.checks.untracked import UntrackedOptimizers
from steadyloop.config.durations import seconds_of
from steadyloop.config.snapshot import snapshot
from steadyloop.data.batches import to_device
from steadyloop.data.cycle import Cycle
from steadyloop.distributed import parallel
from steadyloop.distributed.device import determinism
from steadyloop.distributed.group import Group
from steadyloop.distributed.ranks import check_source
from steadyloop.distributed.wrappers import without_ddp
from steadyloop.errors import ArgumentTypeError, UsageError, whole_number
from steadyloop.folder import redirect
from steadyloop.folder.forking import ForkFrom
from steadyloop.folder.rotation import parse_keep
from steadyloop.folder.skips import Skips
from steadyloop.metrics.evaluation import Evaluator, Score
from steadyloop.metrics.torch_metrics import HOW_TO_LOG, is_metric
from steadyloop.run.batch_source import feed_of
from steadyloop.run.cursor import HOW_TO_EVALUATE, Cursor
from steadyloop.run.iterable import LoopIterable, SizedLoopIterable, loop_iterable
from steadyloop.run.options import RunOptions, SaveInterval, Watched, run_folder
from steadyloop.run.session import Session
from steadyloop.run.started import Started, abandon_started
from steadyloop.run.topology import Topology
from steadyloop.state.accelerators import trackable
from steadyloop.trackers.console import Console
from steadyloop.trackers.messages import Messages

T = TypeVar("T")


class Run:
    """A training run that can be killed at any moment, and continues exactly when the script is started again.

    Use it as a context manager, or between `start()` and `finish()`. It joins the other processes under torchrun or
    srun, picks the device, seeds Python, NumPy and torch, and locks the folder.

    Args:
        folder: Where the history and the checkpoints go. One folder holds one run.
        config: A dict, dataclass, argparse Namespace or OmegaConf node. A resume with other values is refused.
        seed: All randomness of the run follows from it.
        save_every: A number of steps, a duration such as "5min", or None to save only at the ends of loops.
        keep: How many recent checkpoints stay, besides named ones, the best, and the ends of loops. "thinned" also
            keeps older ones, ever more sparsely.
        maximize: A logged name such as "val/acc". The weights at its best value are kept.
        minimize: The same, for a value that should fall.
        patience: End the outermost loop after this many values without an improvement.
        allow_change: Config keys that may differ on resume: dotted names, their parents, or patterns.
        fresh: Move an existing run aside and start over.
        deterministic: Use deterministic kernels, which an exact resume on CUDA needs. An operation that has none
            raises, or with "warn" only warns.
        trackers: "tensorboard", "wandb", "mlflow", or tracker objects. They follow the history, also across a resume.
        mirror: An fsspec URL that gets a copy of the run, and fills the folder when that is empty.
        progress: Show progress and evaluations. Notices are always shown.
        device: By default a GPU if there is one, else the CPU.
        allow_nonfinite: How many steps may log a NaN or infinite loss, for scripts that skip such updates.
        time_limit: A duration such as "3h50m", from the start of the process. Before it is over the run saves, requeues
            its SLURM job, and exits.
        stall_after: After this long with no progress, write the stacks of all ranks and workers to log.txt.
        stall_limit: After this long with no progress, also exit with an error, so that a launcher can restart the job.
        require_exact: Raise `ResumeError` if a resume finds that it is not exact, and leave the run as it was.
        tensor_parallel: How many ranks in a row hold one model. They get the same samples and random numbers.
        keep_every: Take a checkpoint at each multiple of this step, and never rotate it away.
        fork_from: A run's folder and a step at which that has a checkpoint. A new folder begins as its fork.
        skip_steps: Steps and ranges of steps to leave out. They count and use up their batches, but are not yielded.
        reseed: With False, seeding and the order of the data are left to the script and to torch, so that a ported
            script keeps its numbers. It still resumes exactly, but only on the same number of processes.

    >>> model = nn.Linear(2, 1)
    >>> with Run("runs/first", config={"lr": 0.1}, device="cpu", progress=False) as run:
    ...     run.track(model=model)
    ...     for step in run.steps(3):
    ...         run.log(loss=model(torch.randn(4, 2)).square().mean())
    >>> run.step
    3
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        config: Any = None,
        seed: int = 0,
        *,
        save_every: int | str | timedelta | None = "5min",
        keep: int | Literal["thinned"] = 2,
        maximize: str | None = None,
        minimize: str | None = None,
        patience: int | None = None,
        allow_change: Sequence[str] = (),
        fresh: bool = False,
        deterministic: bool | Literal["warn"] = False,
        trackers: Sequence[Any] = (),
        mirror: str | os.PathLike[str] | None = None,
        progress: bool = True,
        device: torch.device | str | int | None = None,
        allow_nonfinite: int = 0,
        time_limit: str | timedelta | None = None,
        stall_after: str | timedelta | None = "10min",
        stall_limit: str | timedelta | None = None,
        require_exact: bool = False,
        tensor_parallel: int = 1,
        keep_every: int | None = None,
        fork_from: tuple[str | os.PathLike[str], int] | None = None,
        skip_steps: Iterable[int | range] = (),
        reseed: bool = True,
    ) -> None:
        options = RunOptions(
            folder=run_folder(folder),
            config=snapshot(config),
            seed=whole_number("seed", seed, 0),
            keep=parse_keep(keep),
            save_every=SaveInterval.parse(save_every, keep_every),
            watched=Watched.parse(maximize, minimize, patience),
            allow_nonfinite=whole_number("allow_nonfinite", allow_nonfinite, 0),
            allow_change=[allow_change] if isinstance(allow_change, str) else list(allow_change or ()),
            fresh=fresh,
            deterministic=determinism(deterministic),
            trackers=trackers,
            mirror=os.fspath(mirror) if isinstance(mirror, os.PathLike) else mirror,
            device=device,
            require_exact=require_exact,
            tensor_parallel=whole_number("tensor_parallel", tensor_parallel, 1),
            time_limit=seconds_of("time_limit", time_limit),
            stalls=StallLimits(seconds_of("stall_after", stall_after), seconds_of("stall_limit", stall_limit)),
            reseed=bool(reseed),
            skips=Skips.parse(skip_steps),
            fork_from=None if fork_from is None else ForkFrom.parse(fork_from),
        )
        self._observers: list[Observer] = [UntrackedOptimizers(), ConfigChanges(config, options.config)]
        self._is_scratch = (root := redirect.scratch()) is not None
        if root is not None:
            from steadyloop.run.scratch import into_scratch

            options, observers = into_scratch(root, options)
            self._observers += observers
        self._state: dict[Any, Any] = {}
        self._entered = False
        self._open: Session | None = None
        self._started: Started | None = None
        # The properties also answer outside the `with` block: from these at first, and then from the session's.
        self._options, self._messages = options, Messages(Console(progress))
        self._cursor, self._group, self._topology = Cursor(), Group(), Topology(torch.device("cpu"))

    def __enter__(self) -> Run:
        if self._entered:
            raise UsageError("A Run can be entered once. Make a new one for the same folder to continue it.")
        self._entered = True
        abandon_started(self.folder)  # by a notebook's cell that is now run again
        observers = [*self._observers, *attached_to(self.folder)]
        self._open = session = Session(self._options, self._messages.console, self._state, observers)
        self._options, self._messages = session.options, session.messages
        self._cursor, self._group, self._topology = session.cursor, session.group, session.topology
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        session, self._open = self._session, None
        session.close(error)

    def start(self) -> Run:
        """Open the run as `with` does, without the indentation: `run = Run(...).start()`. End it with `finish()`.

        An uncaught exception records the run as failed, and any other exit without `finish()` as stopped.

        Returns:
            The run itself.
        """
        self.__enter__()
        self._started = Started(self._session, lambda error: self.__exit__(None, error, None))
        return self

    def finish(self) -> None:
        """End a run that `start()` has opened, and record it as finished. All ranks must call it.

        Inside `finally:` or `except:` it records the exception that is under way instead. A second call does nothing.
        """
        if self._started is None:
            raise UsageError("finish() ends a run that start() has opened. A `with` block ends its run by itself.")
        self._started.finish()

    def start_at(self, step: int | None = None, epoch: int | None = None) -> None:
        """Take over from an older checkpoint, as in `run.start_at(step=old["step"], epoch=old["epoch"] + 1)`.

        Call it before the first loop, which then skips what was done and takes a checkpoint. A resume ignores it.

        Args:
            step: The number of steps that were done.
            epoch: The number of epochs that were done, and so the first that `epochs` yields.
        """
        if self._session.cursor.stages:
            raise UsageError("run.start_at sets where the first loop begins. Call it before that loop.")
        given = {"step": step, "epoch": epoch}.items()
        self._cursor.start_at(*(None if x is None else whole_number(name, x, 0) for name, x in given))

    def _closing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._started is None else self._started.closing()

    def _loop(self, loop: Generator[T, None, None]) -> Iterator[T]:
        return loop if self._started is None else self._started.through(loop)

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r} at step {self.step}>"

    @property
    def _session(self) -> Session:
        if self._open is None and self._started is not None:
            raise UsageError(
                "This run has been closed, by finish() or by a stop such as Ctrl-C. The same command continues a "
                "stopped one. To evaluate it first, use sl.evaluate, which needs no run."
            )
        if self._open is None:
            raise UsageError(
                "This run is not open. Use it inside `with steadyloop.Run(...) as run:`, or after start()."
            )
        return self._open

    @property
    def step(self) -> int:
        """Finished iterations of `batches` and `steps` over the whole run. It does not count optimizer updates."""
        return self._cursor.step

    @property
    def epoch(self) -> int:
        """The number that `epochs` last yielded, or 0."""
        return self._cursor.epoch

    @property
    def batch(self) -> int:
        """The index within the current `batches` or `steps`. Use it, since `enumerate` restarts on a resume."""
        return self._cursor.batch

    @property
    def indices(self) -> list[Any] | None:
        """The dataset indices of this rank's batch. None for a stream, and outside an iteration of `batches`."""
        return None if self._open is None else self._open.source.indices()

    @property
    def is_scratch(self) -> bool:
        """True under `verify`, `replay`, `explain`, `audit` and `fork`. Hold back uploads and the like if it is."""
        return self._is_scratch

    @property
    def replaying(self) -> bool:
        """True while a restarted script skips ahead to the checkpoint's position."""
        return self._cursor.replaying

    @property
    def rank(self) -> int:
        """This process's number among all of the job's, from 0."""
        return self._topology.rank

    @property
    def world_size(self) -> int:
        """The number of processes in the job."""
        return self._topology.processes

    @property
    def is_main(self) -> bool:
        """True on rank 0, and so in a job of one process."""
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        """Where `parallel` puts the model, and `batches` the batches."""
        return self._topology.device

    @property
    def folder(self) -> Path:
        """The run's folder, as an absolute path. Write your own files here: under `is_scratch` it is another."""
        return self._options.folder

    @property
    def state(self) -> dict[Any, Any]:
        """A dict that is saved with each checkpoint, for plain values, arrays and tensors."""
        return self._state

    @state.setter
    def state(self, values: Mapping[Any, Any]) -> None:
        state, values = self.state, dict(values)  # `run.state |= ...` assigns the same dict.
        state.clear()
        state.update(values)

    def print(
        self,
        *values: object,
        sep: str = " ",
        end: str = "\n",
        file: TextIO | None = None,
        flush: bool = False,
    ) -> None:
        """Print on rank 0, above the progress bar, and to log.txt. The arguments are those of Python's `print`."""
        if self.is_main:
            self._messages.console.print(*values, sep=sep, end=end, file=file, flush=flush)
            if file is None and not self.replaying:
                self._messages.log(sep.join(map(str, values)))

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """Run a block on rank 0 before the others, as in `with run.main_first(): download()`. All must enter it."""
        if not self.is_main:
            self._group.exchange(None, "main_first")
        yield
        if self.is_main:
            self._group.exchange(None, "main_first")

    def gather(self, value: T) -> list[T]:
        """All-gather any picklable `value`, as in `sum(run.gather(count))`. All ranks must call it.

        Returns:
            Every rank's value, in rank order, with tensors on the CPU.
        """
        return self._group.exchange(to_device(value, "cpu"), "run.gather")

    def broadcast(self, value: T, source: int = 0) -> T:
        """Send any picklable `value` from rank `source`, as in `name = run.broadcast(name)`. All ranks must call it.

        Returns:
            That rank's value, with tensors on the CPU.
        """
        check_source(source, self.world_size)
        result: T = self._group.broadcast(to_device(value, "cpu"), f"run.broadcast from rank {source}", source)
        return result

    def parallel(self, model: nn.Module, *, shard: bool | type | Sequence[type] = False, **options: Any) -> nn.Module:
        """Prepare a model for this job, as in `model = run.parallel(Net())`. All ranks must call it.

        Args:
            model: Any module. One that is to be sharded may be on the meta device.
            shard: Use FSDP2 instead of DDP. True shards each member of a ModuleList or Sequential by itself, and
                classes name the blocks to shard.
            **options: For `DistributedDataParallel` or `fully_shard`. One process ignores these, and `shard`.

        Returns:
            The model on `device`, under DDP or FSDP2 when there are several processes.
        """
        weight = self._session.source.weight
        if self.world_size == 1:
            on_meta = shard and any(parameter.is_meta for parameter in model.parameters())
            return model.to_empty(device=self.device) if on_meta else model.to(self.device)
        if shard:
            model = parallel.shard(model, self.device, shard, options)
        else:
            model = parallel.replicate(without_ddp(model), self.device, options, self._session.tracked.buckets)
        weight.cover(model)
        return model

    def track(self, **objects: Any) -> None:
        """Save objects with each checkpoint and restore them in place, as in `run.track(model=model, opt=opt)`.

        Args:
            **objects: By name, anything with `state_dict` and `load_state_dict`, tensors, arrays and random
                generators. Tracking a name again replaces it.
        """
        session, cursor, topology = self._session, self._cursor, self._topology
        session.checkpointer.best.forget_if_unsaved()
        for name, value in objects.items():
            if isinstance(value, Cycle):
                value.attach(session.seeds.cycle(name), self.device, topology.share, topology.shares)
            session.tracked.track(
                name, trackable(value), (len(cursor.stages) - 1, cursor.epoch) if cursor.in_epochs else None
            )
        session.pieces.adopt()

    def epochs(self, n: int) -> SizedLoopIterable[int]:
        """Loop over `n` epochs, as in `for epoch in run.epochs(10):`.

        Returns:
            The numbers 0 to `n` - 1, or after a resume those that are left.
        """
        count = whole_number("The number of epochs", n, 0)
        return SizedLoopIterable(lambda: self._loop(self._session.loops.epochs(count)), count)

    def batches(self, loader: Any, steps: int | None = None) -> LoopIterable[Any]:
        """Loop over batches, as in `for x, y in run.batches(loader):`. Each iteration is one step.

        Args:
            loader: A `Loader`, or torch's `DataLoader`.
            steps: Yield this many batches, over as many passes as that takes. By default, one pass.

        Returns:
            This rank's batches, on `device`. After a resume, those that are left.
        """
        count = None if steps is None else whole_number("steps", steps, 0)
        length = feed_of(loader, count, self._topology, self._options.reseed).length
        return loop_iterable(lambda: self._loop(self._session.loops.batches(loader, count)), length)

    def steps(self, n: int | None = None) -> LoopIterable[int]:
        """Loop over `n` steps, or without end, as in `for i in run.steps(1000):`, drawing your own batches.

        Returns:
            The numbers 0 to `n` - 1, or after a resume those that are left.
        """
        count = None if n is None else whole_number("The number of steps", n, 0)
        return loop_iterable(lambda: self._loop(self._session.loops.steps(count)), count)

    def log(self, values: Mapping[str, Any] | None = None, /, *refused: NoReturn, **named: Any) -> None:
        """Add metrics to this step's row of the history, as in `run.log(loss=loss)`. It never waits for the GPU.

        Args:
            values: Numbers, one-element tensors, `Mean`s, media, and dicts of these, by name. A name that is given
                twice in a step, or by several ranks, is averaged.
            *refused: Nothing. `run.log("loss", loss)` is an error that shows the right form.
            **named: The same as `values`.
        """
        if refused:
            raise ArgumentTypeError(
                "log takes names and values, as in run.log(loss=loss) or run.log({'train/loss': loss}), but got "
                f"{len(refused) + 1} arguments with no name. It adds the step by itself."
            )
        session = self._open or self._session
        if self._cursor.goal is not None:
            return
        rows, counts = session.recorder.rows, session.source.weight.value != 0  # A stand-in batch does not count.
        for given in (named,) if values is None else (values, named):
            if type(given) is not dict and not isinstance(given, Mapping):
                raise UsageError(
                    f"log takes names and values, as in run.log(loss=loss), not a {type(given).__name__}."
                    + (f" {HOW_TO_LOG}" if is_metric(given) else "")
                )
            if counts:
                rows.add(given)
            if self._options.watched.name in rows.open or not counts:
                with self._closing():
                    session.requests.logged(given, counts)

    def mean(self, name: str) -> float:
        """Average the logged `name`, as in `plateau.step(run.mean("loss"))`. All ranks must call it.

        Returns:
            The mean over this epoch so far, across restarts. Without epochs it covers the latest outermost loop.
                Each step counts once, or by its count for a `Mean`.
        """
        session, call = self._session, f"run.mean({name!r})"
        rows = session.recorder.rows

        def compute(_: int) -> float:
            return rows.mean(name, session.coordinator.sync(call, rows.peek(name)).get(name))

        return session.replay_log.result(call, compute, replaying=self.replaying)

    def evaluate(
        self, model: Any, loader: Any, score: Score, name: str = "val", steps: int | None = None
    ) -> dict[str, float]:
        """Run a validation pass and log its metrics, as in `run.evaluate(model, valid, score)`. All ranks must call it.

        Args:
            model: It runs in eval mode without gradients. It is left as it was, and so are the random
                generators, except under `reseed=False`.
            loader: A `Loader`, or torch's `DataLoader`. Each sample counts once, at any process count.
            score: `score(model, batch)` returns a dict of 0-d tensors (the batch's mean, weighted by its size), 1-d
                tensors (a value per sample), `Mean`s, or torchmetrics objects, which are computed once and reset.
            name: The prefix of the logged names, as in `val/acc`.
            steps: End the pass after this many batches.

        Returns:
            The mean of each metric, without the prefix.
        """

        def named(results: dict[str, float]) -> dict[str, float]:
            return {f"{name}/{key}" if name else key: value for key, value in results.items()}

        def compute(evaluator: Evaluator, repeat: int) -> dict[str, float]:
            results = evaluator.means(model, loader, score, steps)
            if self.replaying and repeat:
                self._messages.warn_once(
                    f"The script has gained an evaluation named {name!r} beside another of that name. They get the "
                    "recorded results in order, so one may now have the other's. Give the new one a name of its own."
                )
            elif self.replaying:
                self._session.recorder.keep_evaluation(named(results), self._session.has_own_weights)
            return results

        results = self._evaluate(f"run.evaluate({name!r})", compute)
        if not self.replaying:
            logged = named(results)
            self._session.recorder.note_evaluation(logged)
            self.log(logged)
            best = self._session.checkpointer.best
            if best.name and best.name.startswith(f"{name}/") and not best.seen:
                self._messages.say_once(
                    f"The run watches {best.name!r}, but this evaluation logs {list(logged)}.", "warning"
                )
        return results

    def predict(self, model: Any, loader: Any, fn: Callable[[Any, Any], Any]) -> Any:
        """Collect outputs, as in `run.predict(model, test, lambda m, batch: m(batch[0]))`. All ranks must call it.

        Args:
            model: It runs in eval mode without gradients.
            loader: A `Loader`, or torch's `DataLoader`.
            fn: `fn(model, batch)` returns a tensor, an array or a list with an entry per sample, or a tuple or dict
                of these.

        Returns:
            The outputs for all samples in dataset order, on the CPU.
        """
        return self._evaluate("run.predict", lambda it, _: it.outputs(model, loader, fn))

    def _evaluate(self, call: str, use: Callable[[Evaluator, int], T]) -> T:
        session = self._session
        with self._closing():
            session.transitions.after_break()

        def compute(repeat: int) -> T:
            if self.replaying and not self._cursor.stages:
                self._messages.warn_once(f"{call} sees the weights as the script has built them. {HOW_TO_EVALUATE}")
            key = session.seeds.evaluation(call, self._cursor.segment, self.step, repeat)
            with session.recorder.stopwatch.timing("evaluation"):
                evaluator = Evaluator(
                    self._group,
                    self.device,
                    key,
                    self._topology.stride,
                    self._options.reseed,
                    session.pieces.count,
                    session.pieces.generators,
                )
                return use(evaluator, repeat)

        return session.replay_log.drawn_result(call, compute, replaying=self.replaying)

    def save(self, name: str | None = None) -> None:
        """Take a checkpoint at the end of this iteration, as in `run.save("warm")`. All ranks must call it.

        Args:
            name: Keeps the checkpoint from being rotated away, and lets `load` find it.
        """
        if name is not None and (not isinstance(name, str) or name in ("", "last", "best")):
            raise UsageError(f"{name!r} cannot name a checkpoint. Pass text other than 'last' and 'best', or nothing.")
        session = self._session
        if not self.replaying:
            with self._closing():
                session.transitions.after_break()
            session.requests.save(name)

    def stop(self) -> None:
        """Stop early: end the outermost loop, on all ranks, after this iteration. The epoch's other lines still run.

        If only some ranks call it, the loop ends within about a second, at a step that depends on the clock.
        """
        coordinator = self._session.coordinator
        if self.replaying:
            return
        if self._cursor.in_loop:
            coordinator.ask_to_end_loop()
        else:
            self._messages.warn("run.stop() was called outside the run's loops, where it has nothing to end.")

    def pause(self) -> None:
        """Save and exit with status 0 as this iteration ends, as in `if Path("pause").exists(): run.pause()`.

        The same command continues the run, and no SLURM job is requeued. Between two loops it exits before the next.
        If only some ranks call it, all exit within about a second.
        """
        session = self._session
        if self._options.pauses and not self.replaying:
            session.transitions.pause()
