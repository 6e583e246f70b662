"""The generators behind `epochs`, `batches` and `steps`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from steadyloop.checks.observers import Observer
from steadyloop.checks.resume_check import ResumeCheck
from steadyloop.data.counting import handed
from steadyloop.data.plan import Item
from steadyloop.data.transfer import transfer_to
from steadyloop.data.workers import unchanged
from steadyloop.errors import UsageError
from steadyloop.folder.skips import Skips
from steadyloop.randomness import reset_rnn_dropout
from steadyloop.run.batch_source import BatchSource
from steadyloop.run.coordinator import Coordinator
from steadyloop.run.cursor import Cursor, Loop
from steadyloop.run.fast_forward import FastForward
from steadyloop.run.iterable import note_start
from steadyloop.run.recorder import Recorder
from steadyloop.run.replay_log import ReplayLog
from steadyloop.run.requests import Requests
from steadyloop.run.stopping import StopState
from steadyloop.run.topology import Topology
from steadyloop.run.transitions import Transitions


class Loops:
    """Iteration alone. Whatever is not needed at every step is left to `transitions`."""

    def __init__(
        self,
        topology: Topology,
        cursor: Cursor,
        replay_log: ReplayLog,
        stop: StopState,
        recorder: Recorder,
        coordinator: Coordinator,
        fast_forward: FastForward,
        source: BatchSource,
        transitions: Transitions,
        requests: Requests,
        observers: Sequence[Observer],
        check: ResumeCheck,
        skips: Skips,
        end_set_up: Callable[[], None],
    ) -> None:
        self._skips, self._end_set_up = skips, end_set_up
        self.resuming = cursor.replaying  # until the first iteration that is not a replay
        self._topology, self._cursor, self._replay_log, self._stop = topology, cursor, replay_log, stop
        self._recorder, self._coordinator, self._fast_forward = recorder, coordinator, fast_forward
        self._source, self._transitions, self._requests, self._check = source, transitions, requests, check
        self._step_observers = [observer for observer in observers if observer.watches_steps]

    def epochs(self, count: int) -> Generator[int, None, None]:
        loop = self._transitions.open("epochs", count)
        if loop is None:
            return
        note_start(loop, count)
        with self._running(loop):
            while loop.done < count:
                epoch = self._transitions.begin_epoch(loop)
                self.resuming = self.resuming and self._cursor.replaying
                yield epoch
                _require_open(loop)
                self._transitions.end_epoch(loop)
                if loop.done < count and not self._transitions.between_iterations(loop):
                    break

    def steps(self, count: int | None) -> Generator[int, None, None]:
        loop = self._transitions.open("steps", count)
        if loop is not None:
            indices = itertools.count(loop.done) if count is None else range(loop.done, count)
            yield from self._iterate(loop, self._source.steps(indices), math.inf if count is None else count)

    def batches(self, given: Any, steps: int | None) -> Generator[Any, None, None]:
        loop = self._transitions.open("batches", steps, self._source.signature(given, steps))
        if loop is not None:
            yield from self._iterate(loop, *self._source.open(loop, given, self._fast_forward.feed_state))

    def _iterate(self, loop: Loop, items: Iterator[Item], length: float) -> Generator[Any, None, None]:
        """The hot path. `length` is how many items are sure to come."""
        cursor, replay_log, recorder, coordinator = self._cursor, self._replay_log, self._recorder, self._coordinator
        rows, stopwatch, observers, clock = recorder.rows, recorder.stopwatch, self._step_observers, time.monotonic
        is_data, in_place, move = loop.kind == "batches", self._source.is_on_device, transfer_to(self._topology.device)
        check, between, upcoming = self._check, self._transitions.between_iterations, lambda: next(items)[0]
        recorder.batches = int(length) if 0 < length < math.inf else None
        note_start(loop, length)
        with self._running(loop):
            if self._stop.ending_loop:
                return
            pending, ended, skip_at = False, clock(), self._skips.next_after(cursor.step) - 1
            replay_log.begin_iteration()
            for read, size, total in items:
                item = read
                if is_data:
                    stopwatch.data += clock() - ended  # Before the copy, which may wait for the last step's kernels.
                    recorder.samples += total
                    handed.size = size
                    if not in_place:
                        item = move(item)
                if pending and not between(loop, functools.partial(unchanged, read) if is_data else None):
                    return
                if (probing := cursor.step >= check.at_step) and is_data:
                    check.batch(read)
                if replay_log.calls:
                    replay_log.begin_iteration()
                self.resuming = pending = False
                cursor.begin(loop)
                reset_rnn_dropout()
                if observers:
                    for observer in observers:
                        self._requests.grant(observer, observer.before_step(item))
                if cursor.step < skip_at:
                    yield item
                else:
                    self._transitions.skip_step()
                    skip_at = self._skips.next_after(cursor.step + 1) - 1
                if loop.ending is not None:
                    _require_open(loop)
                if observers:
                    for observer in observers:
                        self._requests.grant(observer, observer.after_step(loop.path))
                if probing:
                    check.state()
                cursor.advance(loop)
                rows.end_row(cursor.step, cursor.epoch)
                if probing:
                    self._transitions.after_probed_step()
                ended = clock()
                if cursor.step >= coordinator.at_step or ended >= coordinator.at_time:
                    # The loop's end follows the last batch at once, so where this may be the last, wait and see.
                    pending = loop.done >= length
                    if pending:
                        self._source.before_reading_ahead()
                    elif not between(loop, upcoming if is_data else None):
                        return
                    ended = clock()

    @contextlib.contextmanager
    def _running(self, loop: Loop) -> Iterator[None]:
        """Close a loop in the way that its generator ends."""
        stop = self._stop
        self._end_set_up()
        try:
            yield
        except BaseException as error:
            # A break, or an exception in the loop's body or its data: nothing is saved or communicated here.
            if loop.ending is None and not stop.halted:
                if loop.running and loop.kind != "epochs" and not self._recorder.rows.open:
                    stop.left_step(self._cursor.step + 1)
                try:
                    self._transitions.close(loop, "early")
                except Exception as failure:
                    stop.halt(failure)
            if not isinstance(error, GeneratorExit) or stop.error is not None:
                self._source.close()
            raise
        self._transitions.end(loop)


def _require_open(loop: Loop) -> None:
    if loop.ending is not None:
        raise UsageError(
            f"{loop} was closed when the next loop opened, and cannot go on. Only run.epochs may hold other "
            "loops. To draw from a second loader inside a loop, make `extra = loader.cycle()`, track it, and "
            "call next(extra)."
        )
