"""Decide when the next checkpoint is due, and which logged value is the best."""

from __future__ import annotations

import math
import time

from steadyloop.folder.metadata import BestState
from steadyloop.run.options import SaveInterval, Watched


class SaveSchedule:
    """Whether a checkpoint is taken after the current iteration."""

    def __init__(self, every: SaveInterval) -> None:
        self.every = every
        self.names: list[str] = []
        self.restart(0)

    def restart(self, step: int) -> None:
        """Count from a checkpoint taken at this step."""
        self.asked = False
        intervals = filter(None, (self.every.steps, self.every.kept))
        self.at_step = min(((step // steps + 1) * steps for steps in intervals), default=math.inf)
        self.at_step = once if step < (once := self.every.once or 0) else self.at_step
        self.at_time = time.monotonic() + self.every.seconds

    def ask(self, name: str | None = None) -> None:
        self.asked = True
        if name is not None and name not in self.names:
            self.names.append(name)

    def take_names(self) -> list[str]:
        names, self.names = self.names, []
        return names

    def due(self, step: int) -> bool:
        return self.asked or step >= self.at_step

    def must_keep(self, step: int) -> bool:
        """Whether this step's checkpoint is still to be taken, and cannot wait for the next step."""
        return step >= self.at_step and self.every.keeps(step)


class BestValue:
    """The best value of the watched name, and for how long it has not improved."""

    def __init__(self, watched: Watched) -> None:
        self.name, self._patience = watched.name, watched.patience
        self._sign = 1 if watched.maximize else -1
        self.value: float | None = None
        self.checkpoint: int | None = None  # the serial number of the checkpoint that holds the best weights
        self.stale = 0
        self.seen = 0  # how many values there were

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self.stale >= self._patience

    def renew_patience(self) -> None:
        self.stale = 0

    def forget_if_unsaved(self) -> None:
        """A value from before anything was tracked has no weights to keep."""
        if self.checkpoint is None:
            self.value = None

    def improves(self, value: float) -> bool:
        """Take in a value, and say whether it is strictly the best so far."""
        self.seen += 1
        if math.isnan(value) or (self.value is not None and self._sign * value <= self._sign * self.value):
            self.stale += 1
            return False
        self.value, self.stale = float(value), 0
        return True

    def state_dict(self) -> BestState:
        best = None if self.value is None else repr(self.value)
        return BestState(
            name=self.name, sign=self._sign, best=best, checkpoint=self.checkpoint, stale=self.stale, seen=self.seen
        )

    def load_state_dict(self, state: BestState) -> None:
        """Continue from a saved state, unless that watched something else."""
        if (state["name"], state["sign"]) == (self.name, self._sign):
            self.value = None if state["best"] is None else float(state["best"])
            self.checkpoint, self.stale, self.seen = state["checkpoint"], state["stale"], state["seen"]
