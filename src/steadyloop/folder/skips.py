"""The steps that a run leaves out, as `skip_steps` gives them and as run.json keeps them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from steadyloop.errors import UsageError, whole_number

NAME = "skip_steps"
LOGGED = "steadyloop/skipped"
MAX_SPANS = 10_000
_LAST = 1 << 53


@dataclass(frozen=True)
class Skips:
    """Sorted spans that do not touch, each with its first and its last step.

    >>> skips = Skips.parse([74, range(100, 120), 75])
    >>> str(skips), 119 in skips, skips.next_after(75), str(skips.between(74, 101))
    ('[range(74, 76), range(100, 120)]', True, 100, '[75, range(100, 102)]')
    """

    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, given: Any) -> Skips:
        is_one = isinstance(given, (range, str, bytes)) or not isinstance(given, Iterable)
        spans = list(itertools.islice(_spans([] if given is None else [given] if is_one else given), MAX_SPANS + 1))
        if len(spans) > MAX_SPANS:
            raise UsageError(f"{NAME} has over {MAX_SPANS:,} entries. Give steps in a row as one range(first, end).")
        return cls._joined(spans)

    @classmethod
    def recorded(cls, record: Mapping[str, Any] | None) -> Skips:
        return cls._joined((record or {}).get(NAME, ()))

    @classmethod
    def _joined(cls, spans: Iterable[Iterable[int]]) -> Skips:
        joined: list[tuple[int, int]] = []
        for first, last in sorted(map(tuple, spans)):
            if joined and first <= joined[-1][1] + 1:
                joined[-1] = joined[-1][0], max(last, joined[-1][1])
            else:
                joined.append((first, last))
        return cls(tuple(joined))

    def stored(self) -> dict[str, Any]:
        """Its entry of run.json."""
        return {NAME: list(map(list, self.spans))} if self.spans else {}

    def __or__(self, other: Skips) -> Skips:
        return self._joined([*self.spans, *other.spans])

    def __contains__(self, step: int) -> bool:
        return self.next_after(step - 1) == step

    def __str__(self) -> str:
        shown = [str(first) if first == last else f"range({first}, {last + 1})" for first, last in self.spans]
        return f"[{', '.join(shown)}]"

    def next_after(self, step: int) -> float:
        at = bisect.bisect_right(self.spans, step, key=lambda span: span[1])
        return max(step + 1, self.spans[at][0]) if at < len(self.spans) else math.inf

    def between(self, after: int, until: int = _LAST) -> Skips:
        cut = ((max(first, after + 1), min(last, until)) for first, last in self.spans)
        return Skips(tuple(span for span in cut if span[0] <= span[1]))


def _spans(entries: Iterable[Any]) -> Iterator[tuple[int, int]]:
    for entry in entries:
        if isinstance(entry, range) and entry and abs(entry.step) == 1:
            yield _step(min(entry[0], entry[-1])), _step(max(entry[0], entry[-1]))
        else:
            yield from ((_step(step), _step(step)) for step in (entry if isinstance(entry, range) else [entry]))


def _step(value: Any) -> int:
    return min(_LAST, whole_number(f"A step in {NAME}, where the first is 1 as in the history,", value, 1))
