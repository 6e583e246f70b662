"""Collect logged values into rows without waiting for the device, and reduce the rows of all ranks by name."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from steadyloop.errors import UnstorableError, UsageError
from steadyloop.metrics.mean import Mean
from steadyloop.metrics.media import Media
from steadyloop.metrics.torch_metrics import HOW_TO_LOG, is_metric

RESERVED = ("step", "epoch", "time")
MAX_NESTING = 16


class Sum(NamedTuple):
    """A cell that is more than one plain number. `weighted` tells a `Mean` from a count of repeats."""

    total: float
    n: float
    weighted: bool


Cell = float | Sum
# (slot, step, epoch, time, cells). Every iteration and segment has a slot, also if it logs nothing,
# so the slot says which rows of different ranks belong together.
Row = tuple[int, int, int, float, dict[str, Any]]


def flatten(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, named as `a/b`."""
    if depth > MAX_NESTING:
        raise UsageError(f"The values under {prefix!r} are nested more than {MAX_NESTING} deep. Flatten them.")
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}/", depth + 1)
        else:
            yield f"{prefix}{key}", value


def combine(cells: Iterable[Cell]) -> Sum:
    total, n, weighted = 0.0, 0.0, False
    for cell in cells:
        if isinstance(cell, Sum):
            total, n, weighted = total + cell.total, n + cell.n, weighted or cell.weighted
        else:
            total, n = total + cell, n + 1
    return Sum(total, n, weighted)


def reduce_by_name(ranks: Sequence[Mapping[str, Cell]], keep_equal: bool = False) -> dict[str, Cell]:
    """Pool each name over the ranks that gave it. Of media, the lowest rank's is kept.

    `keep_equal` takes a number that all gave as it is, since the mean of three equal ones may be rounded.
    """
    pooled: dict[str, Cell] = {}
    for cells in ranks:
        for name, cell in cells.items():
            if name not in pooled:
                pooled[name] = cell
            elif not isinstance(cell, Media) and not isinstance(pooled[name], Media):
                pooled[name] = combine([pooled[name], cell])
    for name in pooled if keep_equal else ():
        first, *others = (cells[name] for cells in ranks if name in cells)
        if isinstance(first, (int, float)) and others.count(first) == len(others):
            pooled[name] = first
    return pooled


def value_of(cell: Cell) -> float:
    if isinstance(cell, Sum):
        return cell.total / cell.n if cell.n else math.nan
    return cell


def capture(name: str, value: Any) -> Any:
    """A value as it is now: a number, or a private copy that is still on its device."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        if hasattr(value, "full_tensor"):  # the gradient norm of a sharded model
            value = value.full_tensor()
        return value.item() + 0 if value.is_cpu else value.detach().reshape(()).clone()
    if isinstance(value, Mean):
        return Sum(capture(name, value.total), capture(name, value.count), True)
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1:
        value = value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if is_metric(value):
        raise UnstorableError(
            f"Cannot log {name!r}: it is a metric ({type(value).__name__}), not a value. {HOW_TO_LOG}"
        )
    found = f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.40}"
    raise UnstorableError(
        f"Cannot log {name!r}: it is a {type(value).__name__} {found}. Log a real number, a one-element tensor, "
        "a Mean, or a dict of these. Reduce many values first, with .mean() or Mean(total, count), or wrap the "
        "value in an Image, a Text or a Histogram."
    )


def resolve(rows: Sequence[dict[str, Any]]) -> None:
    """Turn captured values into cells, in place, with one read from the device for each dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}

    def find(entry: Any) -> None:
        if isinstance(entry, torch.Tensor):
            groups.setdefault((entry.device, entry.dtype), []).append(entry)
        elif isinstance(entry, (list, Sum)):
            for item in entry:
                find(item)

    def fill(entry: Any) -> Any:
        if isinstance(entry, list):
            return combine(map(fill, entry))
        if isinstance(entry, Sum):
            return Sum(fill(entry.total), fill(entry.n), entry.weighted)
        return read[id(entry)] if isinstance(entry, torch.Tensor) else entry

    for cells in rows:
        find(list(cells.values()))
    read = {
        id(tensor): number + 0
        for tensors in groups.values()
        for tensor, number in zip(tensors, torch.stack(tensors).tolist(), strict=True)
    }
    for cells in rows:
        for name, entry in cells.items():
            cells[name] = fill(entry)


