"""The trials of the correctness matrix. Rows share the runs that they have in common."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import judge
from judge import Curve, Start, Verdict
from processes import Contender

SAMPLES, BATCH, EPOCHS = 96, 8, 3
# An epoch has 12 steps. A fault comes as step 20 begins: in the second epoch, with a save at 15 and one due at 20.
JOB = {"samples": SAMPLES, "batch_size": BATCH, "epochs": EPOCHS, "save_every": 5}
FAULT_AT = 20
PATIENCE = 10  # seconds, for a stuck rank


def curve(folder: Path, names: tuple[str, ...]) -> Curve:
    """A logged value by step, from a JSON lines file as it stands, or from event files as TensorBoard shows them."""
    if (folder / "metrics.jsonl").exists():
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return [(row["step"], row[name]) for row in rows for name in names if name in row]
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = sorted(folder.rglob("events.out.tfevents.*"), key=lambda path: path.stat().st_mtime_ns)
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return judge.as_tensorboard_shows(
        (event.step, value.simple_value) for event in events for value in event.summary.value if value.tag in names
    )


class Trials:
    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._done: dict[str, tuple[Path, Start]] = {}

    def first(self, fault: str | None = None, processes: int = 1, **job: Any) -> tuple[Path, Start]:
        key = repr((fault, processes, job))
        if key not in self._done:
            folder = self._contender.folder((fault or "unbroken").replace(" ", "-"))
            options = {"fault": fault, "at": FAULT_AT} if fault else {}
            self._done[key] = folder, self._contender.start("trace", folder, JOB | job, processes=processes, **options)
        return self._done[key]

    def again(self, folder: Path, **job: Any) -> tuple[Path, Start]:
        """Start the script again on the folder as the fault left it, and then put the folder back for the next row."""
        key = repr((folder, job))
        if key not in self._done:
            # Not on a copy, since a checkpoint may hold its own path.
            left, after = folder.with_name("left"), folder.with_name(f"after-{len(self._done)}")
            shutil.copytree(folder, left, symlinks=True)
            self._done[key] = after, self._contender.start("trace", folder, JOB | job)
            folder.rename(after)
            left.rename(folder)
        return self._done[key]

    def killed(self, then: dict[str, Any] | None = None, **job: Any) -> Verdict:
        folder, first = self.first("kill", **job)
        second = self.again(folder, **job | (then or {}))[1]
        return judge.exact_resume(self.first(**job)[1], first, second, SAMPLES, EPOCHS)

    def after(self, fault: str, verdict: Callable[[Start, Start], Verdict], **job: Any) -> Verdict:
        folder, first = self.first(fault, **job)
        if len(first.steps) < FAULT_AT:
            raise judge.NoTrial(f"The job ended before the fault:\n{first.log}")
        second = self.again(folder, **job)[1]
        result = verdict(first, second)
        if not second.finished and (checkpoints := list(folder.glob("checkpoints/*"))):
            # What a user would try next. No other row uses this folder.
            shutil.rmtree(max(checkpoints, key=lambda path: path.stat().st_mtime_ns))
            if verdict(first, self._contender.start("trace", folder, JOB | job)).grade == "pass":
                return Verdict("partial", f"{result.words} until the newest checkpoint is deleted by hand")
        return result

    def processes(self) -> Verdict:
        folder, first = self.first("kill", processes=2)
        return judge.continuation(first, self.again(folder)[1], SAMPLES, EPOCHS)

    def same_bits(self) -> Verdict:
        job = {"pieces": 4} if self._contender.name.startswith("steadyloop") else {}
        folder, first = self.first("kill", processes=2, **job)
        return judge.same_bits_elsewhere(self.first(**job)[1], first, self.again(folder, **job)[1], SAMPLES, EPOCHS)

    def scheduler(self) -> Verdict:
        control = self.again(self.first("kill")[0])[1]
        second = self.again(self.first("kill", scheduled=True)[0], scheduled=True)[1]
        unbroken = self.first(scheduled=True)[1]
        if unbroken.steps == self.first()[1].steps:
            raise judge.NoTrial("The scheduler has no effect on the training.")
        return judge.noticed(unbroken, second, control, "scheduler")

    def relabelled(self, everything: bool) -> Verdict:
        """All labels change before the restart, or that of one sample which the killed epoch had not yet come to."""
        folder = self.first("kill")[0]
        seen = {index for step in self.first()[1].steps[SAMPLES // BATCH : FAULT_AT + 1] for index in step["ids"]}
        changed = list(range(SAMPLES)) if everything else [min(set(range(SAMPLES)) - seen)]
        second = self.again(folder, relabelled=changed)[1]
        return judge.noticed(self.first()[1], second, self.again(folder)[1], r"\bdata")

    def stuck(self) -> Verdict:
        folder, job = self._contender.folder("stuck"), JOB | {"batch_size": 12, "patience": PATIENCE}
        start = self._contender.start("trace", folder, job, processes=3, fault="stuck", at=7)
        return judge.stuck_rank(start, "".join(path.read_text() for path in folder.glob("log.txt")), at=7)

    def evaluation(self) -> Verdict:
        folder, start = self.first(processes=2)
        return judge.evaluation(start, curve(folder, ("val/loss",)))

    def accumulation(self) -> Verdict:
        """22 samples in micro-batches of 4, with 4 to an update: the last update has one of 4 and one of 2."""
        job = {"kind": "tiny", "samples": 22, "batch_size": 4, "log_every": 1000}
        start = self._contender.start("accumulation", self._contender.folder("accumulation"), job, pieces=4)
        return judge.accumulation(start, job["samples"])

    def history(self) -> Verdict:
        folders = self.first()[0], self.again(self.first("kill")[0])[0]
        unbroken, resumed = (curve(folder, ("loss", "train/loss")) for folder in folders)
        return judge.history(unbroken, resumed, SAMPLES // BATCH * EPOCHS)


ROWS: dict[str, tuple[str, Callable[[Trials], Verdict]]] = {
    "kill": ("Killed mid-epoch: tensors, dropout", lambda trials: trials.killed()),
    "kill-augmented": ("The same, with augmentation", lambda trials: trials.killed(augmented=True)),
    "kill-workers": ("The same, in 2 workers", lambda trials: trials.killed(augmented=True, workers=2)),
    "save": ("Killed during a save", lambda trials: trials.after("kill in save", judge.killed_in_save, ballast=4)),
    "full": ("Disk full", lambda trials: trials.after("full", judge.stops_and_recovers, ballast=4)),
    "workers": ("2 workers, then 3", lambda trials: trials.killed({"workers": 3}, augmented=True, workers=2)),
    "processes": ("2 processes, then 1", Trials.processes),
    "bits": ("The same, to the bits of 1 process", Trials.same_bits),
    "evaluation": ("11 samples evaluated on 2 ranks", Trials.evaluation),
    "accumulation": ("Uneven accumulation", Trials.accumulation),
    "nan": ("A NaN loss", lambda trials: trials.after("nan", judge.stops_and_recovers)),
    "history": ("The history after a resume", Trials.history),
    "scheduler": ("A scheduler that is not saved", Trials.scheduler),
    "data": ("All labels changed before a resume", lambda trials: trials.relabelled(everything=True)),
    "sample": ("One label changed", lambda trials: trials.relabelled(everything=False)),
    "stuck": ("One of 3 ranks is stuck", Trials.stuck),
}


def matrix(names: list[str], rows: list[str], scratch: Path, say: Callable[[str], None]) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {ROWS[row][0]: {} for row in rows}
    for name in names:
        with Contender(name, scratch) as contender:
            trials = Trials(contender)
            for row in rows:
                title, trial = ROWS[row]
                try:
                    verdict = trial(trials)
                except judge.NoTrial as error:
                    say(str(error))
                    verdict = Verdict("no trial", str(error).splitlines()[0])
                say(f"{name}, {row}: {verdict.grade}, {verdict.words}")
                results[title][name] = verdict._asdict()
    return results
