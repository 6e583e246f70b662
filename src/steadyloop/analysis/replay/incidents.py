"""Choose the step to explain: the first loss that is not finite, or else the largest spike."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Literal

from steadyloop.errors import UsageError

Curve = list[tuple[int, float]]

_OWN_CHECK = r"(?i)\bnan\b|finite|\binf\b|diverge|FloatingPointError|AssertionError\s*$|SystemExit"
_FURTHEST = 1000  # steps by which an earlier spike may precede the trouble that it led to
_EVALUATION = {"val", "valid", "validation", "eval", "evaluation", "test", "dev", "best"}
_LOSSES = {"nll", "mse", "mae", "rmse", "ce", "bce", "xent", "cost", "objective", "error", "err", "ppl", "bpd"}
_OTHERS = {"lr", "rate", "norm", "scale", "acc", "accuracy", "time", "seconds", "perf", "steadyloop", "reward"}


@dataclass(frozen=True)
class Incident:
    """What the history shows at `step`. The trouble began after `calm`, and a replay must go as far as `until`."""

    kind: Literal["nonfinite", "weights", "raised", "spike", "calm", "unlogged"]
    step: int
    calm: int
    until: int
    name: str | None = None
    value: float | None = None
    usual: float | None = None
    rise: int | None = None  # the first logged step of the spike that it is part of, or that leads to it

    def shows_in(self, rows: Iterable[Mapping[str, Any]]) -> bool | None:
        """Whether these rows have the same failure at the same step. None if they lack that value."""
        values = [value for step, value in curves_of(rows).get(self.name or "", []) if step == self.step]
        if not values:
            return None
        if self.kind == "spike" and self.value is not None and self.usual is not None:
            return any(not value < (self.value + self.usual) / 2 for value in values)
        return not all(map(math.isfinite, values))


@dataclass
class _Spike:
    calm: int  # the last logged step before it
    first: int
    last: int
    peak: int
    height: float
    usual: float


def curves_of(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for row in rows:
        for name, value in row.items():
            is_number = isinstance(value, (int, float)) or value in ("NaN", "Infinity", "-Infinity")
            if is_number and row["step"] > 0 and name not in ("step", "epoch", "time"):
                curves.setdefault(name, []).append((row["step"], float(value)))
    return curves


def losses_among(curves: Mapping[str, Curve], metric: str | None = None) -> list[str]:
    """The training losses, with the main one first."""
    if metric is not None:
        if metric not in curves:
            raise UsageError(f"The history has no numbers named {metric!r}. Choose from {sorted(curves)}.")
        return [metric]
    words = {name: set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())) for name in curves}
    names = [name for name in curves if not words[name] & (_EVALUATION | _OTHERS)]
    names.sort(key=lambda name: (-len(curves[name]), len(words[name] - {"train", "total"})))
    fractions = [name for name in names if any(value % 1 for _, value in curves[name])]
    return [x for x in names if "loss" in words[x]] or [x for x in names if words[x] & _LOSSES] or fractions[:1]


def find_incident(
    curves: Mapping[str, Curve], losses: Sequence[str], record: Mapping[str, Any], step: int | None = None
) -> Incident | None:
    """None if no step was given, and the history shows nothing wrong."""
    end = (record.get("starts") or [{}])[-1].get("end") or {}
    refusal = re.search(r"NaN or infinite values\D*step (\d+)", error := str(end.get("error")))
    ruined = int(refusal[1]) if refusal else None  # the step of a checkpoint that was refused for its weights
    # A script may check its loss itself, and raise before it logs it.
    died = end.get("step") if end.get("status") == "failed" and re.search(_OWN_CHECK, error) else None
    raised = Incident("raised", died + 1, died, died + 1) if type(died) is int else None
    if step is not None:
        found = [_at(name, curves[name], step) for name in losses]
        worst = min(found, key=lambda x: ("nonfinite", "spike", "calm", "unlogged").index(x.kind), default=None)
        if step == ruined and (worst is None or worst.kind != "nonfinite"):
            return Incident("weights", step, step - 1, step)
        if raised and step == raised.step and (worst is None or worst.kind == "unlogged"):
            return raised
        return worst or Incident("unlogged", step, step - 1, step)
    bad = [(at, name) for name in losses for at, value in curves[name] if not math.isfinite(value)]
    if bad and (ruined is None or min(bad)[0] <= ruined):
        step, name = min(bad, key=lambda x: x[0])
        main = _at(name, curves[name], step)
        # Another value, such as the gradient's norm, may have gone first. One that recovers is a skipped overflow.
        first = min(_lasting(curves, step), key=lambda x: x.step, default=main)
        first = first if main.calm <= first.step < step else main
        return replace(first, calm=main.calm, until=step, rise=main.rise)
    if ruined is not None:
        return Incident("weights", ruined, ruined - 1, ruined)
    if raised:
        return raised
    for name in losses:
        if spikes := _spikes(curves[name]):
            return _at(name, curves[name], max(spikes, key=lambda x: x.height - x.usual).peak)
    return min(_lasting(curves, math.inf), key=lambda x: x.step, default=None)


def _lasting(curves: Mapping[str, Curve], until: float) -> Iterable[Incident]:
    """The values that were finite once, and have not been since."""
    for name, curve in curves.items():
        finite = [index for index, (step, value) in enumerate(curve) if step <= until and math.isfinite(value)]
        if finite and (later := curve[finite[-1] + 1 :]) and later[0][0] <= until:
            yield _at(name, curve, later[0][0])


def _at(name: str, curve: Curve, step: int) -> Incident:
    before = [(at, value) for at, value in curve if at < step and math.isfinite(value)]
    values = [value for at, value in curve if at == step]
    value = max(values, key=lambda x: x if math.isfinite(x) else math.inf, default=None)
    calm, usual = (before[-1][0], median(x for _, x in before[-9:])) if before else (0, None)
    is_finite = value is not None and math.isfinite(value)
    spikes = _spikes([*before, (step, value)] if value is not None and is_finite else before)
    is_within = bool(spikes) and spikes[-1].last >= (step if is_finite else before[-3:][0][0])
    calm, usual, rise = (spikes[-1].calm, spikes[-1].usual, spikes[-1].first) if is_within else (calm, usual, None)
    for spike in reversed(spikes[-10:] if is_within or not is_finite else []):  # A loss that never came down again
        lowest = min(x for at, x in [*before, (step, math.inf)] if at >= spike.first)
        if spike.first > step - _FURTHEST and lowest > spike.usual + abs(spike.usual) / 2:
            calm, usual, rise = spike.calm, spike.usual, spike.first
    if value is None:
        return Incident("unlogged", step, step - 1, step, name, None, usual)
    if is_finite and not is_within:
        return Incident("calm", step, step - 1, step, name, value, usual)
    return Incident("spike" if is_finite else "nonfinite", step, calm, step, name, value, usual, rise)


def _spikes(curve: Curve) -> list[_Spike]:
    """The stretches in which the curve is far above its recent level, measured by how far it commonly rises."""
    spikes: list[_Spike] = []
    level: deque[float] = deque(maxlen=9)
    rises: deque[float] = deque(maxlen=100)
    previous, high, calm = 0, 0, math.inf  # the step before, and how many values have been high or calm
    for step, value in (point for point in curve if math.isfinite(point[1])):
        usual = median(level) if len(level) >= 3 else value
        is_high = value - usual > 0.05 * abs(usual)
        if is_high:
            # A few values say little about the noise, and ones that only fell say nothing.
            noise = max(sorted(rises)[len(rises) * 19 // 20], abs(usual) / len(rises) ** 2)
            is_high = value - usual > 4 * noise * (1 + 10 / len(rises))
        if is_high:
            if calm > 2:
                spikes.append(_Spike(previous, step, step, step, value, usual))
                high = 0
            elif value > spikes[-1].height:
                spikes[-1].peak, spikes[-1].height = step, value
            spikes[-1].last, high = step, high + 1
        if not is_high or high > 50:  # By then it is the new level.
            rises.extend([max(0.0, value - level[-1])] if level else [])
            level.append(value)
        previous, calm = step, 0 if is_high else calm + 1
    return spikes
