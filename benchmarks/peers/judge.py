"""Turn what was observed into verdicts. Nothing here knows which contender it judges."""

from __future__ import annotations

import ast
import math
import re
import signal
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

Curve = list[tuple[int, float]]
STUCK_RANK = 1  # of three, so that it is not simply the other one
MARK = "# for one row"


class Verdict(NamedTuple):
    grade: str  # pass, partial or FAIL
    words: str


@dataclass
class Start:
    """One start of a script: its exit code (None if it hung), each rank's notes, and its last exception's name."""

    code: int | None
    ranks: list[list[dict[str, Any]]]
    error: str = ""
    log: str = ""

    def noted(self, kind: str) -> dict[str, Any] | None:
        return next((note for note in self.ranks[0] if note["kind"] == kind), None)

    @property
    def steps(self) -> list[dict[str, Any]]:
        """Rank 0's steps, with the samples of all ranks."""
        ranks = [[note for note in notes if note["kind"] == "step"] for notes in self.ranks]
        together = zip(*ranks, strict=False)  # A kill may catch the ranks at different steps.
        return [{**step[0], "ids": [index for rank in step for index in rank["ids"]]} for step in together]

    @property
    def finished(self) -> bool:
        return self.code == 0 and self.noted("end") is not None

    @property
    def ending(self) -> str:
        return "hangs" if self.code is None else f"ends with {self.error or f'exit code {self.code}'}"


class NoTrial(Exception):
    """The fault was not brought about, or the unbroken run is itself wrong, so there is nothing to judge."""


def resumed_from(first: Start, second: Start) -> int | None:
    """How many steps the first start had taken when it had the weights that the second began with."""
    before = [step["weights"] for step in first.steps]
    began = second.steps[0]["weights"] if second.steps else None
    return before.index(began) if began in before else None


def restart_fault(first: Start, second: Start) -> str | None:
    if not second.finished:
        return f"the restart {second.ending}"
    if not second.steps:
        return "the restart trains nothing"
    if not second.steps[0]["finite"]:
        return "resumes with NaN weights"
    kept = resumed_from(first, second)
    if kept is None:
        return "resumes with weights that the run never had"
    return None if kept else "starts again from step 0"


def sample_fault(steps: list[dict[str, Any]], samples: int, epochs: int) -> str | None:
    """What is wrong, unless each epoch holds each sample once."""
    ids = [index for step in steps for index in step["ids"]]
    if len(ids) != samples * epochs:
        return f"trains on {len(ids)} samples instead of {samples * epochs}"
    missed = sum(samples - len(set(ids[first : first + samples])) for first in range(0, len(ids), samples))
    return f"{missed} samples repeated in their epoch, and {missed} missed" if missed else None


def continuation(first: Start, second: Start, samples: int, epochs: int) -> Verdict:
    """The restart takes up a checkpoint, and the steps that count use each sample once an epoch."""
    if first.code in (0, None) or not first.steps:
        raise NoTrial(f"The first start was to be killed in training, but it {first.ending}:\n{first.log}")
    fault = restart_fault(first, second)
    fault = fault or sample_fault(first.steps[: resumed_from(first, second)] + second.steps, samples, epochs)
    return Verdict("FAIL", fault) if fault else Verdict("pass", "each sample once an epoch")


def exact_resume(unbroken: Start, first: Start, second: Start, samples: int, epochs: int) -> Verdict:
    if not unbroken.finished or sample_fault(unbroken.steps, samples, epochs):
        raise NoTrial(f"The unbroken run is wrong:\n{unbroken.log}")
    if first.steps != unbroken.steps[: len(first.steps)]:
        raise NoTrial("Two runs differ before any kill, so the script is not seeded.")
    verdict = continuation(first, second, samples, epochs)
    if verdict.grade != "pass":
        return verdict
    if second.noted("end")["weights"] == unbroken.noted("end")["weights"]:
        return Verdict("pass", "same bits")
    expected = unbroken.steps[resumed_from(first, second) :]
    for key, what in (("ids", "order"), ("inputs", "augmentation")):
        if [step[key] for step in second.steps] != [step[key] for step in expected]:
            return Verdict("partial", f"right samples, other {what}")
    return Verdict("partial", "same batches, other weights")


def same_bits_elsewhere(unbroken: Start, first: Start, second: Start, samples: int, epochs: int) -> Verdict:
    """As `exact_resume`, where the first start had another process count than the other two."""
    if not unbroken.finished or sample_fault(unbroken.steps, samples, epochs):
        raise NoTrial(f"The unbroken run is wrong:\n{unbroken.log}")
    verdict = continuation(first, second, samples, epochs)
    if verdict.grade != "pass":
        return verdict
    if second.noted("end")["weights"] == unbroken.noted("end")["weights"]:
        return Verdict("pass", "same bits")
    return Verdict("partial", "right samples, other weights")


def news(start: Start, control: Start) -> str:
    """The lines of a start's output that the control's lacks, apart from paths and numbers."""

    def plain(line: str) -> str:
        return re.sub(r"\S*/\S*|\d+", "", line)

    usual = set(map(plain, control.log.splitlines()))
    return "\n".join(line for line in map(plain, start.log.splitlines()) if line not in usual)


