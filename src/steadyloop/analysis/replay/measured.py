"""Put the ranks' probes together, and compare a step with those before it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any

from steadyloop.analysis.replay.explanation import Layer, Sample

_REFERENCE = 30  # how many steps before one show what is usual
_STANDS_OUT = 4


@dataclass
class Step:
    number: int
    ranks: list[Mapping[str, Any]]  # their "probed" events

    def norms(self, what: str) -> dict[str, float]:
        """Of each layer's "gradients" or "updates"."""
        found: dict[str, float] = {}
        for key, text in (item for rank in self.ranks for item in rank.get(what, {}).items()):
            layer = key.rpartition(".")[0] if key.endswith((".weight", ".bias")) else key
            found[layer] = math.hypot(found.get(layer, 0.0), float(text))
        return found

    @cached_property
    def gradient(self) -> float:
        return math.hypot(*self.norms("gradients").values())

    @cached_property
    def update(self) -> float:
        return math.hypot(*self.norms("updates").values())

    @property
    def rates(self) -> dict[str, float]:
        return dict(self.ranks[0].get("rates", {}))

    def broken(self, when: str = "broken") -> set[str]:
        """The weights that are not finite after it, or with "broken_before" as it begins."""
        return {key for rank in self.ranks for key in rank.get(when, ())}

    @property
    def is_dropped(self) -> bool:
        """Whether its gradient was not finite and its update was left out, as a loss scaler does."""
        return not math.isfinite(self.gradient) and self.update == 0

    def fields(self) -> Iterator[tuple[int, str, dict[str, Any]]]:
        for rank in self.ranks:
            for name, field in rank["fields"].items():
                if field["source"] == "input" and len(field["low"]) == len(rank["indices"]):
                    field = field | {"indices": rank["indices"]}
                yield rank["rank"], name, field


def steps_of(events: Iterable[Mapping[str, Any]]) -> list[Step]:
    found: dict[int, dict[int, Mapping[str, Any]]] = {}
    for event in events:
        if event["event"] == "probed":
            found.setdefault(event["step"], {})[event["rank"]] = event
    return [Step(number, [ranks[rank] for rank in sorted(ranks)]) for number, ranks in sorted(found.items())]


def before(steps: Sequence[Step], step: Step) -> list[Step]:
    place = bisect.bisect_left(steps, step.number, key=lambda x: x.number)
    return list(steps[max(0, place - _REFERENCE) : place])


def usual(values: Iterable[float]) -> float | None:
    known = [x for x in values if 0 < x < math.inf]
    return median(known) if known else None


def limit(values: Iterable[float]) -> float:
    """Above this, a norm stands out from these. Norms that scatter widely set a high limit."""
    logs = [math.log(x) for x in values if 0 < x < math.inf]
    if len(logs) < 3:
        return math.inf
    middle = median(logs[-10:])
    spread = median(abs(a - b) for a, b in pairwise(logs))
    return math.exp(min(700.0, middle + max(math.log(_STANDS_OUT), 4 * spread)))


def standing_out(step: Step, earlier: Sequence[Step]) -> list[Layer]:
    """The layers whose gradient or update stands out, the furthest first."""
    ratios: dict[str, dict[str, float]] = {}
    for what in ("gradients", "updates"):
        past = [x.norms(what) for x in earlier]
        for layer, norm in step.norms(what).items():
            values = [x.get(layer, 0.0) for x in past]
            if not math.isfinite(norm) or norm > limit(values):
                ratios.setdefault(layer, {})[what] = norm / (usual(values[-10:]) or 1.0)
    order = sorted(ratios, key=lambda layer: -max(x if math.isfinite(x) else math.inf for x in ratios[layer].values()))
    return [Layer(layer, ratios[layer].get("gradients"), ratios[layer].get("updates")) for layer in order]


def not_finite(step: Step, earlier: Sequence[Step]) -> list[Sample]:
    """The samples with a NaN or an infinity, unless earlier batches had the like and came to no harm."""
    harmless = (field for x in earlier if math.isfinite(x.gradient) and x.gradient for field in x.fields())
    common = {(name, kind) for _, name, field in harmless for kinds in field["holds"] for kind in kinds}
    found = [
        (field["source"], Sample(field["indices"][row], rank, row, name, float(kind)))
        for rank, name, field in step.fields()
        for row, kinds in enumerate(field["holds"])
        for kind in kinds
        if (name, kind) not in common
    ]
    return _nearest_the_data(found)


def outliers(step: Step, earlier: Sequence[Step]) -> list[Sample]:
    """The samples that lie far outside the earlier batches, or else outside the rest of their own."""
    past: dict[str, list[list[float]]] = {}
    for _, name, field in (field for x in earlier for field in x.fields()):
        past.setdefault(name, []).append([x for x in (*field["low"], *field["high"]) if x is not None])
    found = []
    for rank, name, field in step.fields():
        rows = [[x for x in ends if x is not None] for ends in zip(field["low"], field["high"], strict=True)]
        groups = list(filter(None, past.get(name, []) if len(past.get(name, [])) >= 3 else rows))
        if len(groups) < 3:
            continue
        centre = median((min(x) + max(x)) / 2 for x in groups)
        reaches = sorted(filter(None, (max(abs(x - centre) for x in group) for group in groups)))
        if not reaches:
            continue
        # Not the greatest reach, which may be this same sample in the last epoch. Heavy tails widen the bound.
        near, far = reaches[len(reaches) * 3 // 10], reaches[(len(reaches) - 1) * 8 // 10]
        bound = 3 * far * max(1.0, min(far / near, 30.0)) ** 2
        typical = (median(map(min, groups)), median(map(max, groups)))
        for row, ends in enumerate(rows):
            if abs((value := max(ends, key=lambda x: abs(x - centre), default=centre)) - centre) > bound:
                found.append((field["source"], Sample(field["indices"][row], rank, row, name, value, typical)))
    return _nearest_the_data(found)


def _nearest_the_data(found: Sequence[tuple[str, Sample]]) -> list[Sample]:
    """The model's inputs count only where the batch shows nothing, since the script may have reordered them."""
    return [x for source, x in found if source == "batch"] or [x for _, x in found]
