"""Tell readers which step a live run has reached, whether or not it logs anything."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from steadyloop.errors import FolderError
from steadyloop.folder import lock

SECONDS = 1.0  # between two writes, at least


class Pace(NamedTuple):
    """How far the present outermost loop has got. What an endless loop cannot say is None."""

    progress: str  # such as "epoch 3/10"
    fraction: float | None
    seconds_left: float | None


class Beat(NamedTuple):
    """The times are Unix times."""

    step: int
    reached: float  # when that step ended, or when this start began
    stalled_at: float  # unless a later beat comes first. So a process that can no longer write shows as stalled too.
    pace: Pace | None = None  # `Heartbeat` adds it.


class Heartbeat:
    """Writes on a thread of its own, so that a file system that hangs holds up nobody."""

    def __init__(self, held: lock.FolderLock, pace: Callable[[], Pace | None] = lambda: None) -> None:
        self._lock, self._pace = held, pace
        self._beat = Beat(0, 0.0, 0.0)
        self._posted, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._run, name="steadyloop-heartbeat", daemon=True).start()

    def post(self, beat: Beat) -> None:
        self._beat = beat
        self._posted.set()

    def _run(self) -> None:
        while self._posted.wait() and not self._closed.is_set():
            self._posted.clear()
            with contextlib.suppress(OSError, FolderError):  # The next save reports either.
                self._lock.publish(json.dumps(self._beat._replace(pace=self._pace())).encode())
            self._closed.wait(SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._posted.set()


def read_beat(folder: Path) -> Beat | None:
    """The latest of the process that holds the folder, or held it last."""
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        step, reached, stalled_at, *rest = json.loads(lock.published(folder))
        if type(step) is int and step >= 0 and 0 < reached < 2**35:
            return Beat(step, reached, float(stalled_at), _pace_in(*rest))
    return None


def _pace_in(stored: Any = None) -> Pace | None:
    if stored is None:
        return None
    progress, fraction, left = stored
    fraction, left = (x if x is not None and 0 <= x <= most else None for x, most in ((fraction, 1), (left, 2**35)))
    return Pace(str(progress), fraction, left)