def noticed(unbroken: Start, second: Start, control: Start, cause: str) -> Verdict:
    """A mistake does no harm, or the restart reports it. `control` is a restart without it, and `cause` a pattern."""
    if not unbroken.finished or not control.finished:
        raise NoTrial(f"A run without the mistake failed:\n{unbroken.log}\n{control.log}")
    if second.finished and second.noted("end")["weights"] == unbroken.noted("end")["weights"]:
        return Verdict("pass", "no harm: same bits")
    said, does = news(second, control), "warns" if second.finished else "stops"
    if second.code is None or not re.search("warn|error", said, re.IGNORECASE):
        return Verdict("FAIL", "other weights, in silence" if second.finished else f"the restart {second.ending}")
    if re.search(cause, said, re.IGNORECASE):
        return Verdict("pass", f"{does}, and names the cause")
    return Verdict("partial", f"{does}, but does not name the cause")


def stuck_rank(start: Start, written: str, at: int) -> Verdict:
    """The job ends, and its output or the log that it has `written` blames the stuck rank and no other."""
    if len(start.steps) != at - 1:
        raise NoTrial(f"A rank was to be stuck in step {at}, but the job took {len(start.steps)}:\n{start.log}")
    if start.code in (0, None):
        return Verdict("FAIL", "hangs" if start.code is None else "ends as a success")
    text = f"{start.log}\n{written}"
    blames = re.findall(r"wait\w* for ranks? (\d[\d, ]*)|ranks? (\d[\d, ]*) failed to pass", text, re.IGNORECASE)
    if {int(rank) for blame in blames for rank in re.findall(r"\d+", " ".join(blame))} != {STUCK_RANK}:
        return Verdict("partial", "ends, but does not name it")
    return Verdict("pass", "names it, with its stack" if "stuck_here" in text else "names it")


def killed_in_save(first: Start, second: Start) -> Verdict:
    if first.code != -signal.SIGKILL:
        raise NoTrial(f"The job was to be killed in a write, but it {first.ending}:\n{first.log}")
    fault = restart_fault(first, second)
    return Verdict("FAIL", fault) if fault else Verdict("pass", f"resumes from step {resumed_from(first, second)}")


def stops_and_recovers(first: Start, second: Start) -> Verdict:
    """For a failing write or a NaN: the job ends with an error, and a good checkpoint is left."""
    if first.code in (0, None):
        return Verdict("FAIL", "hangs" if first.code is None else "ends as a success")
    if fault := restart_fault(first, second):
        return Verdict("FAIL", f"stops, but {fault}")
    return Verdict("pass", f"stops; resumes from step {resumed_from(first, second)}")


def evaluation(start: Start, logged: Curve) -> Verdict:
    if not start.finished or not logged:
        return Verdict("FAIL", f"no result: it {start.ending}")
    value, expected = logged[-1][1], start.noted("end")["valid_loss"]
    if math.isclose(value, expected, rel_tol=1e-5):
        return Verdict("pass", "equals one process")
    return Verdict("FAIL", f"{value:.4f} instead of {expected:.4f}")


def accumulation(start: Start, samples: int) -> Verdict:
    seen = start.noted("accumulated")
    if seen is None:
        return Verdict("FAIL", f"it {start.ending}")
    if sorted(seen["ids"]) != list(range(samples)):
        return Verdict("FAIL", "samples dropped or repeated")
    size = math.hypot(*seen["expected"])
    if math.dist(seen["last_update"], seen["expected"]) <= 1e-3 * size:
        return Verdict("pass", "equals whole batches")
    share = math.hypot(*seen["last_update"]) / size
    return Verdict("FAIL", "no last update" if share < 1e-3 else f"last update is {share:.2f}x the right size")


def as_tensorboard_shows(events: Iterable[tuple[int, float]]) -> Curve:
    """TensorBoard takes a step that goes back for a restart, and hides the points from that step on."""
    curve: Curve = []
    for step, value in events:
        while curve and curve[-1][0] >= step:
            curve.pop()
        curve.append((step, value))
    return curve


def history(unbroken: Curve, resumed: Curve, steps: int) -> Verdict:
    if len(unbroken) != steps:
        raise NoTrial(f"The unbroken run logged {len(unbroken)} of {steps} steps.")
    wanted, got = Counter(step for step, _ in unbroken), Counter(step for step, _ in resumed)
    counts = {"missing": (wanted - got).total(), "twice or extra": (got - wanted).total()}
    if any(counts.values()):
        return Verdict("FAIL", ", ".join(f"{count} steps {what}" for what, count in counts.items() if count))
    if different := sum(one != other for one, other in zip(unbroken, resumed, strict=True)):
        return Verdict("partial", f"each step once, {different} values differ")
    return Verdict("pass", "same curve")


def user_lines(source: str) -> int:
    """Lines that hold code, apart from imports, docstrings, `accumulate`, and what is marked as there for one row."""
    tree, lines = ast.parse(source), source.splitlines()
    parts = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    numbers = {n for node in parts if node.name != "accumulate" for n in range(node.lineno, node.end_lineno + 1)}
    for node in ast.walk(tree):
        marked = isinstance(node, ast.stmt) and lines[node.lineno - 1].endswith(MARK)
        if marked or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            numbers -= set(range(node.lineno, node.end_lineno + 1))
    return sum(bool(text) and not text.startswith("#") for text in (lines[number - 1].strip() for number in numbers))
