"""Place readings on a regular grid of times, and refuse those that fit none."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyloop.datasets.csv_cells import Column

Array = NDArray[Any]

MOST_POINTS = 10_000_000
MOST_POINTS_A_ROW = 10
SLACK = 0.1
_UNITS = {"D": 86_400e6, "h": 3600e6, "m": 60e6, "s": 1e6, "ms": 1e3, "us": 1.0}
_UNIT_WORDS = {"M": "month", "D": "day", "h": "hour", "m": "minute", "s": "second", "ms": "millisecond"}


def to_grid(column: Column, times: Array, values: Array, notes: list[str]) -> tuple[Array, Array, Any]:
    """The times of the grid, the values on it with NaN between them, and its step."""
    rows = _in_order(column, times, values, notes)
    times, values = times[rows], values[rows]
    dated = times.dtype.kind == "M"
    monthly = dated and _is_monthly(times)
    ticks = times.astype("datetime64[M]") if monthly else times
    offsets = (ticks - ticks[0]).astype(np.float64)
    step, shift = _fit(offsets, dated and not monthly)
    places = np.rint((offsets - shift) / step)
    size = _duration(step, monthly) if dated else step

    if places[-1] - places[0] >= min(MOST_POINTS, max(100, MOST_POINTS_A_ROW * len(rows))):
        jump = np.diff(offsets).argmax()
        raise column.error(
            f"{len(rows):,} rows would spread over {places[-1] - places[0] + 1:,.0f} steps of {describe(size)}. The "
            f"longest jump is from {column.at(rows[jump])} to {column.at(rows[jump + 1])}. Correct the stray time, or "
            "keep one stretch of the series."
        )
    misses = np.abs(offsets - shift - places * step) / step
    off_grid = misses > SLACK
    off_grid[1:] |= np.diff(places) == 0
    if off_grid.any():
        raise column.error(
            f"most times are {describe(size)} apart, but {off_grid.sum():,} lie off that grid, first "
            f"{column.at(rows[off_grid.argmax()])}. Correct them, resample the series to one step, or set time to "
            "'none' (--time none) to take the rows in order."
        )
    if (misses > 1e-6).any():
        notes.append(
            f"{(misses > 1e-6).sum():,} time(s) are moved onto the grid of {describe(size)}, the farthest by "
            f"{misses.max():.1%} of a step: {column.at(rows[misses.argmax()])}."
        )

    counts = np.arange(int(places[0]), int(places[-1]) + 1)
    filled = np.full(len(counts), np.nan)
    filled[(places - places[0]).astype(np.int64)] = values
    if monthly:
        months = ticks[0] + round(shift) + counts * size
        edge = 1 if _ends_months(times) else 0
        grid = (months + edge) + (times[0] - (ticks[0] + edge))
    else:
        grid = times[0] + (np.timedelta64(round(shift), "us") if dated else shift) + counts * size
    return grid.astype("datetime64[ns]") if dated else grid, filled, size


def _in_order(column: Column, times: Array, values: Array, notes: list[str]) -> Array:
    """The rows from oldest to newest, with a repeated reading once."""
    rows = times.argsort(kind="stable")
    if (falls := times[1:] < times[:-1]).any():
        if (times[1:] <= times[:-1]).all():
            notes.append("The rows run from newest to oldest, and are turned round.")
        else:
            notes.append(f"The rows are out of order, first at {column.at(falls.argmax() + 1)}, and are sorted.")
    repeats = np.flatnonzero(times[rows][1:] == times[rows][:-1])
    one, other = rows[repeats], rows[repeats + 1]
    if (differ := ~np.isclose(values[one], values[other], rtol=0, atol=0, equal_nan=True)).any():
        one, other = one[differ], other[differ]
        raise column.error(
            f"{column.at(other[0])} repeats the time of line {column.lines[one[0]]} with another value "
            f"({values[other[0]]:g}, not {values[one[0]]:g}); {len(one):,} row(s) do so. Keep one series and one row "
            "for each time. If the clocks went back, write the offset from UTC after each time. Or set time (--time) "
            "to two columns, as in 'date+hour', or to 'none' to take the rows in order."
        )
    if len(repeats):
        notes.append(
            f"{len(repeats):,} row(s) repeat a time and its value, first {column.at(other[0])}, and count once."
        )
    if len(rows) - len(repeats) < 2:
        raise column.error(f"{column.at(0)} is the only time. A series needs at least two.")
    return np.delete(rows, repeats + 1)


def _ends_months(times: Array) -> bool:
    until_next = (times.astype("datetime64[M]") + 1) - times
    return bool((until_next == until_next[0]).all() and until_next[0] <= np.timedelta64(1, "D"))


def _is_monthly(times: Array) -> bool:
    into_month = times - times.astype("datetime64[M]")
    return _ends_months(times) or bool((into_month == into_month[0]).all() and into_month[0] < np.timedelta64(28, "D"))


def _fit(offsets: Array, microseconds: bool) -> tuple[float, float]:
    """The step of the grid that suits most `offsets`, and where it starts."""
    gaps = np.diff(offsets)
    sizes, counts = np.unique(gaps, return_counts=True)
    usual = float(f"{sizes[counts.argmax()]:.15g}")
    if not (offsets % usual).any():
        return usual, 0.0
    # A logger's clock wavers and a spreadsheet rounds, so the commonest gap may be a little off the true step.
    typical = np.quantile(gaps, 0.5, method="lower")
    mean = float(gaps[np.abs(gaps - typical) <= 4 * SLACK * typical].mean())
    if microseconds:
        rounded = [max(1, round(mean / unit)) * unit for unit in _UNITS.values()]
    else:
        rounded = [float(f"{mean:.{digits}g}") for digits in range(1, 16)]
    steps = [step for step in rounded if abs(step - mean) <= SLACK * mean] + [usual]

    def trial(step: float) -> tuple[tuple[int, bool], float, float]:
        """How many times lie off the grid and whether most lie only near it, then the step and the start."""
        phases = offsets / step
        centre = np.angle(np.exp(2j * np.pi * (phases % 1)).sum()) / (2 * np.pi)
        misses = offsets - np.rint(phases - centre) * step
        shift = float(np.quantile(misses, 0.5, method="lower"))
        shift = 0.0 if abs(shift) < 1e-6 * step else shift
        far = np.abs(misses - shift) / step
        return (int((far > SLACK).sum()), bool((far > 1e-6).mean() >= 0.5)), step, shift

    _, step, shift = min(map(trial, dict.fromkeys(steps)), key=lambda result: result[0])
    return step, shift


def _duration(step: float, monthly: bool) -> np.timedelta64:
    if monthly:
        return np.timedelta64(round(step), "M")
    unit: Any = next(unit for unit, size in _UNITS.items() if step % size == 0)
    return np.timedelta64(int(step // _UNITS[unit]), unit)


def describe(step: Any) -> str:
    """Such as "15 minutes"."""
    if not isinstance(step, np.timedelta64):
        return f"{step:g}"
    count = int(step.astype(np.int64))
    return f"{count} {_UNIT_WORDS.get(np.datetime_data(step.dtype)[0], 'microsecond')}{'s' * (count != 1)}"
