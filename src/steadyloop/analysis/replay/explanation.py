"""What `explain` returns, and how it prints."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Sample:
    """A sample that is blamed. It has no `field` and `value` if it was found by the rows of an operation's result."""

    index: int | None  # in the dataset
    rank: int
    row: int  # of that rank's batch
    field: str | None = None
    value: float | None = None
    usual: tuple[float, float] | None = None  # the range of a typical earlier batch


@dataclass(frozen=True)
class Operation:
    """Where a value first went bad. With `backward`, that was in the gradient of the operation at this line."""

    name: str
    module: str | None
    file: str | None
    line: int | None
    backward: bool
    rank: int
    how: str  # "undefined", "overflow", "masked", "written", "arrived" or "large"
    value: str
    dtype: str
    has_zero: bool


@dataclass(frozen=True)
class Layer:
    """A layer's norms, as multiples of their usual size. None for one that does not stand out."""

    name: str
    gradient: float | None
    update: float | None


@dataclass
class Explanation:
    """What happened at a step. `print` it, or read its fields, which `steadyloop explain --json` also gives.

    Attributes:
        step: The step that was explained. None if the history shows nothing wrong.
        symptom: What the history shows there.
        kind: The kind of cause. The manual's page "My loss spiked" lists them.
        cause: The same as a sentence or two.
        cause_step: The step of the cause, which may lie before `step`. Within it, `run.step` is one less.
        repeated: Whether the replay showed the failure again. None if there was none to show, or no telling.
        replay: How the replay compared with the run: "same", "close", "differs", "unchecked" or "failed".
        bad_samples: The dataset indices that are blamed, over all ranks. `samples` has the details.
        indices: The dataset indices of the batch at `cause_step`, or else at `step`, in the order of the ranks.
        operation: The first to go bad, at `operation_step`, with its `module`, `file` and `line`.
        layers: Those whose gradient or update stands out in that batch's step.
        learning_rate: In that step, by optimizer and group.
        skip_steps: What to give to `Run(skip_steps=)` after the rewind.
        commands: What to type next, under "debug", "batch" and "rewind".
    """

    step: int | None
    symptom: str
    kind: str = "none"
    cause: str = ""
    cause_step: int | None = None
    repeated: bool | None = None
    replay: str | None = None
    replay_text: str = ""
    bad_samples: list[int] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    ranks: int = 1
    operation: Operation | None = None
    operation_step: int | None = None
    layers: list[Layer] = field(default_factory=list)
    learning_rate: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    remedy: str = ""
    skip_steps: list[int] = field(default_factory=list)
    commands: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [self.symptom, ""]
        for label, text in self._facts():
            lines += textwrap.wrap(text, 110, initial_indent=f"{label:<11}", subsequent_indent=" " * 11, **_WHOLE)
        lines += ["", *textwrap.wrap(self.remedy, 110, **_WHOLE)]
        purposes = {"debug": "stop in that step", "batch": "save its batch", "rewind": "go back before it"}
        lines += [f"  {purposes[key] + ':':<19}{command}" for key, command in self.commands.items()]
        if self.skip_steps:
            lines.append(f"  {'then leave it out:':<19}sl.Run(..., skip_steps={self.skip_steps})")
        return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip()

    def _facts(self) -> Iterator[tuple[str, str]]:
        yield "Replay", f"{self.replay}: {self.replay_text}" if self.replay else ""
        yield "Cause", self.cause
        described = [f"{self._name(x)}: {_holds(x)}" for x in self.samples if x.field]
        for place, text in enumerate(listed(described, 3, "\n").split("\n")):
            yield "" if place else "Samples", text
        if self.samples and not described:
            names = listed([self._name(x) for x in self.samples], 8)
            yield "Samples", f"{names}: the operation goes bad for no other sample"
        if self.operation is not None:
            when = "" if self.operation_step == self.cause_step else f" in step {self.operation_step}"
            yield "Operation", describe(self.operation, self.ranks) + when
        yield "Batch", f"indices {listed(self.indices, 12)}" if self.indices else ""
        if self.learning_rate or self.layers:
            yield "Layers", listed([_ratios(x) for x in self.layers], 3, "; ") or "none stands out"
        rates = [f"{rate:.3g} ({name})" for name, rate in self.learning_rate.items()]
        yield "Rate", listed(rates, 4)
        for note in self.notes:
            yield "Note", note

    def _name(self, sample: Sample) -> str:
        name = f"row {sample.row}" if sample.index is None else f"index {sample.index}"
        return name + (f" on rank {sample.rank}" if self.ranks > 1 else "")


_WHOLE: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}


def both_numbers(step: int) -> str:
    return f"step {step} (run.step == {step - 1})"


def number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.3g}"


def listed(items: Sequence[object], most: int, comma: str = ", ") -> str:
    return comma.join(map(str, items[:most])) + (f"{comma}and {len(items) - most} more" if len(items) > most else "")


def describe(operation: Operation, ranks: int) -> str:
    x = operation
    if not x.name:
        return f"none that was traced made the {x.value}"
    text = f"the backward pass of {x.name}" if x.backward else x.name
    text += f" in {x.module}" if x.module else ""
    if x.file:
        file = Path(x.file)
        text += f" at {file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{x.line}"
    outcomes = {
        "arrived": f"is the first to read the {x.value}",
        "written": f"writes {x.value}",
        "overflow": f"overflows {x.dtype} to {x.value}",
        "masked": "gives NaN for a row that is all -inf",
        "large": f"is the first to give far more than in the step before ({x.value})",
    }
    outcome = outcomes.get(x.how, f"gives {x.value}" + (" from a zero" if x.has_zero else ""))
    return f"{text} {outcome}" + (f" on rank {x.rank}" if ranks > 1 else "")


def _holds(sample: Sample) -> str:
    text = f"{sample.field} holds {number(sample.value or 0.0)}"
    return text + (f", where a usual batch spans {' to '.join(map(number, sample.usual))}" if sample.usual else "")


def _ratios(layer: Layer) -> str:
    ratios = {"gradient": layer.gradient, "update": layer.update}
    parts = [f"{what} {number(x)}{'x' * math.isfinite(x)}" for what, x in ratios.items() if x is not None]
    return f"{layer.name}: {', '.join(parts)}"
