"""Follow a failure back from where the history shows it to its cause."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from steadyloop.analysis.replay.explanation import Operation, Sample
from steadyloop.analysis.replay.incidents import Incident
from steadyloop.analysis.replay.measured import Step, before, limit, not_finite, outliers, usual

_JUMP = 2  # The rate has jumped if it grows this many times in one step.


@dataclass
class Course:
    """How the failure came about, by the light probes."""

    onset: Step  # the first step of the trouble
    failure: Step  # the first with a value that is not finite, or else the onset
    is_finite: bool
    jump: tuple[Step, str, float] | None  # the step that raised a rate, the rate's name, and what it was before


@dataclass
class Cause:
    kind: str
    step: Step
    samples: list[Sample] = field(default_factory=list)
    operation: Operation | None = None


def course_of(incident: Incident, steps: Sequence[Step]) -> Course | None:
    """None for a healthy step."""
    last, from_the_start = steps[-1], steps[0].broken("broken_before")
    broken = next((x for x in steps if x.broken() - from_the_start), None)
    if broken is None and incident.kind in ("calm", "weights"):
        return None
    if broken is None and incident.kind == "unlogged" and not limit_before(steps, last) < last.gradient < math.inf:
        return None
    # A logged value may be the mean of the steps since the one before.
    suspects = [x for x in steps if x.number > incident.calm] or [last]
    if is_finite := broken is None and incident.kind not in ("nonfinite", "raised"):
        high = [x for x in suspects if limit_before(steps, x) < x.gradient < math.inf]
        failure = max(high, key=lambda x: x.gradient) if high else last
    else:
        dropped = [x for x in suspects if not math.isfinite(x.gradient) and not_finite(x, before(steps, x))]
        failure = broken or next(iter(dropped), last)
    onset = _onset(steps, failure, is_finite)
    # The loss may show a rise before the gradient does.
    onset = next((x for x in steps if x.number == incident.rise and x.number < onset.number), onset)
    jump = _jump(steps, onset, is_sudden=onset is failure and not is_finite)
    return Course(onset, onset if is_finite else failure, is_finite, jump)


def limit_before(steps: Sequence[Step], step: Step) -> float:
    return limit(x.gradient for x in before(steps, step))


def _onset(steps: Sequence[Step], failure: Step, is_finite: bool) -> Step:
    """The earliest step since which the gradient has stood out, with no more than two calm steps in a row."""
    earlier = [x for x in steps if x.number < failure.number and 0 < x.gradient < math.inf]
    for index, step in enumerate(earlier):
        if step.gradient > (bound := limit_before(steps, step)):
            marks = "".join("x" if x.gradient > bound else "." for x in earlier[index:])
            # A single high gradient before a sudden NaN is chance, unless it also made a large update.
            is_harmless = marks.count("x") == 1 and not is_finite and _update_ratio(steps, step) < 4
            if "..." not in marks and not is_harmless:
                return step
    return failure


def _update_ratio(steps: Sequence[Step], step: Step) -> float:
    return step.update / (usual(x.update for x in before(steps, step)) or math.inf)


def _jump(steps: Sequence[Step], onset: Step, is_sudden: bool) -> tuple[Step, str, float] | None:
    """The last jump of a rate that can have led to the onset. `is_sudden` if that is a NaN out of the blue."""
    # A step's own rate acts after its loss and its gradient.
    is_in_update = math.isfinite(onset.gradient) and bool(onset.broken())
    found, latest = None, 0
    for step in [*before(steps, onset), *([onset] if is_in_update else [])]:
        earlier, since = before(steps, step), [x for x in steps if step.number <= x.number < onset.number]
        for name, rate in step.rates.items() if earlier else ():
            was = earlier[-1].rates.get(name, math.inf)
            if not rate or rate < _JUMP * was or _is_warming(steps, step, name, rate - was):
                continue
            if len(since) > 3:  # Then the rate must have stayed far up, or the gradient have begun to grow.
                is_growing = since[-1].gradient > 1.5 * (usual(x.gradient for x in earlier[-10:]) or math.inf)
                lowest = min(x.rates.get(name, 0.0) for x in since)
                can_be = not is_sudden and (lowest > 5 * was or (is_growing and lowest > 1.5 * was))
            else:
                can_be = not is_sudden or rate >= 10 * was
            if can_be:
                found, latest = found if found and step.number <= latest + 1 else (step, name, was), step.number
    return found


def _is_warming(steps: Sequence[Step], step: Step, name: str, rise: float) -> bool:
    """A warm-up's first steps also double the rate, but their neighbours add as much."""
    rates = [x.rates.get(name, 0.0) for x in steps if -2 <= x.number - step.number <= 1]
    return sum(rise / 2 < b - a < rise * 2 for a, b in pairwise(rates)) > 1


