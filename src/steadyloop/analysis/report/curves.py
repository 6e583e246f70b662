"""Read a history into curves, and thin the long ones without losing their spikes."""

from __future__ import annotations

import base64
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyloop.errors import FolderError
from steadyloop.folder.attached import read_attached
from steadyloop.folder.history import POSITION, read_batches

MAX_NAMES = 2000  # logged names of one run that a page shows
ATTACHED = " (attached)"  # after a name, which keeps its curve apart from a logged one's
MIN_BUCKETS, MAX_BUCKETS = 16, 5000
# A bucket costs seven numbers and a point two, so shorter curves are cheaper whole.
_POINTS_A_BUCKET = 3

Numbers = NDArray[np.float64]
Logged = list[tuple[float, dict[str, str]]]


class Columns:
    """A history by logged name. Reading stops at a damaged line, and `notes` says so."""

    def __init__(self, folder: Path) -> None:
        self.numbers: dict[str, array[float]] = {}  # step, value, step, value, ...
        self.media: dict[str, Logged] = defaultdict(list)
        self.notes: list[str] = []
        self.attached: list[str] = []  # those of the numbers' names that are not from the history
        self.last_time: Any = None  # of the last row
        try:
            self._read(folder)
        except FolderError as error:
            self.notes.append(f"The curves end early. {error}")
        try:
            self._read_attached(folder)
        except FolderError as error:
            self.notes.append(str(error))

    def _read_attached(self, folder: Path) -> None:
        by_name: dict[str, dict[int, float]] = defaultdict(dict)
        for row in read_attached(folder):
            for name in (name for name in row if name not in POSITION):
                by_name[name][row["step"]] = row[name]
        if len(by_name) > MAX_NAMES:
            self.notes.append(f"Only the first {MAX_NAMES:,} attached names are shown.")
        for name, values in list(by_name.items())[:MAX_NAMES]:
            while (name := name + ATTACHED) in self.numbers:
                pass
            self.attached.append(name)
            self.numbers[name] = array("d", [number for point in values.items() for number in point])

    def _read(self, folder: Path) -> None:
        for rows, is_plain in read_batches(folder):
            names = [name for name in set().union(*rows) if name not in POSITION] if is_plain else []
            # A pass for each name is faster, unless each row has few of them. New names must keep their order.
            if names and self.numbers.keys() >= set(names) and len(names) * len(rows) <= 4 * sum(map(len, rows)):
                self._add_by_name(rows, names)
            else:
                self._add_by_row(rows)
            self.last_time = rows[-1].get("time")

    def _add_by_name(self, rows: list[dict[str, Any]], names: list[str]) -> None:
        steps = _column(rows, "step")
        for name in names:
            try:
                points = steps, _column(rows, name)
            except KeyError:
                some = [row for row in rows if name in row]
                points = _column(some, "step"), _column(some, name)
            self.numbers[name].frombytes(np.stack(points, axis=1).tobytes())

    def _add_by_row(self, rows: list[dict[str, Any]]) -> None:
        numbers, media = self.numbers, self.media
        for row in rows:
            step = row["step"]
            for name, value in row.items():
                if name in POSITION:
                    continue
                if name not in numbers and name not in media and len(numbers) + len(media) >= MAX_NAMES:
                    self.notes[:] = [f"Only the first {MAX_NAMES:,} logged names are shown."]
                elif type(value) is dict:
                    media[name].append((step, value))
                elif name in numbers:
                    numbers[name].fromlist([step, value])
                else:
                    numbers[name] = array("d", [step, value])

    def points(self, name: str) -> tuple[Numbers, Numbers]:
        steps, values = np.frombuffer(self.numbers[name]).reshape(-1, 2).T
        return steps, values

    def curves(self, buckets: int) -> dict[str, dict[str, Any]]:
        return pack_curves({name: self.points(name) for name in self.numbers}, buckets, {})


def _column(rows: list[dict[str, Any]], name: str) -> Numbers:
    return np.fromiter(map(itemgetter(name), rows), np.float64, len(rows))


def pack_curves(
    points: Mapping[str, tuple[Numbers, Numbers]], buckets: int, deviations: Mapping[str, Numbers]
) -> dict[str, dict[str, Any]]:
    """All curves in about this many buckets. What a short curve does not need goes to the longer ones."""
    curves: dict[str, dict[str, Any]] = {}
    for done, name in enumerate(sorted(points, key=lambda name: len(points[name][0]))):
        steps, values = points[name]
        share = min(max(buckets // (len(points) - done), MIN_BUCKETS), MAX_BUCKETS)
        buckets -= min(share, len(steps) // _POINTS_A_BUCKET)
        kept = thin(steps, values, share)
        if name in deviations:
            kept["deviation"] = deviations[name][np.searchsorted(steps, kept["x"])]
        curves[name] = {"count": len(steps)} | {key: _pack(x) for key, x in kept.items()}
        if len(broken := steps[~np.isfinite(values)]):
            curves[name]["broken"] = {"count": len(broken), "first": broken[0], "last": broken[-1]}
    return {name: curves[name] for name in points}


def thin(steps: Numbers, values: Numbers, buckets: int) -> dict[str, Numbers]:
    """Keep a curve's two ends, and of each bucket the lowest, the highest and the first non-finite point.

    The mean of such extremes is not the curve's mean, so smoothing gets each bucket's own mean and weight.

    >>> values = np.zeros(100); values[57] = 9
    >>> thin(np.arange(100.0), values, 2)["x"].tolist()
    [0.0, 50.0, 57.0, 99.0]
    """
    if len(values) <= _POINTS_A_BUCKET * buckets:
        return {"x": steps, "y": values}
    width = math.ceil(len(values) / buckets)
    starts = np.arange(0, len(values), width)

    def by_bucket(column: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([column, np.zeros(-len(column) % width, column.dtype)]).reshape(-1, width)

    grid, finite, broken = by_bucket(values), by_bucket(np.isfinite(values)), by_bucket(~np.isfinite(values))
    extremes = [np.where(finite, grid, np.inf).argmin(axis=1), np.where(finite, grid, -np.inf).argmax(axis=1)]
    faults = (starts + broken.argmax(axis=1))[broken.any(axis=1)]
    kept = np.unique(np.concatenate([[0, len(values) - 1], *(starts + index for index in extremes), faults]))
    weight = finite.sum(axis=1).astype(np.float64)
    divisor = np.maximum(weight, 1)[:, None]  # Dividing first keeps a sum of huge values finite.
    return {
        "x": steps[kept],
        "y": values[kept],
        "middle": (by_bucket(steps) * finite / divisor).sum(axis=1)[weight > 0],
        "mean": (np.where(finite, grid, 0) / divisor).sum(axis=1)[weight > 0],
        "weight": weight[weight > 0],
    }


def _pack(numbers: Numbers) -> str:
    """Unlike JSON numbers, this has a known size, and carries NaN."""
    return base64.b64encode(numbers.astype("<f8").tobytes()).decode()
