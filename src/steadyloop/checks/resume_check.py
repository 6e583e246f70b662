"""Take fingerprints as a run goes, and check a resume against those of the start before it."""

from __future__ import annotations

import abc
import contextlib
import json
import math
import shlex
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from steadyloop.checkpoint.fingerprints import Fingerprint, Taken, stored_prints
from steadyloop.checkpoint.frozen import frozen_fingerprint, frozen_weights_differ
from steadyloop.checks.changing import ChangingObjects
from steadyloop.checks.conditions import (
    PIECES,
    PROCESSES,
    current_conditions,
    inexact_reasons,
    shares_of,
    that_matter,
    with_pieces_to_come,
)
from steadyloop.checks.observers import Observer
from steadyloop.checks.state_prints import FROZEN, LOOSE, NOTED, StatePrints, read_all
from steadyloop.checks.verdict import BATCH, Circumstances, Comparison, Difference, Verdict, compare
from steadyloop.errors import ResumeError
from steadyloop.folder import history
from steadyloop.folder.checkpoint_writer import CheckpointWriter
from steadyloop.folder.evidence import Earlier, Evidence
from steadyloop.folder.probes import Probe
from steadyloop.folder.writing import RunFolder
from steadyloop.trackers.messages import Messages

MAX_RANKS = 8  # The others' batches and states reach rank 0's weights through the gradients.
STEPS_PAST_A_STOP = 2
_OTHER_DRAWS = (PROCESSES, PIECES, "micro_batch", "device", "torch", "numpy", "python", "cuDNN's dropout state")


class Resumed:
    """The checkpoint that a start continues from. `prints` are this rank's, or None if there are none to go by."""

    def __init__(self, serial: int, meta: Mapping[str, Any], rank_state: Mapping[str, Any], is_restored: bool) -> None:
        self.serial, self.meta = serial, meta
        self.prints = stored_prints(rank_state["prints"]) if is_restored and "prints" in rank_state else None


class Judge(abc.ABC):
    """An observer that makes the comparison in the check's place, as a replay does. It is called on rank 0."""

    @abc.abstractmethod
    def begin_judging(
        self,
        conditions: Mapping[str, Any],
        restored: Mapping[str, Fingerprint],
        found: Sequence[tuple[list[Difference], dict[str, str]]],
    ) -> list[int]:
        """`found` is how each rank's restored state differs from what was saved. Returns the steps to fingerprint."""

    @abc.abstractmethod
    def judge(self, probes: Sequence[Probe], rows: Sequence[Mapping[str, Any]]) -> None: ...