def cause_of(course: Course, steps: Sequence[Step], traced: Step | None) -> Cause:
    """`traced` is the step of the failure, with its operations."""
    onset, failure = course.onset, course.failure
    ends = ["large loss"] if course.is_finite else ["loss", "gradient", "weight", "number"]
    if course.is_finite and failure.gradient > limit_before(steps, failure):
        ends.append("large gradient")
    origins = _origins(traced, ends) if traced else []
    origin = origins[0][1] if origins else {}
    operation = _operation(*origins[0]) if origins else None
    if not course.is_finite and origin.get("how", "arrived") in ("arrived", "written"):
        samples = not_finite(failure, before(steps, failure))
        alike = [x for x in samples if repr(x.value) == origin.get("value", "").lower()]
        fields = {x.field for x in alike}
        alike = [x for x in samples if x in alike or (x.field in fields and x.value != -math.inf)]
        if origin.get("is_usual") and origin["how"] == "arrived":  # as padding, which has got past its mask
            owners = {(x.rank, x.row) for x in _owners(origins, failure)}
            alike = alike or [x for x in not_finite(failure, []) if (x.rank, x.row) in owners]
        if samples := alike or ([] if origin else samples):
            return Cause("nonfinite_sample", failure, _placed(samples, traced), operation)
    far = outliers(onset, before(steps, onset))
    if origin and onset is failure:  # Large values do not explain what went bad in another sample.
        owners = {(rank, x) for rank, found in origins for x in found["owners"]}
        is_theirs = any((x.rank, x.row if x.index is None else x.index) in owners for x in far)
        far = far if is_theirs or (not owners and origin["how"] in ("large", "overflow")) else []
    if course.jump and not (far and onset.number - course.jump[0].number > 3):
        return Cause("rate_jump", course.jump[0], [], None if course.is_finite else operation)
    if far:
        return Cause("outlier_sample", onset, _placed(far, traced), operation)
    if onset is not failure:
        return Cause("divergence", onset, [], operation)
    if operation is None:
        return Cause("unknown", onset, [], operation)
    kinds = {"overflow": "overflow", "masked": "masked_row", "arrived": "nonfinite_input", "large": "large_value"}
    # Where activations have grown slowly, the sample that overflows first is not at fault.
    is_chance = origin["how"] == "overflow" and not origin["is_sudden"]
    samples = [] if is_chance else _owners(origins, failure)
    return Cause(kinds.get(origin["how"], "operation"), failure, samples, operation)


def _placed(samples: list[Sample], traced: Step | None) -> list[Sample]:
    """A row of the model's input has the index of that row of the batch, unless the script reorders them."""
    is_sure = traced is not None and not any(rank.get("reordered") for rank in traced.ranks)
    return [x if is_sure or not str(x.field).startswith("input ") else replace(x, index=None) for x in samples]


def _origins(step: Step, ends: Sequence[str]) -> list[tuple[int, Mapping[str, Any]]]:
    """The origin on each rank where the failure began. The others only received it through a collective."""
    found = []
    for rank in step.ranks:
        origins = rank.get("origins", {})
        if (end := next((x for x in ends if x in origins), None)) is None:
            continue
        origin = origins[end]
        if origin["how"] == "arrived" and end != "loss" and not origin["owners"]:
            origin = origins.get("backward", origin)
        is_received = origin["how"] == "arrived" and not _owners([(rank["rank"], origin)], step)
        found.append(((ends.index(end), is_received), rank["rank"], origin))
    first = min((order for order, _, _ in found), default=None)
    return [(rank, origin) for order, rank, origin in found if order == first]


def _operation(rank: int, origin: Mapping[str, Any]) -> Operation:
    details = {key: origin[key] for key in ("how", "value", "dtype", "has_zero")}
    return Operation(**origin["site"], rank=rank, **details)


def _owners(origins: Sequence[tuple[int, Mapping[str, Any]]], step: Step) -> list[Sample]:
    """The samples in whose rows the operation went bad. If that is most of a batch, the fault is not theirs."""
    samples: list[Sample] = []
    for rank, origin in origins:
        event = next(x for x in step.ranks if x["rank"] == rank)
        indices = event["indices"]
        size = len(indices) or max((len(x["low"]) for x in event["fields"].values()), default=0)
        if len(origin["owners"]) <= max(1, size // 2):
            known = [(x, indices.index(x)) for x in origin["owners"] if x in indices]
            rows = known if indices else [(None, x) for x in origin["owners"]]
            samples += [Sample(index, rank, row) for index, row in rows]
    return samples
