"""Compare a replay's fingerprints and rows with the original run's, and say whether these are the same steps."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from steadyloop.checkpoint.fingerprints import Fingerprint
from steadyloop.checks.state_prints import UNTRACKED
from steadyloop.checks.verdict import (
    BATCH,
    LOGGED,
    SURE_AFTER,
    Circumstances,
    Comparison,
    Difference,
    label_of,
    wording_of,
)
from steadyloop.folder import names, skips
from steadyloop.folder.evidence import Earlier
from steadyloop.folder.probes import Probe

_ROUNDING, _ROUNDING_WITH_A_REASON = 1e-6, 1e-3  # relative, and only at the first step, since it grows


class ReplayComparison(Comparison):
    """The fingerprints decide as in a resume. But most steps have none, so logged values must count for more.

    A loss or an evaluation that differs always does. Another value may be a timing: it is let pass if its name says
    so, or if the state or a loss has repeated since. Otherwise nothing shows that the step is the same, and it counts.
    Once the state has repeated, a value that goes up and down does as well as a loss. A schedule would not.
    """

    def __init__(
        self,
        step: int,
        probes: list[Probe],
        rows: Iterator[dict[str, Any]],
        known: Circumstances,
        restored: Mapping[str, Fingerprint],
        ignore: Sequence[str],
        telling: Sequence[str],
    ) -> None:
        """Only the `telling` names count as evidence when they repeat."""
        self._telling = set(telling)
        super().__init__(step, Earlier(probes=probes), known, restored)
        self._rows, self._ignore = rows, ignore
        self._next_row, self._row_step = next(rows, None), -1
        self._doubts: dict[str, tuple[Difference, int]] = {}  # each with the step whose repeating would clear it
        self._loss: Difference | None = None  # the first
        self._latest: Difference | None = None  # the last loss that differs
        self._sure_until = -1
        self._trends: dict[str, tuple[float, bool | None, int]] = {}  # the last value, its direction, and the turns
        self._equal = 0
        self._evidence_until = 0

    def _counts(self, name: str) -> bool:
        is_ignored = name == skips.LOGGED or any(name == x or fnmatch.fnmatchcase(name, x) for x in self._ignore)
        return super()._counts(name) and not is_ignored

    def _add_value(self, step: int, name: str, was: Any, now: float) -> None:
        words, is_timing = names.words_in(name), names.is_timing(name)
        is_loss, repeated = "loss" in words and not is_timing, self._repeated[name]
        if was == now or (was != was and now != now):
            if name in self._telling:
                self._equal, self._evidence_until = self._equal + 1, step
            if len(repeated) < SURE_AFTER and now % 1:
                repeated.add(now)
            if math.isfinite(now) and now % 1 and not is_timing and (is_loss or self._wavers(name, now)):
                self._sure_until = step
            return
        size = abs(now - was) / max(abs(was), abs(now)) if isinstance(was, (int, float)) else math.nan
        detail = f"it was {was!r} and is now {now!r}"
        found = Difference(step, 0, LOGGED + name, detail, size=None if math.isnan(size) else size)
        if not is_timing and (is_loss or words & names.EVALUATION_WORDS or math.isnan(size)):
            self._loss, self._latest = self._loss or found, found
        elif is_timing:
            self._loose.setdefault(name, f"at step {step} {detail}")
        elif name not in self._doubts:
            # A loss comes before its step's update. So one that had always repeated needs a later loss to clear it.
            self._doubts[name] = found, step + (len(repeated) == SURE_AFTER)

    def _wavers(self, name: str, now: float) -> bool:
        before, was_rising, turns = self._trends.get(name, (now, None, 0))
        is_rising = was_rising if now == before else now > before
        self._trends[name] = now, is_rising, (turns := turns + (was_rising not in (None, is_rising)))
        return turns >= 2 and self._same_until > self._step

    def summary(self) -> dict[str, Any]:
        """As things stand. It is `sure` if no later step can make the outcome "same"."""
        has_state = self._same_until > self._step
        doubts, loose = [], dict(self._loose)
        for name, (found, cleared_at) in self._doubts.items():
            if self._sure_until >= cleared_at or (has_state and self._same_until >= found.step):
                loose[name] = f"at step {found.step} {found.detail}"
            else:
                doubts.append(found)
        proofs = [*self._differences, *filter(None, [self._loss])]
        until = max(self._evidence_until, self._same_until * has_state)
        facts = {"values": self._equal, "has_state": has_state, "until": until, "loose": loose}
        if not (found_all := self.in_order(proofs) or self.in_order(doubts)):
            return facts | {"outcome": "same" if self._equal or has_state else "unchecked"}
        first, limit = found_all[0], _ROUNDING_WITH_A_REASON if self._known.rounding else _ROUNDING
        at_first = [x for x in found_all if x.step == first.step]
        beyond = [x for x in at_first if x.size is None or x.size > limit]
        first = (beyond or at_first)[0]
        is_sure = any(not (x.restored and x.name.startswith(UNTRACKED)) for x in proofs)
        return facts | {
            "outcome": "differs" if beyond else "close",
            "sure": is_sure,
            "step": first.step,
            "name": label_of(first.name).strip("`"),
            "what": wording_of(first),
            "size": max(x.size or 0.0 for x in at_first),
            "cause": self.cause(first) if first.restored or first.name[0] == UNTRACKED or first.name == BATCH else None,
            "is_doubt": not proofs,
            "is_logging": first.name[0] == LOGGED and max(self._sure_until, self._same_until) >= first.step,
            "reasons": self._known.rounding,
            "latest": wording_of(self._latest) if self._latest and self._latest.step > first.step else None,
        }