class ResumeCheck(Observer):
    """On every rank. The loops call `batch` and `state` from step `at_step` on, and only rank 0 has a `folder`."""

    def __init__(
        self,
        folder: RunFolder | None,
        writer: CheckpointWriter,
        state: dict[Any, Any],
        config: Mapping[str, Any],
        conditions: Mapping[str, Any],
        messages: Messages,
        require_exact: bool,
        halt: Callable[[BaseException], BaseException],
        judge: Judge | None = None,
    ) -> None:
        self._judge = judge
        self.at_step: float = math.inf
        self.steps_past_a_stop = STEPS_PAST_A_STOP * require_exact
        self._folder, self._writer, self._state, self._conditions = folder, writer, state, conditions
        self._config = zlib.crc32(json.dumps(config, sort_keys=True, default=repr).encode())
        self._messages, self._strict, self._halt = messages, require_exact, halt
        self._evidence = Evidence(folder) if folder else None
        self._checkpoints = (0, 0)  # the steps of the last two
        self._wanted: list[int] = []  # the steps for which the earlier start has fingerprints
        self._taken: list[tuple[int, int, str, dict[str, Taken]]] = []
        self._comparison: Comparison | None = None
        self._is_open = False  # on all ranks, until the verdict

    def opened(self) -> None:
        group = self.run.group
        self._prints = StatePrints(group.rank, group.world_size == 1)
        self._changing = ChangingObjects(self.run.tracked, self.run.warn)

    def before_loop(self) -> None:
        if not self.run.position.replaying:
            self._changing.before_loop()
            if self._evidence is not None and not self.run.position.in_loop:  # The set-up may have changed them.
                self._evidence.amend(current_conditions(self._conditions, self.run.tracked))

    def at_checkpoint(self) -> dict[str, Fingerprint]:
        """What this rank stores in the checkpoint that is being taken."""
        self._checkpoints = self._checkpoints[1], self.run.position.step
        self._plan(self.run.position.step)
        return self._sampled() | self._changing.at_checkpoint()

    def frozen(self) -> dict[str, Fingerprint]:
        return {name: found for name, x in self.run.tracked.objects.items() if (found := frozen_fingerprint(x))}

    def _sampled(self) -> dict[str, Fingerprint]:
        return read_all(self._prints.take(self.run.tracked.objects, self._state, {}, whole=False))

    def _plan(self, done: int) -> None:
        """The next step to fingerprint is the 1st, 2nd, 3rd, 4th, 6th, 8th, 12th and so on after a checkpoint."""
        since = done - self._checkpoints[1]
        unit = 1 << max(0, since.bit_length() - 2)
        self._wanted = [step for step in self._wanted if step > done]
        self.at_step = min([self._checkpoints[1] + (since // unit + 1) * unit, *self._wanted[:1]]) - 1

    def batch(self, batch: Any) -> None:
        """The next step's batch, before the script sees it."""
        step, deal = self.run.position.step + 1, self.run.deal()
        # A piece is the same on any process count, so its number stands in place of the rank's.
        parts = zip(deal.as_read.numbers, deal.as_read.batches, strict=True) if deal else [(self.run.group.rank, batch)]
        for number, part in (x for x in parts if x[0] < MAX_RANKS):
            taken = None
            with contextlib.suppress(Exception):  # It may be any object at all.
                taken = Taken("", part, ordered=True)
            if taken is None:
                continue
            if self._evidence is not None and taken.is_ready and not self._is_open:  # at once, to outlast a kill
                self._evidence.append([Probe(step, number, "batch", read_all({BATCH: taken}))], self._checkpoints[0])
            else:
                self._taken.append((step, number, "batch", {BATCH: taken}))

    def peek(self, upcoming: Callable[[], Any] | None) -> None:
        """A stop repeats no step, so its last act is to look at the batch that the next start will begin with."""
        if upcoming is not None and self.run.position.step >= self.at_step:
            with contextlib.suppress(Exception):  # The next start will meet that error too.
                self.batch(upcoming())

    def state(self) -> None:
        """The script has just ended a step."""
        step = self.run.position.step + 1
        self._plan(step)
        taken = self._prints.take(self.run.tracked.objects, self._state, self._changing.known(), whole=True)
        if self.run.group.rank < MAX_RANKS:
            self._taken.append((step, self.run.group.rank, "state", taken))

    def drain(self) -> list[Probe]:
        """Read what was taken. It waits for a device, as the logged values do at this moment."""
        taken, self._taken = self._taken, []
        return [Probe(step, rank, what, read_all(parts)) for step, rank, what, parts in taken]

    def begin(self, resumed: Resumed | None, changed: bool, start: Mapping[str, Any], first_serial: int) -> None:
        """The state is restored, and the folder not yet changed. All ranks call it."""
        group, step = self.run.group, self.run.position.step
        self._checkpoints, self._first_serial = (step, step), first_serial
        self._mark = resumed.meta["history"] if resumed else history.START
        restored = self._sampled() if resumed else {}
        found = group.exchange(self._compare_restored(resumed, restored), "the check of the resume")
        wanted = group.from_main(lambda: self._open(resumed, changed, start, restored, found), "the earlier results")
        self._is_open, self._wanted = wanted is not None, wanted or []
        self._writer.keeps_all = self._is_open and self._strict
        self._plan(step)

    def _compare_restored(
        self, resumed: Resumed | None, now: Mapping[str, Fingerprint]
    ) -> tuple[list[Difference], dict[str, str]]:
        group, step = self.run.group, self.run.position.step
        differences: list[Difference] = []
        loose: dict[str, str] = {}
        if resumed is None or resumed.prints is None:
            return differences, loose
        for name, was in stored_prints(resumed.meta.get("frozen")).items() if group.rank == 0 else ():
            if frozen_weights_differ(was, value := self.run.tracked.objects.get(name)):
                _, detail = compare(name, was, (frozen_fingerprint(value) or was) | {"kind": was["kind"]}) or (1, "")
                differences.append(Difference(step, 0, FROZEN + name, detail, restored=True))
        present = self._changing.after_restore(resumed.prints)
        present |= now
        is_comparable = resumed.meta["world_size"] == group.world_size
        if not is_comparable and group.rank == 0:  # With pieces, what training depends on is the same on every rank.
            conditions = current_conditions(self._conditions, self.run.tracked)
            is_comparable = PROCESSES not in that_matter(resumed.meta["conditions"], conditions)[0]
            present = {name: x for name, x in present.items() if not name.startswith((LOOSE, NOTED))}
        for name in present.keys() & resumed.prints.keys() if is_comparable else ():
            if found := compare(name, resumed.prints[name], present[name]):
                if found[0]:
                    differences.append(Difference(step, group.rank, name, found[1], restored=True))
                else:
                    loose[name[1:]] = f"as restored, {found[1]}"
        return sorted(differences), loose

    def _open(
        self,
        resumed: Resumed | None,
        changed: bool,
        start: Mapping[str, Any],
        restored: Mapping[str, Fingerprint],
        found: Sequence[tuple[list[Difference], dict[str, str]]],
    ) -> list[int] | None:
        """On rank 0. Returns the steps to fingerprint, or None if there is nothing to check."""
        assert self._folder is not None and self._evidence is not None
        starts, step = self._folder.record["starts"] if self._folder.record else [], self.run.position.step
        now = current_conditions(self._conditions, self.run.tracked)
        self._earlier = earlier = self._evidence.read(step, self._mark)
        was = resumed.meta["conditions"] if resumed else now
        was = earlier.header["conditions"] if earlier.probes and earlier.header else was
        now = with_pieces_to_come(now, was, self.run.tracked)
        header = {"config": self._config ^ self.run.seed % (1 << 32), "conditions": now}
        has_gap = not earlier.probes and any(row["step"] > step for row in history.rows_in(earlier.rows))
        self._is_missing = (earlier.header is None or has_gap) and resumed is not None and resumed.prints is not None
        if self._judge is not None:
            self._evidence.begin(header, Earlier())
            return self._judge.begin_judging(now, restored, [] if changed else found)
        if not starts or (resumed is not None and resumed.prints is None):
            self._evidence.begin(header, Earlier())
            return None
        other = [key for key in {**that_matter(was, now)[0], PIECES: 0} if was.get(key) != now.get(key)]
        known = Circumstances(
            allowed=changed or bool(earlier.probes and earlier.header and earlier.header["config"] != header["config"]),
            rounding=inexact_reasons(was, now) + ["MPS kernels vary"] * now["device"].startswith("mps"),
            other_draws=any(key in _OTHER_DRAWS for key in other),
            **shares_of(was, now),
            new_code=starts[-1].get("git") != start.get("git"),
            command=shlex.join(start["command"]),
        )
        self._comparison = Comparison(step, earlier, known, restored)
        for differences, loose in found:
            self._comparison.add_restored(differences, loose)
        self._from_the_top = resumed is None
        self._kept = (
            Earlier() if known.allowed or other or known.other_shares else earlier
        )  # Else this start's own are the next one's guide.
        self._evidence.begin(header, self._kept)
        if self._strict:
            self._evidence.set_aside(resumed.serial if resumed else 0)
        return sorted({probe.step for probe in earlier.probes})

    def record(self, probes: Sequence[Probe], rows: Sequence[Mapping[str, Any]], *, last: bool = False) -> None:
        """Take in what the ranks have just pooled. All ranks call it; under `require_exact` all may raise."""
        if self._evidence is not None:
            self._evidence.append(probes, self._checkpoints[0])
        if self._judge is not None:
            if self._evidence is not None and self._is_open:
                self._judge.judge(probes, rows)
        elif self._is_open:
            verdict = self.run.group.from_main(lambda: self._compare(probes, rows, last), "the verdict on the resume")
            if verdict is not None:
                self._conclude(verdict, may_refuse=True)

    def abandon(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """One process is leaving by an exception. What it has not compared stays for the next start."""
        probes = self.drain()
        if self._evidence is not None:
            self._evidence.append(probes, self._checkpoints[0])
        if self._judge is not None and self._is_open:
            self._judge.judge(probes, rows)
        elif self._is_open and (verdict := self._compare(probes, rows, last=True)):
            self._conclude(verdict, may_refuse=False)

    def _compare(self, probes: Sequence[Probe], rows: Sequence[Mapping[str, Any]], last: bool) -> Verdict | None:
        assert self._comparison is not None
        self._comparison.add_probes(probes)
        self._comparison.add_rows(rows)
        self._is_settled = self._comparison.settled(self.run.position.step)
        if not (last or self._is_settled):
            return None
        verdict = self._comparison.verdict()
        if self._from_the_top and verdict.word != "confirmed":  # Nothing was restored, and scripts get edited.
            return Verdict("unchecked")
        if self._is_missing and verdict.word != "differs":
            return Verdict(
                "unchecked", notices=("This resume is unchecked: fingerprints.jsonl is missing or damaged.",)
            )
        return verdict

    def _conclude(self, verdict: Verdict, may_refuse: bool) -> None:
        refuses = self._strict and verdict.word == "differs"
        self._is_open, self._wanted = False, []
        if refuses:
            self._writer.join()
        if self._folder is not None and self._evidence is not None:
            self._folder.note_start(check=verdict.word, check_detail=" ".join([verdict.text, *verdict.notices]).strip())
            if refuses:
                self._evidence.roll_back(self._first_serial, self._mark, self._earlier)
                self._folder.note_start(undone=True)
            elif self._is_settled or verdict.word == "differs":
                self._evidence.forget(self._kept.probes)
        self._comparison, self._earlier, self._kept, self._writer.keeps_all = None, Earlier(), Earlier(), refuses
        if refuses and may_refuse:
            remedy = "The history and the checkpoints are as they were. Mend the cause, or drop require_exact."
            raise self._halt(ResumeError(f"{verdict.text}\n{remedy}"))
        if verdict.text:
            self._messages.say(verdict.text, "warning" if verdict.word == "differs" else "info")
        for notice in verdict.notices:
            self._messages.say(notice)
