"""Find out whether a script resumes exactly: run it twice unbroken and once with kills, and compare."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from steadyloop.analysis.differences import tensor_differences
from steadyloop.analysis.relaunch import words_of
from steadyloop.analysis.verify import causes, coverage
from steadyloop.analysis.verify.causes import Untracked
from steadyloop.analysis.verify.files import compare_files
from steadyloop.analysis.verify.launch import Start, start_once
from steadyloop.analysis.verify.origin import copy_run
from steadyloop.analysis.verify.plan import Kill, plan_kills
from steadyloop.analysis.verify.trace import Divergence, Trace, first_divergence
from steadyloop.errors import SteadyloopError, UsageError, whole_number
from steadyloop.folder import redirect
from steadyloop.folder.reading import read_run
from steadyloop.folder.record import read_record

STEPS, TIMEOUT = 50, 600.0
_SIDES = ("the unbroken run", "the resumed one")
Outcome = Literal["exact", "not deterministic", "resume differs", "failed", "hung", "no run", "too short"]
EXIT_CODES: dict[Outcome, int] = {
    "exact": 0,
    "not deterministic": 1,
    "resume differs": 1,
    "failed": 3,
    "hung": 4,
    "no run": 5,
    "too short": 6,
}


@dataclass
class Verdict:
    """What `verify` found. It is true only if the outcome is "exact", and prints as the whole diagnosis."""

    outcome: Outcome
    summary: str
    step: int | None = None  # the first step that differs; 0 is the set-up
    name: str | None = None  # the metric, tracked value or file that differs
    details: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    untracked: list[Untracked] = field(default_factory=list)
    kills: list[tuple[int, int]] = field(default_factory=list)  # the steps of each checkpoint and its kill
    notes: list[str] = field(default_factory=list)
    output: str = ""  # the script's last lines, if it failed or hung

    def __bool__(self) -> bool:
        return self.outcome == "exact"

    @property
    def exit_code(self) -> int:
        """The exit status of `steadyloop verify` for this outcome."""
        return EXIT_CODES[self.outcome]

    def __str__(self) -> str:
        lines = [*self.details, *(f"Likely cause: {x}" for x in self.causes), *(f"Note: {x}" for x in self.notes)]
        if self.output.strip():
            lines += ["The script's last output:", *(f"| {line}" for line in self.output.strip().splitlines()[-40:])]
        return "\n  ".join([f"{self.outcome}: {self.summary}", *lines])


def verify(
    command: Sequence[str | os.PathLike[str]] | str,
    steps: int = STEPS,
    *,
    timeout: float = TIMEOUT,
    scratch: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    progress: Callable[[str], None] | None = None,
    from_run: str | os.PathLike[str] | None = None,
) -> Verdict:
    """Test whether a training script resumes bit for bit: run it twice uninterrupted and once with kills, and compare.

    Each Run goes to a temporary folder, with its trackers and mirror off. Files that the script writes outside
    `run.folder` are written as usual.

    Args:
        command: The command as a list of words, or one string that is split as a shell would.
        steps: End each Run after about this many steps, or later if it has not trained by then. Loop lengths and
            schedules are not changed.
        timeout: After this many seconds without a step, the script counts as hung.
        scratch: Where to make the temporary folder. With several machines it must be shared.
        verbose: Show the script's output on stderr.
        progress: Called with a line of text before each launch of the script.
        from_run: The folder of a real run. Begin at its newest checkpoint, in a copy. The run itself is only read.

    Returns:
        A verdict that is true only if the resume is exact, and prints as the diagnosis.

    >>> verdict = verify(["python", "train.py"], steps=30)  # doctest: +SKIP
    >>> assert verdict, verdict  # doctest: +SKIP
    """
    words = words_of(command)
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, but is {timeout!r}.")
    steps = whole_number("steps", steps, 2)
    if from_run is not None and not isinstance(from_run, (str, os.PathLike)):
        raise UsageError(f"from_run is {from_run!r}. Pass the folder of a run, such as 'runs/first'.")
    origin = None if from_run is None else Path(from_run).expanduser().resolve()
    if origin and Path(scratch or tempfile.gettempdir()).resolve().is_relative_to(origin):
        raise UsageError(f"The scratch folder lies within {origin}. Pass one run's folder, and a scratch outside it.")
    try:
        temporary = tempfile.TemporaryDirectory(prefix="steadyloop-verify-", dir=scratch, ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"Cannot make a folder in {scratch}: {error.strerror}. Choose another as scratch.") from None
    with temporary as root:
        verifier = _Verifier(words, Path(root).resolve(), steps, timeout, verbose, progress or (lambda _: None))
        try:
            return verifier.run(origin)
        except _Decided as decided:
            return decided.verdict


class _Decided(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@dataclass
class _Verifier:
    command: list[str]
    root: Path
    steps: int
    timeout: float
    verbose: bool
    progress: Callable[[str], None]
    begins: dict[str, int] = field(default_factory=dict)  # the step of the Run that starts from a real checkpoint
    limits: dict[str, int] | None = None  # the step at which each Run is cut, once the first pass has found it
    waited: int | None = None  # the step at which the wait for training was given up
    notes: list[str] = field(default_factory=list)

    def run(self, origin: Path | None) -> Verdict:
        first = self._first_pass() if origin is None else self._first_pass_from(origin)
        if not first.runs:
            summary = "the command ended without opening a steadyloop.Run, so there is nothing to verify."
            note = f"A container or a remote shell must pass on STEADYLOOP_VERIFY, and share {self.root.parent}."
            return Verdict("no run", summary, notes=[note], output=first.starts[0].output)
        stepping = [run for run in first.runs if len(first.steps(run)) > 1]
        thorough = [*self.begins, *stepping][:1]
        kills = [
            kill
            for run in stepping
            for kill in plan_kills(run, first.steps(run), thorough=run in thorough, updates=first.updates(run))
        ]
        if not kills:
            summary = coverage.left_early(first) or "the script ended before any checkpoint that it could resume from."
            return Verdict("too short", summary, notes=["It needs two steps of run.batches or run.steps."])
        _let_the_clock_move(first)
        second = self._unbroken("second", "Unbroken run 2 of 2")
        verdict = self._compare_unbroken(first, second)
        if verdict is None:
            verdict = self._compare_resumed(first, second, kills)
        verdict.untracked = list(causes.changing(first))
        verdict.notes = [*self._notes(first, verdict), *verdict.notes, *coverage.search_limits(first), *self.notes]
        verdict.details += [f"Began at step {step} of {origin}, in a copy." for step in self.begins.values()]
        return verdict

    def _first_pass(self) -> Trace:
        """It goes on past `steps` until the weights have changed, and so fixes where the other passes end."""
        self.limits = self.waited = None
        first = self._unbroken("first", "Unbroken run 1 of 2")
        found = list(first.events("limit"))
        self.limits = dict.fromkeys(first.runs, sys.maxsize) | {event["run"]: event["limit"] for event in found}
        self.waited = next((event["step"] for event in found if event["gave_up"]), None)
        return first if self.waited is None else self._unbroken("first", "Unbroken run 1 of 2, without the wait")

    def _first_pass_from(self, origin: Path) -> Trace:
        if (step := copy_run(origin, self.root / "origin")) is None:
            raise UsageError(f"{origin} has no checkpoint yet. Wait for one, or verify from the start.")
        self.begins = {(run := redirect.first_stand_in(origin)): step}
        first = self._first_pass()
        if len(first.runs) == 1 and run not in first.runs:  # The run was moved, or the command names another folder.
            self.begins = {(run := next(iter(first.runs))): step}
            first = self._first_pass()
        if first.runs and run not in first.runs:
            folders = coverage.listed([event["folder"] for event in first.runs.values()])
            raise _Decided(Verdict("no run", f"the command opened no Run on {origin}, only on {folders}."))
        if first.runs and len(first.steps(run)) < 2 and not coverage.left_early(first):
            if (earlier := copy_run(origin, self.root / "origin", inside_loop=True)) not in (None, step):
                self.notes.append(f"The run ends at or just after step {step}, so an earlier checkpoint was used.")
                self.begins = {run: earlier or 0}
                first = self._first_pass()
            if len(first.steps(run)) < 2:
                summary = f"{origin} has under two steps left after step {step}, so no resume was tested."
                raise _Decided(Verdict("too short", summary, notes=["Raise its last loop's bound, or drop --from."]))
        return first

    def _new_pass(self, name: str) -> Trace:
        trace = Trace(self.root / name)
        shutil.rmtree(trace.root, ignore_errors=True)
        for run in self.begins:
            try:
                shutil.copytree(self.root / "origin", trace.root / run, symlinks=True)
            except OSError as error:
                raise UsageError(f"Cannot copy the run to {trace.root}: {error}. Choose a larger scratch.") from None
        return trace

    def _start(self, trace: Trace, title: str, kill: Kill | None = None, **variables: str) -> Start:
        self.progress(title)
        env = {**os.environ, "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1", **variables}
        orders: dict[str, object] = {"steps": self.steps, "kill": kill and kill._asdict(), "begins": self.begins}
        orders |= {"limits": self.limits, "patience": self.timeout}
        start = start_once(self.command, trace.root, orders, env, self.timeout, sys.stderr if self.verbose else None)
        trace.starts.append(start)
        if start.ending == "hung":
            summary = f"the script made no step for {self.timeout:g} seconds, and was killed ({title.lower()})."
            notes = ["If it is only slow, raise --timeout."]
            raise _Decided(Verdict("hung", summary, notes=notes, output=start.output))
        return start

    def _unbroken(self, name: str, title: str, **variables: str) -> Trace:
        trace = self._new_pass(name)
        start = self._start(trace, title, None, **variables)
        if (failure := _failure(trace)) is None:
            return trace
        verdict = Verdict("failed", f"{failure}, with no kill ({title.lower()}).", output=start.output)
        if cut := next(trace.events("cut"), None):
            verdict.notes.append(
                f"verify had ended a loop at step {cut['step']}, as run.stop() does. If the later lines need more of "
                "the run, such as a first evaluation, raise --steps."
            )
        raise _Decided(verdict)

    def _compare_unbroken(self, first: Trace, second: Trace) -> Verdict | None:
        folders = [[event.get("folder") for event in trace.runs.values()] for trace in (first, second)]
        if moved := [pair for pair in zip(*folders, strict=False) if pair[0] != pair[1]]:
            cause = "The folder was {}, then {}. Give Run one that depends on the arguments alone.".format(*moved[0])
            return Verdict("resume differs", "each start opens another folder, so none would resume.", causes=[cause])
        divergence = first_divergence(first, second, ("the first run", "the second"))
        if divergence is None:
            return None
        if divergence.name == "step" and (early := coverage.left_early(first) or coverage.left_early(second)):
            return Verdict("too short", early)
        verdict = _differing("not deterministic", "two unbroken runs differ", first, second, divergence)
        verdict.causes = (
            causes.of_clock(first, second, divergence)
            or self._try_fixed_hashes()
            or causes.of_chance(first, second, divergence)
        )
        return verdict

    def _try_fixed_hashes(self) -> list[str]:
        if os.environ.get("PYTHONHASHSEED", "") not in ("", "random"):
            return []
        with contextlib.suppress(_Decided):
            one = self._unbroken("third", "Looking for the cause: PYTHONHASHSEED=0, run 1 of 2", PYTHONHASHSEED="0")
            _let_the_clock_move(one)
            other = self._unbroken("fourth", "Looking for the cause: PYTHONHASHSEED=0, run 2 of 2", PYTHONHASHSEED="0")
            if first_divergence(one, other, ("", "")) is None:
                return [
                    "The script depends on the order of a set, or on hash(), which change with each Python process: "
                    "two more runs with PYTHONHASHSEED=0 agreed. Put sorted(...) around the set."
                ]
        return []

    def _compare_resumed(self, first: Trace, second: Trace, kills: list[Kill]) -> Verdict:
        resumed, done = self._new_pass("killed"), []
        for kill in kills:
            title = f"Run with a checkpoint at step {kill.checkpoint} and a kill at step {kill.step}"
            if self._start(resumed, title, kill).ending != "kill":
                break
            done.append((kill.checkpoint, kill.step))
        else:
            self._start(resumed, "Last resume")
        early = coverage.left_early(first) or coverage.left_early(resumed)
        if failure := _failure(resumed):
            verdict = Verdict("failed", f"{failure}, before any kill.", output=resumed.starts[-1].output)
            if done:
                verdict.outcome, verdict.step = "resume differs", done[-1][0]
                verdict.summary = f"{failure} when it was started again after a kill at step {done[-1][1]}."
        elif (divergence := first_divergence(first, resumed, _SIDES)) and not (early and divergence.name == "step"):
            verdict = _differing("resume differs", "a resumed run leaves the unbroken one", first, resumed, divergence)
            verdict.causes = causes.of_resume(first, second, resumed, divergence)
        elif not resumed.resumes:
            verdict = Verdict("too short", early or "no start continued from a checkpoint, so no resume was tested.")
        elif lost := causes.not_rebuilt(first, resumed):
            summary = "the history and the tracked state agree so far, but a resume loses other training state."
            verdict = Verdict("resume differs", summary, name=lost[0].name, causes=[item.advice for item in lost])
        elif early:
            verdict = Verdict("too short", early)
        else:
            verdict = self._compare_results(first, second, resumed, len(done))
        verdict.kills = done
        if done:
            verdict.details.append("Checkpoint and kill at steps: " + ", ".join(f"{a} and {b}" for a, b in done) + ".")
        return verdict

    def _compare_results(self, first: Trace, second: Trace, resumed: Trace, kills: int) -> Verdict:
        """The steps agree. That leaves the script's own files and variables, and whether anything was shown."""
        changed: dict[str, str] = {}
        notes = []
        for run in first.runs if first.starts[0].ending == "exit" else ():  # Otherwise its files are half written.
            files = compare_files(*(trace.root / run for trace in (first, second, resumed)))
            changed |= files.changed
            if files.varying:
                notes.append(f"What varies between unbroken runs in {coverage.listed(files.varying)} was not compared.")
            if files.logs:
                notes.append(f"A resume changes {coverage.listed(files.logs)}. A log is allowed to repeat lines.")
        variables = causes.changed_variables(first, second, resumed)
        if changed:
            summary = f"the history and the tracked state agree, but a resume changes {coverage.listed(list(changed))}."
            details = [f"In run.folder, {name}: {how}." for name, how in changed.items()][:10]
            general = (
                "Lines that are appended to a file stay there when a kill undoes their steps, and opening it with 'w' "
                "loses the earlier ones. Write it whole from run.state, or use run.log."
            )
            return Verdict("resume differs", summary, None, next(iter(changed)), details, variables or [general])
        if reason := coverage.nothing_shown(first, resumed, self.waited):
            return Verdict("too short", reason, notes=variables + notes)
        steps = sum(len(first.steps(run)) for run in first.runs)
        runs = f" of {len(first.runs)} Runs" if len(first.runs) > 1 else ""
        times = "once" if kills == 1 else f"{kills} times"
        summary = f"two unbroken runs and one that was killed {times} agree bit for bit over {steps} steps{runs}."
        return Verdict("exact", summary, notes=variables + notes + coverage.gaps(first, resumed))

    def _notes(self, first: Trace, verdict: Verdict) -> list[str]:
        notes = [
            f"The {item} changes during training and is not tracked"
            + (", but had the right state in the end." if verdict else ".")
            for item in verdict.untracked
            if not any(f"`{item.name}`" in cause for cause in verdict.causes)
        ]
        if any(event.get("fresh") for event in first.runs.values()):
            notes.append("The script passes fresh=True, which verify turned off. With it, a new start does not resume.")
        return notes


