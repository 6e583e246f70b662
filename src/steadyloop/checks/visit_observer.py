"""The script's half of a replay: compare each step with the original's, do what was asked at one, and wait to be ended.

A normal run never imports this.
"""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from steadyloop.checkpoint.fingerprints import Fingerprint
from steadyloop.checks.conditions import inexact_reasons, shares_of, with_pieces_to_come
from steadyloop.checks.debugger import break_in_loop
from steadyloop.checks.observers import ObservedRun, Observer, Request
from steadyloop.checks.replay_verdict import ReplayComparison
from steadyloop.checks.resume_check import Judge
from steadyloop.checks.verdict import Circumstances, Difference
from steadyloop.data.batches import map_leaves, to_device
from steadyloop.data.pieces import without_stand_ins
from steadyloop.folder import history, redirect
from steadyloop.folder.probes import Probe, read_probes

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_TO_BE_KILLED = 30


def halt(root: Path, run: ObservedRun, why: str) -> None:
    """The whole job is killed from outside, as a scheduler would. If nobody is left to do it, it must not go on."""
    run.group.exchange(None, "the halt")
    if run.group.rank == 0:
        redirect.report(root, {"event": "halt", "why": why})
    time.sleep(_SECONDS_TO_BE_KILLED)
    os.kill(os.getpid(), signal.SIGKILL)


class Bystander(Observer):
    """On the script's other Runs, such as the earlier folds. They should have finished, and be passed through."""

    watches_steps = True

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        redirect.report(root, {"event": "other run", "folder": str(folder)})

    def before_step(self, batch: Any) -> None:
        halt(self._root, self.run, "other run")


class VisitObserver(Observer, Judge):
    """`orders` say which steps. The original's rows and fingerprints for them lie in `root`."""

    watches_steps = True

    def __init__(self, root: Path, orders: Mapping[str, Any], folder: Path) -> None:
        self._root, self._orders, self._folder, self._last = root, orders, folder, orders["last"]
        self._comparison: ReplayComparison | None = None
        self._begun = self._ended = 0
        self._reported = 0.0

    def opened(self) -> None:
        self.report("open", folder=str(self._folder))

    def before_loop(self) -> None:
        self._ended = self._begun

    def before_step(self, batch: Any) -> Request | None:
        step = self.run.position.step + 1
        self._ended, self._begun = step - 1, step
        if step > self._last:
            return Request.FLUSH
        if step == self._last and self._orders["batch"]:
            self._write_batch(batch)
        return Request.FLUSH if step == self._last and self._orders["pdb"] is not None else None

    def after_step(self, loop: tuple[int, ...]) -> None:
        self._ended = self._begun

    def flushed(self) -> None:
        self._report_verdict()
        if self._begun > self._last:
            halt(self._root, self.run, "done")
        if self.run.group.rank == self._orders["pdb"]:
            self.report("debugger")
            # The launcher says first what the replay has shown so far.
            while not (self._root / self._orders["go_on"]).exists() and self._root.exists():
                time.sleep(0.02)
            break_in_loop()

    def finished(self) -> None:
        self._report_verdict()
        halt(self._root, self.run, "done" if self.run.position.step >= self._last else "ended")

    def close(self) -> None:
        self._report_verdict()
        error = sys.exc_info()[1]
        text = "".join(traceback.format_exception_only(error)).strip() if error else None
        self.report("closed", begun=self._begun, ended=self._ended, error=text, kind=type(error).__name__)

    def report(self, event: str, **details: Any) -> None:
        where = {"rank": self.run.group.rank, "step": self.run.position.step}
        redirect.report(self._root, {"event": event, **where, **details})

    def begin_judging(
        self,
        conditions: Mapping[str, Any],
        restored: Mapping[str, Fingerprint],
        found: Sequence[tuple[list[Difference], dict[str, str]]],
    ) -> list[int]:
        _, probes = read_probes(self._root, 0)
        was = {**conditions, **self._orders["conditions"]}
        conditions = with_pieces_to_come(conditions, was, self.run.tracked)
        known = Circumstances(rounding=inexact_reasons(was, conditions), **shares_of(was, conditions))
        rows, step = history.read_history(self._root), self.run.position.step
        self._comparison = ReplayComparison(
            step, probes, rows, known, restored, self._orders["ignore"], self._orders["telling"]
        )
        for differences, loose in found:
            self._comparison.add_restored(differences, loose)
        return sorted({probe.step for probe in probes})

    def judge(self, probes: Sequence[Probe], rows: Sequence[Mapping[str, Any]]) -> None:
        assert self._comparison is not None
        self._comparison.add_probes(probes)
        self._comparison.add_rows(rows)
        if time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._report_verdict()

    def _report_verdict(self) -> None:
        if self._comparison is not None:
            self.report("verdict", verdict=self._comparison.summary())
            self._reported = time.monotonic()

    def _write_batch(self, batch: Any) -> None:
        own = {"batch": to_device(without_stand_ins(batch), "cpu"), "indices": self.run.indices()}
        ranks = self.run.group.exchange(own, "the batch of a replay")
        if self.run.group.rank == 0:
            whole = own if len(ranks) == 1 else _joined(ranks) | {"ranks": ranks}
            torch.save({"step": self._last, **whole}, self._root / self._orders["batch"])
            self.report("batch", indices=whole["indices"], is_count=type(batch) is int)


def _joined(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """The global batch, where it is plain that the ranks' are its slices along the first dimension."""
    if any(rank["indices"] is None for rank in ranks):
        return {"batch": None, "indices": None}
    ranks = [rank for rank in ranks if rank["indices"]]  # The others hold a stand-in.
    leaves = [_leaves_of(rank["batch"]) for rank in ranks]
    is_sliced = all(
        isinstance(x, torch.Tensor) and x.shape[:1] == (len(rank["indices"]),)
        for rank, found in zip(ranks, leaves, strict=True)
        for x in found
    )
    whole = None
    if is_sliced and len({tuple(x.shape[1:] for x in found) for found in leaves}) == 1:
        columns = iter(zip(*leaves, strict=True))
        whole = map_leaves(ranks[0]["batch"], lambda _: torch.cat(next(columns)), torch.is_tensor)
    return {"batch": whole, "indices": [index for rank in ranks for index in rank["indices"]]}


def _leaves_of(batch: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(batch, note, torch.is_tensor)
    return found
