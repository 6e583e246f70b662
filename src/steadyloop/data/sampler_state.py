"""Continue a sampler that has state of its own, or that reads tracked values, though it is read ahead.

An iterator cannot be saved. So a resume puts those values back to what they were as the pass began, draws the pass
again as far as it had been drawn, and then gives them their values of the checkpoint. The batches that had been drawn
and not yet trained on come from the checkpoint, since the values may have changed in between.
"""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

_NUMBERS = (bool, int, float, type(None))
Drawn = tuple[int, int, list[Any]]  # a batch's pass, its position within that, and its indices
Chunks = Callable[[int], Iterator[list[list[Any]]]]


class Stateful:
    """A data object with a state dict. Its plain numbers are kept too, since loading may do more than restore:

    some samplers take it as an order to skip, at their next pass, as many samples as they had yielded.
    """

    def __init__(self, owner: Any, *, since_now: bool = False, is_tracked: bool = False) -> None:
        """With `since_now`, a number that stays as it is now counts as a setting, which is the script's to give."""
        self.owner, self.is_tracked = owner, is_tracked
        self._settings = self._numbers() if since_now else {}

    def _numbers(self) -> dict[str, Any]:
        return {key: x for key, x in getattr(self.owner, "__dict__", {}).items() if type(x) in _NUMBERS}

    def state_dict(self) -> dict[str, Any]:
        numbers = {key: x for key, x in self._numbers().items() if self._settings.get(key, self) != x}
        return {"state": self.owner.state_dict(), "numbers": numbers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.owner.load_state_dict(state["state"])
        getattr(self.owner, "__dict__", {}).update(self._settings | state["numbers"])


def own_sources(layers: Iterable[Any]) -> dict[str, Stateful]:
    """For a feed that no run gives sources: the samplers whose state dict can be had."""
    sources: dict[str, Stateful] = {}
    for depth, layer in enumerate(layers):
        with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
            layer.state_dict()
            sources |= {f"@{depth}": Stateful(layer)} if hasattr(layer, "load_state_dict") else {}
    return sources


class Pass(NamedTuple):
    number: int
    first: int  # the number of its first batch
    opening: dict[str, Any]  # the sources' states as it began


class DrawnAhead:
    """The batches that a sampler has drawn for a feed. With no sources there is nothing to save.

    `sources` have `state_dict` and `load_state_dict`. Those that are tracked are restored by the run.
    """

    def __init__(self, sources: Mapping[str, Any], start: int, state: Any) -> None:
        self._sources, self._start = sources, start
        self._own = [name for name, x in sources.items() if type(x) is Stateful and not x.is_tracked]
        self.saved = state if isinstance(state, Mapping) and "passes" in state else None
        self._is_running = self._has_ended = False
        self._passes: deque[Pass] = deque()
        self._queue: deque[Drawn] = deque()
        self._oldest = 0  # the number of the batch at its head

    def _states(self) -> dict[str, Any]:
        return {name: copy.deepcopy(source.state_dict()) for name, source in self._sources.items()}

    def _load(self, states: Mapping[str, Any]) -> None:
        for name in [name for name in self._sources if name in states]:
            self._sources[name].load_state_dict(copy.deepcopy(states[name]))

    def state(self, done: int) -> dict[str, Any] | None:
        if not (self._is_running and self._sources):
            return None if self.saved is None else dict(self.saved)
        ahead = list(self._queue)[done - self._oldest :]
        indices = list(chain.from_iterable(batch for _, _, batch in ahead))
        are_numbers = all(issubclass(kind, (int, np.integer)) for kind in set(map(type, indices)))
        passes = list(self._passes)
        while len(passes) > 1 and passes[1].first <= done:
            del passes[0]
        return {
            "passes": [tuple(found) for found in passes],
            "sizes": np.array([len(batch) for _, _, batch in ahead], np.int64),
            "indices": np.array(indices, np.int64) if are_numbers else None,
            "has_ended": self._has_ended,
            "current": {name: copy.deepcopy(self._sources[name].state_dict()) for name in self._own},
        }

    def indices(self, number: int) -> list[Any]:
        """Those of a batch that has been drawn, and may not have been trained on yet."""
        return self._queue[number - self._oldest][2]

    def batches(self, chunks: Chunks, more: Callable[[int], bool], keep: int) -> Iterator[Drawn]:
        """From the start on. The last `keep` may not have been trained on yet.

        `chunks(number)` draws a pass, and `more(batches)` says after one of that length whether there is another.
        """
        self._passes.clear()
        self._queue.clear()
        drawing = self._draw(chunks, more)
        if self.saved is not None:
            self._catch_up(drawing, self.saved)
        upcoming, self._is_running = self._start, self.saved is not None
        while True:
            while upcoming >= self._oldest + len(self._queue):
                if next(drawing, None) is None:
                    return
                self._forget_before(min(upcoming - keep, self._oldest + len(self._queue)))
            self._is_running = True
            yield self._queue[upcoming - self._oldest]
            upcoming += 1
            self._forget_before(upcoming - keep)

    def _forget_before(self, number: int) -> None:
        while self._oldest < number:
            self._queue.popleft()
            self._oldest += 1
        while len(self._passes) > 1 and self._passes[1].first <= number:
            self._passes.popleft()

    def _draw(self, chunks: Chunks, more: Callable[[int], bool]) -> Iterator[bool]:
        """Fills the queue, and yields after each chunk."""
        openings = {found[0]: found for found in self.saved["passes"]} if self.saved else {}
        number, self._oldest = min(openings.values(), key=lambda found: found[0])[:2] if openings else (0, 0)
        while True:
            if number in openings:
                self._load(openings[number][2])
            first, position = self._oldest + len(self._queue), 0
            self._passes.append(Pass(number, first, self._states()))
            self._has_ended = False
            for chunk in chunks(number):
                for indices in chunk:
                    self._queue.append((number, position, indices))
                    position += len(indices)
                yield True
            self._has_ended = True
            yield True
            if not more(self._oldest + len(self._queue) - first):
                return
            number += 1

    def _catch_up(self, drawing: Iterator[bool], saved: Mapping[str, Any]) -> None:
        now, drawn = self._states() | saved["current"], self._start + len(saved["sizes"])
        goal = (saved["passes"][-1][0], saved["has_ended"], drawn)
        while next(drawing, False):
            self._forget_before(min(self._start, self._oldest + len(self._queue)))
            if (self._passes[-1].number, self._has_ended, self._oldest + len(self._queue)) >= goal:
                break
        self._load(now)
        if saved["indices"] is not None and len(self._queue) == len(saved["sizes"]) > 0:
            batches = np.split(saved["indices"], saved["sizes"].cumsum()[:-1])
            self._queue = deque((*was[:2], now.tolist()) for was, now in zip(self._queue, batches, strict=True))