class RowBuffer:
    """One rank's logged values on their way to the history, and the running means of the epoch."""

    def __init__(self) -> None:
        self.open: dict[str, Any] = {}
        self.closed: list[Row] = []
        self.means: dict[str, list[float]] = {}
        self._names: set[str] = set()
        self._slot = 0
        self._plain = True  # nothing but numbers was logged since the last drain

    def add(self, values: Mapping[Any, Any]) -> None:
        """Add to the open row. This runs at every step, hence the inlined common cases."""
        row = self.open
        for name, value in values.items():
            kind = type(value)
            if kind is torch.Tensor and value.is_cpu:
                try:
                    value = value.item()
                    kind = type(value)
                except RuntimeError:  # It has several elements, as `capture` will say.
                    pass
            if (kind is float or kind is int) and name in self._names and name not in row:
                row[name] = value
            else:
                for leaf, item in flatten({name: value}):
                    self._add_one(leaf, item if isinstance(item, Media) else capture(leaf, item))

    def _add_one(self, name: str, entry: Any) -> None:
        if not name or name in RESERVED:
            raise UsageError(
                f"Cannot log a value named {name!r}. Every row has its own 'step', 'epoch' and 'time': "
                "leave this one out, or give it another name."
            )
        self._names.add(name)
        earlier = self.open.get(name)
        if earlier is not None and (isinstance(earlier, Media) or isinstance(entry, Media)):
            raise UsageError(
                f"{name!r} was logged twice in one step, and media cannot be averaged. Give each a name of its own, "
                "or log a batch of images as one Image."
            )
        if isinstance(earlier, list):
            earlier.append(entry)
        else:
            self.open[name] = entry if earlier is None else [earlier, entry]
        self._plain = self._plain and earlier is None and isinstance(entry, (int, float))

    def end_row(self, step: int, epoch: int) -> None:
        self._slot += 1
        if self.open:
            self.closed.append((self._slot, step, epoch, time.time(), self.open))
            self.open = {}

    def drain(self) -> list[Row]:
        """Hand over the closed rows, as cells."""
        rows, self.closed = self.closed, []
        if not self._plain:
            resolve([row[-1] for row in rows])
            self._plain = not self.open
        return rows

    def peek(self, name: str) -> dict[str, Cell]:
        """The open row's cell of this name, if it has one."""
        cells = {name: self.open[name]} if name in self.open and not isinstance(self.open[name], Media) else {}
        resolve([cells])
        return cells

    def absorb(self, ranks: Sequence[Sequence[Row]], keep_equal: bool = False) -> list[dict[str, Any]]:
        """Merge the drained rows of all ranks into history rows, and add them to the means."""
        rows = ranks[0] if len(ranks) == 1 else _merge(ranks, keep_equal)
        history, means = [], self.means
        for _, step, epoch, when, cells in rows:
            values: dict[str, Any] = {"step": step, "epoch": epoch, "time": int(when * 1000) / 1000}
            for name, cell in cells.items():
                if type(cell) is not float and isinstance(cell, Media):
                    values[name] = cell
                    continue
                mean = means.get(name) or means.setdefault(name, [0.0, 0.0])
                if type(cell) is not Sum:
                    values[name] = cell
                    mean[0] += cell
                    mean[1] += 1
                elif cell.n:  # A Mean of nothing, as from a fully masked batch, has no value.
                    values[name] = value_of(cell)
                    total, n = _share(cell)
                    mean[0] += total
                    mean[1] += n
            history.append(values)
        return history

    def mean(self, name: str, open_cell: Cell | None) -> float:
        """The mean since `reset_means`, including the open row's cell pooled over the ranks."""
        if name not in self.means and open_cell is None:
            raise UsageError(
                f"run.mean({name!r}): nothing was logged under that name. So far there are {sorted(self.means)}."
            )
        total, n = self.means.get(name, (0.0, 0.0))
        more, more_n = (0.0, 0.0) if open_cell is None else _share(combine([open_cell]))
        return value_of(Sum(total + more, n + more_n, True))

    def reset_means(self) -> None:
        self.means = {name: [0.0, 0.0] for name in self.means}

    def state_dict(self) -> dict[str, list[str]]:
        """Plain JSON: the sums are text, since they may be NaN."""
        return {name: [repr(total), repr(n)] for name, (total, n) in self.means.items()}

    def load_state_dict(self, state: Mapping[str, Sequence[str]]) -> None:
        self.means = {name: [float(total), float(n)] for name, (total, n) in state.items()}


def _share(cell: Sum) -> tuple[float, float]:
    """What a cell adds to the epoch's mean: a Mean its own weight, plain numbers one step's worth."""
    return (cell.total, cell.n) if cell.weighted or not cell.n else (cell.total / cell.n, 1.0)


def _merge(ranks: Sequence[Sequence[Row]], keep_equal: bool) -> list[Row]:
    slots: dict[int, list[Row]] = {}
    for rows in ranks:
        for row in rows:
            slots.setdefault(row[0], []).append(row)
    return [(*rows[0][:4], reduce_by_name([row[4] for row in rows], keep_equal)) for _, rows in sorted(slots.items())]
