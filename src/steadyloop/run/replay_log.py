"""Record `run.state` and evaluation results between loops, so that a resumed script gets the same values."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from steadyloop import randomness
from steadyloop.checkpoint.encoding import PartlyEncodedDict, copy_value, encode
from steadyloop.checkpoint.json_text import JsonItems
from steadyloop.checkpoint.objects import load_random_state
from steadyloop.folder.checkpoints import STAGES_KEPT
from steadyloop.run.cursor import LoopPath
from steadyloop.state.saved_state import Containers, SavedState, is_small

T = TypeVar("T")
_DRAWS = "@random"
_STAGES_WITH_DRAWS = 16  # Besides the last ones. Later ones are epochs written with range(), and would add up.


@dataclass
class Segment:
    """What the lines between two loops began with, and the results that they were given."""

    state: SavedState | None = None
    calls: list[tuple[str, Any]] = field(default_factory=list)  # such as ("run.mean('loss')", 0.5)
    late: dict[str, Any] = field(default_factory=dict)  # results from before the loop was known to have ended
    objects: dict[str, Any] = field(default_factory=dict)  # the small tracked objects

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Segment:
        return cls(SavedState.from_stored(stored["state"]), stored["calls"], stored["late"], stored["objects"])

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"state": self.state and self.state.stored()}

    def drop_draws(self) -> None:
        self.objects, self.calls = {}, [entry for entry in self.calls if not entry[0].startswith(_DRAWS)]
        self.late = {call: result for call, result in self.late.items() if not call.startswith(_DRAWS)}

    def drop_large_values(self) -> None:
        self.calls = [(call, result if is_small(result) else None) for call, result in self.calls]
        self.late = {call: result for call, result in self.late.items() if is_small(result)}
        if self.state is not None:
            self.state.drop_large_values()


class ReplayLog:
    """The segments that a resume would run again: all at the top level, and those of the current epoch.

    Every checkpoint carries them. So those before the kept stages hold on to small values only, or a script with a
    loop per epoch would store each epoch's predictions again at every save, and they are encoded only once.
    """

    def __init__(
        self, state: dict[Any, Any], stored: Mapping[LoopPath, Any] | None = None, *, with_draws: bool = False
    ) -> None:
        """`with_draws` also records the global generators, where no seed from the position can bring them back."""
        self.state, self._with_draws = state, with_draws
        self.load({(0,): Segment(SavedState()).stored()} if stored is None else stored)
        self._current = self._segments[(0,)]
        # The calls of the current segment or iteration.
        self.calls: list[tuple[str, Any]] = self._current.calls if stored is None else []

    def load(self, stored: Mapping[LoopPath, Any]) -> None:
        self._segments = {path: Segment.from_stored(segment) for path, segment in stored.items()}
        self._recent: deque[LoopPath] = deque(sorted(path for path in self._segments if len(path) == 1))
        self._in_epoch = [path for path in self._segments if len(path) > 1]
        self._encoded = JsonItems()

    def stored(self) -> PartlyEncodedDict:
        return PartlyEncodedDict(self._encoded, {path: segment.stored() for path, segment in self._segments.items()})

    def record(self, path: LoopPath, at_open: Containers, objects: dict[str, Any], *, late: bool = False) -> None:
        """Start recording a segment. After a `late` close its lines have run already, among the last calls."""
        objects = objects | {_DRAWS: randomness.get_state()} if self._with_draws else objects
        self._current = Segment(SavedState.of(self.state, at_open), [], dict(self.calls) if late else {}, objects)
        self.calls = self._current.calls
        while self._in_epoch and (len(path) == 1 or path[-1] == 0):  # Earlier epochs are never replayed.
            self._segments.pop(self._in_epoch.pop(), None)
        if path not in self._segments:
            (self._recent if len(path) == 1 else self._in_epoch).append(path)
        self._segments[path] = self._current
        while len(path) == 1 and self._recent[0][0] < path[0] - STAGES_KEPT:
            self._retire(self._recent.popleft())

    def _retire(self, path: LoopPath) -> None:
        self._segments[path].drop_large_values()
        if path[0] >= _STAGES_WITH_DRAWS:
            self._segments[path].drop_draws()
        encoded = encode([path, self._segments[path].stored()], "run.state")
        if not encoded.blocks:  # Tensors go to a file of their own at each save.
            self._encoded = self._encoded.plus(encoded.document["value"])
            del self._segments[path]

    def replay(self, path: LoopPath) -> dict[str, Any]:
        """Enter a recorded segment again, and return the `objects` that it began with."""
        self.calls = []
        self._current = self._segments.get(path) or Segment()
        if self._current.state is not None:
            self._current.state.restore(self.state)
        objects = dict(self._current.objects)
        if _DRAWS in objects:
            load_random_state(objects.pop(_DRAWS))
        return objects

    def begin_iteration(self) -> None:
        self.calls = []

    def drawn_result(self, call: str, compute: Callable[[int], T], *, replaying: bool) -> T:
        """The `result` of a call that draws from the global generators, which a replay must then move on as well."""
        result = self.result(call, compute, replaying=replaying)
        if self._with_draws:
            load_random_state(self.result(f"{_DRAWS} {call}", lambda _: randomness.get_state(), replaying=replaying))
        return result

    def result(self, call: str, compute: Callable[[int], T], *, replaying: bool) -> T:
        """The recorded result in a replay, else `compute(n)`, where this is the segment's n-th such call."""
        repeat = sum(made == call for made, _ in self.calls)
        recorded = None
        if replaying:
            results = [result for made, result in self._current.calls if made == call]
            recorded = results[repeat] if repeat < len(results) else self._current.late.get(call)
        result: T = compute(repeat) if recorded is None else copy_value(recorded, call)
        self.calls.append((call, copy_value(result, call) if recorded is None else recorded))
        return result
