"""What a run tells the console about its progress, and the rates and averages that follow from it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

SMOOTHING_STEPS = 20
RATE_SECONDS = 10.0


@dataclass(frozen=True)
class Progress:
    """Where a run stands."""

    step: int
    """Steps finished in the whole run."""
    epoch: int | None = None
    """Counted from 0. None outside a loop over epochs."""
    epochs: int | None = None
    batch: int = 0
    """Batches finished in the current loop over batches."""
    batches: int | None = None
    fraction: float | None = None
    """How much of the outermost loop is done, also by earlier processes. None if unknown."""
    samples: int = 0
    """Samples seen by this process."""
    data_seconds: float = 0.0
    """Time that this process has waited for data."""
    rows: Sequence[Mapping[str, float]] = ()
    """The logged values of each step since the last update."""
    peak_memory: int | None = None
    """Bytes on the accelerator. None without one."""


@dataclass(frozen=True)
class ProgressStats:
    """The figures to show at one moment. None stands for not known yet."""

    progress: Progress
    values: Mapping[str, float]
    elapsed: float
    remaining: float | None
    samples_per_second: float | None
    steps_per_second: float | None
    data_share: float | None
    peak_memory: int | None


class _Update(NamedTuple):
    time: float
    step: int
    samples: int
    data_seconds: float
    fraction: float | None


class ProgressMeter:
    """Follows one outermost loop. It measures from its first update, so a resume does not count as speed."""

    def __init__(self, progress: Progress, now: float) -> None:
        self._updates: deque[_Update] = deque()
        self._rows: deque[Mapping[str, float]] = deque(maxlen=SMOOTHING_STEPS)
        self._latest: dict[str, float] = {}
        self._hidden = {"step", "epoch", "time"}
        self.add(progress, now)
        self._first = self._updates[0]

    def add(self, progress: Progress, now: float) -> None:
        self._progress = progress
        self._updates.append(_Update(now, progress.step, progress.samples, progress.data_seconds, progress.fraction))
        while len(self._updates) > 2 and now - self._updates[1].time >= RATE_SECONDS:
            self._updates.popleft()
        for row in progress.rows:
            self._latest.update(row)
        self._rows.extend(dict(row) for row in progress.rows[-SMOOTHING_STEPS:])

    def hide(self, names: Iterable[str]) -> None:
        self._hidden.update(names)

    def read(self, *, whole_loop: bool = False) -> ProgressStats:
        """Give recent rates and smoothed values, or the rates of the whole loop and its last values."""
        start, end = self._first if whole_loop else self._updates[0], self._updates[-1]
        seconds = end.time - start.time
        moved = seconds > 0 and end.step > start.step
        samples = end.samples - start.samples
        return ProgressStats(
            progress=self._progress,
            values=self._values(smooth=not whole_loop),
            elapsed=end.time - self._first.time,
            remaining=self._remaining(),
            samples_per_second=samples / seconds if moved and samples > 0 else None,
            steps_per_second=(end.step - start.step) / seconds if moved else None,
            data_share=min(1.0, (end.data_seconds - start.data_seconds) / seconds) if moved and samples else None,
            peak_memory=_peak_rss() if self._progress.peak_memory is None else self._progress.peak_memory,
        )

    def _remaining(self) -> float | None:
        first, last = self._first, self._updates[-1]
        # The fraction may become known late, as when the first epoch reveals a stream's length.
        start = first if first.fraction is not None else next((m for m in self._updates if m.fraction), last)
        if start.fraction is None or last.fraction is None or last.fraction <= start.fraction:
            return None
        return max(0.0, 1 - last.fraction) * (last.time - start.time) / (last.fraction - start.fraction)

    def _values(self, *, smooth: bool) -> dict[str, float]:
        values = {}
        for name, latest in self._latest.items():
            if name not in self._hidden and isinstance(latest, int | float):
                recent = [value for row in self._rows if isinstance(value := row.get(name), int | float)]
                # What is logged now and then, such as a validation score, is shown as it was.
                values[name] = sum(recent) / len(recent) if smooth and 2 * len(recent) > len(self._rows) else latest
        return values


def _peak_rss() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
