"""Carry a run's rows to one tracker, in order and without gaps, on a thread of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from steadyloop.errors import FolderError
from steadyloop.folder.history import read_history
from steadyloop.folder.record import identity_of, read_record
from steadyloop.private_random import NETWORK_CLIENTS, keep_off_the_global_generator
from steadyloop.trackers.protocol import DisconnectedError, Row, RunInfo, Tracker, explain
from steadyloop.trackers.sent import SentCount

Say = Callable[[str, Literal["info", "warning", "error"]], None]

QUEUE_ROWS = 10_000
BATCH_ROWS = 1_000
FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 60.0
MAX_WARNINGS = 10
MAX_CONNECTIONS = 5
_SENT = "sent.json"
_CLIENTS = ("tensorboard", "wandb", "mlflow", "databricks", "opentelemetry", "sqlalchemy", *NETWORK_CLIENTS)


def read_to_end(folder: Path) -> tuple[dict[str, Any], int, int]:
    """What `Delivery.start` needs for a run that is over: its record, its last step and its number of rows."""
    record = read_record(folder)
    record["id"] = identity_of(record)
    rows = step = 0
    for row in read_history(folder):
        rows, step = rows + 1, row["step"]
    return record, step, rows


class Delivery:
    """The queue holds only the newest rows. A tracker that is further behind reads the history file."""

    def __init__(self, name: str, tracker: Tracker, say: Say) -> None:
        self.name = name
        self.position = 0
        """The rows that the tracker has."""
        self.total = 0
        self.error: str | None = None
        """Why the latest call failed, if it did."""
        self.progressed = time.monotonic()
        self._tracker, self._say = tracker, say
        self._changed = threading.Condition()
        self._queue: deque[Row] = deque(maxlen=QUEUE_ROWS)
        self._status: str | None = None
        self._abandoned = self._started = self._behind = False
        self._warnings: set[str] = set()
        self._modules = 0
        self._offered = 0  # rows, with those of a call that may have failed half-way
        self._reader: Iterator[Row] = iter(())
        self._read: int | None = None

    def is_complete(self, folder: Path, record: dict[str, Any], rows: int) -> bool:
        """Whether an earlier start has sent this many rows, and closed the tracker."""
        return SentCount(folder / "trackers" / self.name / _SENT, record["id"]).is_confirmed(rows)

    def start(self, folder: Path, record: dict[str, Any], step: int, rows: int) -> None:
        self.total = rows
        self._folder = folder = folder.absolute()
        directory = folder / "trackers" / self.name
        self._sent = SentCount(directory / _SENT, record["id"])
        self.position = min(self._sent.read(), rows)
        self._info = RunInfo(
            id=record["id"],
            folder=folder,
            directory=directory,
            config=record["config"],
            seed=record["seed"],
            starts=record["starts"],
            step=step,
            rows=rows,
            sent=self.position,
            warn=self._warn,
        )
        self.thread = threading.Thread(target=self._work, name=f"steadyloop-{self.name}", daemon=True)
        self.thread.start()

    def push(self, rows: Sequence[Row]) -> None:
        with self._changed:
            overflows = len(self._queue) + len(rows) > QUEUE_ROWS
            self._queue.extend(rows)
            self.total += len(rows)
            self._changed.notify()
        if overflows and not self._behind:
            self._behind = True
            self._warn(f"is more than {QUEUE_ROWS:,} rows behind, and will catch up from the history")

    def end(self, status: str) -> None:
        """Let the thread send what is left, and then close the tracker."""
        with self._changed:
            self._status = status
            self.progressed = time.monotonic()
            self._changed.notify()

    def abandon(self) -> None:
        """Send no more rows: the folder may soon belong to another start."""
        with self._changed:
            self._abandoned = True
            self._changed.notify()

    def _warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < MAX_WARNINGS and not self._abandoned:
            self._warnings.add(text)
            self._say(f"The tracker {self.name} {text}.", "warning")

    def _work(self) -> None:
        for _ in range(MAX_CONNECTIONS):
            try:
                self._deliver()
            except DisconnectedError as error:
                self.error, self._started, self._read = explain(error), False, None
                rows = max(self._info.rows, self._offered)
                self._info = dataclasses.replace(self._info, rows=rows, sent=self.position)
            else:
                return

    def _deliver(self) -> None:
        if self._retry(self._open):
            while self._wait_for_rows() and self._retry(self._sender()):
                pass
        self._reader = iter(())
        with self._changed:
            self._changed.wait_for(lambda: self._status is not None)
        if self._started:
            try:
                self._isolate_random()
                self._tracker.close(self._status or "failed")
            except DisconnectedError:
                raise
            except BaseException as error:
                self.error = self.error or explain(error)
            else:
                if not self._abandoned:
                    with contextlib.suppress(OSError):
                        self._sent.write(self.position)

    def _retry(self, action: Callable[[], None]) -> bool:
        """Repeat until it works. Once the run has ended, there is one more attempt."""
        pause = FIRST_RETRY_SECONDS
        while not self._abandoned:
            last = self._status is not None
            try:
                self._isolate_random()
                action()
            except DisconnectedError:
                raise
            except BaseException as error:  # Some clients call sys.exit.
                first, self.error = self.error is None, explain(error)
                if last:
                    break
                if first:
                    self._warn(f"failed, and will be tried again while training goes on ({self.error})")
                with self._changed:
                    self._changed.wait_for(lambda: self._status is not None, pause)
                pause = min(2 * pause, LAST_RETRY_SECONDS)
            else:
                self.error, self.progressed = None, time.monotonic()
                return True
        return False

    def _isolate_random(self) -> None:
        if self._modules != len(sys.modules):  # Clients import parts of themselves as they go.
            self._modules = len(sys.modules)
            keep_off_the_global_generator(_CLIENTS)

    def _open(self) -> None:
        self._info.directory.mkdir(parents=True, exist_ok=True)
        self._sent.write(self.position, buffered=True)
        held = self._tracker.start(self._info)
        self._started = True
        if type(held) is int:
            self.position = max(0, min(held, self._info.rows))

    def _wait_for_rows(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.position < self.total or self._status is not None)
            return self.position < self.total

    def _sender(self) -> Callable[[], None]:
        """An action that sends the next rows, and the same ones if it is repeated."""
        rows: list[Row] = []
        end = self.position

        def send() -> None:
            nonlocal end
            if not rows:
                rows.extend(self._take())
                end += len(rows)
                self._offered = max(self._offered, end)
            if self.position < end and not self._abandoned:
                self._tracker.log(list(rows))
                self.position = end
            if not self._abandoned:
                self._sent.write(self.position, buffered=True)

        return send

    def _take(self) -> list[Row]:
        with self._changed:
            missing = self.total - len(self._queue) - self.position
            if missing == 0:
                return [self._queue.popleft() for _ in range(min(len(self._queue), BATCH_ROWS))]
        count = min(missing, BATCH_ROWS)
        read, self._read = self._read, None  # After an error, the file is opened again.
        if read is None:
            self._reader, read = read_history(self._folder), 0
        rows = list(itertools.islice(self._reader, self.position - read, self.position - read + count))
        if len(rows) < count:
            raise FolderError(f"The history in {self._folder} has lost some of its {self.total} rows.")
        self._read = self.position + count
        return rows