def _let_the_clock_move(trace: Trace) -> None:
    """A seed such as int(time.time()) stays the same for a whole second."""
    if first_step := next(trace.events("step"), None):
        time.sleep(min(1.0, max(0.0, int(first_step["time"]) + 1 - time.time())))


def _failure(trace: Trace) -> str | None:
    start = trace.starts[-1]
    if start.ending == "exit" and start.code:
        return f"the command ended with {f'status {start.code}' if start.code > 0 else f'signal {-start.code}'}"
    for run, opening in trace.runs.items():
        with contextlib.suppress(SteadyloopError):
            if read_record(trace.root / run)["status"] == "failed":
                return f"the Run on {opening.get('folder')} failed, though the script caught the error"
    return None


def _differing(outcome: Outcome, what: str, one: Trace, other: Trace, divergence: Divergence) -> Verdict:
    runs = one.runs | other.runs
    where = f" of the Run on {runs[divergence.run].get('folder')}" if len(runs) > 1 else ""
    summary = f"{what} at step {divergence.step}{where}, in {divergence.name}."
    verdict = Verdict(outcome, summary, divergence.step, divergence.name, list(divergence.lines))
    if divergence.in_state:
        with contextlib.suppress(SteadyloopError, ImportError):  # The sizes are an extra, and need torch.
            found = tensor_differences(*(read_run(trace.root / divergence.run).load() for trace in (one, other)))
            # Checksums have shown the plain values already, but cannot say how far tensors are apart.
            tensors = [item for item in found if "values differ" in item.detail]
            verdict.details += [f"In the last checkpoint, {item}." for item in tensors[:1]]
    return verdict
