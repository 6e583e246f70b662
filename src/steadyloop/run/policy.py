"""Decide when to save, which value is the best, and when to stop."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from steadyloop.errors import NonFiniteError, UsageError, whole_number

_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_EVALUATION_WORDS = {"val", "valid", "validation", "eval", "evaluation", "test", "dev", "best"}
_AMOUNT = re.compile(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]+)\s*")


def parse_duration(text: str) -> float:
    """Seconds in a duration such as "90s", "5min" or "1h 30m"."""
    amounts = _AMOUNT.findall(text.lower()) if len(text) <= 64 else []
    if amounts and not _AMOUNT.sub("", text.lower()) and all(unit in _UNITS for _, unit in amounts):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in amounts)
        if seconds > 0:
            return seconds
    raise UsageError(
        f"{text[:64]!r} is not a duration. Write a positive number with its unit, such as '90s', '5min' or "
        "'1h 30m'. For a number of steps, pass an int."
    )


class SavePolicy:
    """Whether the next boundary takes a checkpoint."""

    def __init__(self, every: int | str | timedelta | None) -> None:
        self.every_steps: int | None = None
        self.every_seconds = math.inf
        if isinstance(every, timedelta):
            every = f"{every.total_seconds():f}s"
        if isinstance(every, str):
            self.every_seconds = parse_duration(every)
        elif every is not None:
            self.every_steps = whole_number("save_every, unless it is a duration such as '5min',", every, 1)
        self.names: list[str] = []
        self.restart(0)

    def restart(self, step: int) -> None:
        """Count from a checkpoint taken at this step."""
        self.asked = False
        self.at_step = (step // self.every_steps + 1) * self.every_steps if self.every_steps else math.inf
        self.at_time = time.monotonic() + self.every_seconds

    def ask(self, name: str | None) -> None:
        self.asked = True
        if name is not None and name not in self.names:
            self.names.append(name)

    def take_names(self) -> list[str]:
        names, self.names = self.names, []
        return names

    def due(self, step: int) -> bool:
        return self.asked or step >= self.at_step


class Watch:
    """The best value of one logged name, and how long it has not improved."""

    def __init__(self, maximize: str | None, minimize: str | None, patience: int | None) -> None:
        if maximize is not None and minimize is not None:
            raise UsageError(f"Pass maximize={maximize!r} or minimize={minimize!r}, not both.")
        self.name = minimize if maximize is None else maximize
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise UsageError(f"maximize and minimize take a logged name such as 'val/acc', not {self.name!r}.")
        if patience is not None and self.name is None:
            raise UsageError("patience needs a value to watch: also pass maximize='val/acc' or minimize=...")
        self.sign = -1 if maximize is None else 1
        self.patience = None if patience is None else whole_number("patience", patience, 1)
        self.best: float | None = None
        self.checkpoint: int | None = None  # the serial number of the checkpoint that holds the best weights
        self.stale = 0
        self.seen = 0  # how many values there were

    @property
    def exhausted(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def improves(self, value: float) -> bool:
        """Take in a value, and say whether it is strictly the best so far."""
        self.seen += 1
        if math.isnan(value) or (self.best is not None and self.sign * value <= self.sign * self.best):
            self.stale += 1
            return False
        self.best, self.stale = float(value), 0
        return True

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON: the best value is text, since it may be infinite."""
        return {
            "name": self.name,
            "sign": self.sign,
            "best": None if self.best is None else repr(self.best),
            "checkpoint": self.checkpoint,
            "stale": self.stale,
            "seen": self.seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state, unless that watched something else."""
        if (state["name"], state["sign"]) == (self.name, self.sign):
            self.best = None if state["best"] is None else float(state["best"])
            self.checkpoint, self.stale, self.seen = state["checkpoint"], state["stale"], state["seen"]


class LossGuard:
    """Fails the run on a training loss that is NaN or infinite.

    A training loss is a logged name with the word "loss" in it, and with no word that marks an evaluation.
    """

    def __init__(self, allowed: int) -> None:
        self.allowed = whole_number("allow_nonfinite", allowed, 0)
        self.count = 0
        self.exempt: set[str] = set()  # the results of `evaluate`
        self._is_loss: dict[str, bool] = {}

    def check(self, rows: Sequence[Mapping[str, float]], names: Iterable[str]) -> list[str]:
        """Raise past the allowance. Return a warning for each row within it."""
        for name in names:
            if name not in self._is_loss:
                words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
                self._is_loss[name] = "loss" in words and not words & _EVALUATION_WORDS
        losses = [name for name, is_loss in self._is_loss.items() if is_loss and name not in self.exempt]
        bad = {
            index: name
            for name in reversed(losses)
            for index, row in enumerate(rows)
            if isinstance(value := row.get(name), float) and not math.isfinite(value)
        }
        warnings = []
        for index, name in sorted(bad.items()):
            self.count += 1
            what = f"{name!r} is {rows[index][name]} at step {rows[index]['step']}"
            if self.count > self.allowed:
                raise NonFiniteError(
                    f"{what}. The last checkpoint before it is kept. Lower the learning rate, clip the gradients "
                    "or check that step's data. If the script skips such updates itself, pass "
                    f"allow_nonfinite= the number of steps to tolerate (now {self.allowed})."
                )
            warnings.append(f"{what} ({self.count} of the {self.allowed} such steps that are tolerated).")
        return warnings
