"""The script's half of `steadyloop verify`: report each step, cut the loops short, and wait to be killed.

A normal run never imports this.
"""

from __future__ import annotations

import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from steadyloop import randomness
from steadyloop.checks.checksums import checksum, checksums
from steadyloop.checks.observers import Observer, Request
from steadyloop.checks.variables import VariableScanner
from steadyloop.checks.visit_observer import halt
from steadyloop.checks.weights import find_weights, weights_checksum
from steadyloop.errors import Stopped
from steadyloop.folder import redirect

LATER_STEPS = 4  # for each outermost loop that opens near or past the limit
LATER_LOOPS = 4
MAX_WAIT = 100_000  # steps past the limit, for training to begin


class VerifyObserver(Observer):
    """Follows the orders in verify's folder `root`. `folder` and `fresh` are what the script gave its Run."""

    watches_steps = True

    def __init__(self, root: Path, folder: Path, fresh: bool, forked_at: int) -> None:
        self._forked_at = forked_at
        self._root, self._scanner = root, VariableScanner()
        self._asked_for = {"folder": str(folder), "fresh": bool(fresh)}
        self._earliest_cut = 0
        self._halting_for = ""
        self._weights: dict[str, Any] = {}
        self._checksums: dict[str, str] = {}  # of the weights, when last seen within this outermost loop
        self._tracked_ids: list[int] = []
        self._updates: list[int] = []  # the first two steps that changed the weights
        self._watch_until: int | None = None  # Later steps are only waited out, and reported in brief.
        self._waiting_since: float | None = None

    def opened(self) -> None:
        self._name = os.path.relpath(self.run.folder, self._root)
        orders = redirect.read_orders(self._root)
        self._steps: int = orders["steps"]
        self._begin: int = orders["begins"].get(self._name, self._forked_at)
        self._patience: float = orders["patience"]
        # The first pass finds out how far to go, and the others are told.
        limits = orders["limits"]
        self._limit: float = math.inf if limits is None else limits.get(self._name, self._begin + self._steps)
        self._is_finding_limit = limits is None
        kill = orders["kill"] if orders["kill"] and orders["kill"]["run"] == self._name else {}
        self._save_at: int | None = kill.get("checkpoint")
        self._kill_at: int | None = kill.get("step")
        self._resuming = self.run.position.replaying
        self._in_set_up = not self._resuming
        self._report("open", **self._asked_for, device=self.run.device.type)

    def before_loop(self) -> None:
        self._tracked_ids = []
        if self._in_set_up:
            self._in_set_up, found = False, self._untracked()
            found["seeds"] |= {"torch's global generator": torch.initial_seed(), "Run": self.run.seed}
            self._report("set-up", tracked=self._tracked(), random=checksum(randomness.get_state()), **found)

    def before_step(self, batch: Any) -> None:
        step = self.run.position.step + 1
        if self._is_finding_limit and self._watch_until is None:
            self._begin = step - 1  # after `run.start_at`, say
        resumed, self._resuming = self._resuming and step > self._begin + 1, False
        self._note_update(step - 1)  # by the lines at the end of an epoch
        self._watch_until = self._watch_until or step - 1 + self._steps
        self._has_looked = step <= self._watch_until
        if self._has_looked:
            self._report("before", step=step, resumed=resumed, batch=checksum(batch), **self._untracked())

    def after_step(self, loop: tuple[int, ...]) -> Request | None:
        """All ranks decide alike."""
        step = self.run.position.step + 1
        is_first = not self._updates and step > self._begin + self._steps
        if self._note_update(step) and (is_first or not self._has_looked):
            # A look before this step may be missing in any pass. Its own stage keeps this one from being taken for it.
            self._report("before", step=step, stage=-1, resumed=False, **self._untracked())
        tracked = self._tracked() if step <= (self._watch_until or 0) else None
        self._report("step", step=step, path=loop, weights=self._checksums, tracked=tracked)
        gives_up = self._is_finding_limit and step >= self._begin + self._steps and self._find_limit(step)
        is_killed = self._kill_at is not None and step >= self._kill_at
        # The script may open loops without end.
        if is_killed or gives_up or step >= self._limit + LATER_STEPS * LATER_LOOPS:
            self._halting_for = "kill" if is_killed else "limit"
            return Request.FLUSH  # This writes the rows that the resume has to take back.
        if step >= max(self._limit, self._earliest_cut):
            self._report("cut", step=step)
            return Request.END_LOOP
        if self._save_at is not None and step >= self._save_at:
            self._save_at = None
            return Request.SAVE
        return None

    def _note_update(self, step: int) -> bool:
        """Report it if the weights have changed since they were last seen. A checkpoint at `step` holds the change."""
        objects = self.run.tracked.objects
        if (ids := list(map(id, objects.values()))) != self._tracked_ids:
            self._tracked_ids, self._weights = ids, find_weights(objects)
        before, self._checksums = self._checksums, {name: weights_checksum(x) for name, x in self._weights.items()}
        if names := [name for name, digest in self._checksums.items() if before.get(name, digest) != digest]:
            self._report("update", step=step, names=names)
            self._updates = sorted({*self._updates, step})[:2]
            self._watch_until = step + self._steps
        return bool(names)

    def _find_limit(self, step: int) -> bool:
        """Fix the last step once there is an update to checkpoint and another to follow it. True means give up."""
        self._waiting_since = self._waiting_since or time.monotonic()
        is_late = time.monotonic() - self._waiting_since > self._patience
        reports = self.run.group.exchange((self._updates, bool(self._weights), is_late), "verify's wait for training")
        updates = sorted({update for report in reports for update in report[0]})
        has_trained = len(updates) > 1 or not any(report[1] for report in reports)
        if not (has_trained or reports[0][2] or step >= self._begin + self._steps + MAX_WAIT):
            return False
        is_warm_up = bool(updates) and updates[0] > self._begin + (self._steps + 1) // 2
        limit = (updates[0] - 1 if is_warm_up else self._begin) + self._steps
        self._limit, self._is_finding_limit = max(limit, step) if has_trained else limit, False
        self._report("limit", step=step, limit=self._limit, gave_up=not has_trained)
        return not has_trained

    def flushed(self) -> None:
        halt(self._root, self.run, self._halting_for)

    def after_stage(self, stage: int, skipped: bool) -> None:
        self._earliest_cut = self.run.position.step + LATER_STEPS
        if not skipped:
            self._note_update(self.run.position.step)
            self._checksums = {}  # Loading other weights between two loops is no training.
            self._report("loop", stage=stage, tracked=self._tracked(), **self._untracked())

    def finished(self) -> None:
        self._report("end", tracked=self._tracked())

    def close(self) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit) and not isinstance(error, Stopped):
            self._report("exit")

    def _tracked(self) -> dict[str, str]:
        states = self.run.tracked.states() | self.run.tracked.metric_states()
        return {path: digest for name, state in states.items() for path, digest in checksums(state, name).items()}

    def _untracked(self) -> dict[str, Any]:
        return self._scanner.look(self.run.tracked.objects)

    def _report(self, event: str, **details: Any) -> None:
        where = {"run": self._name, "rank": self.run.group.rank, "step": self.run.position.step}
        redirect.report(self._root, {"event": event, **where, **details})
