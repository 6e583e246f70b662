"""Delete the checkpoints that nothing needs any more, at a cost that does not grow with their number."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from steadyloop.checkpoint import manifest
from steadyloop.checkpoint.store import discard
from steadyloop.errors import whole_number
from steadyloop.folder.checkpoints import ENDING, STAGES_KEPT, CheckpointDirectory

Keep = int | Literal["thinned"]
_NEWEST_WHEN_THINNED = 3
_SCALES = 48  # No run has 2**48 steps.


def parse_keep(keep: Any) -> Keep:
    name = "keep, unless it is 'thinned'," if isinstance(keep, str) else "keep"
    return "thinned" if keep == "thinned" else whole_number(name, keep, 1)


class Rotation:
    """Counts the reasons to keep each checkpoint. It reads the folder once, and is told of each later checkpoint.

    A reason is a slot in a group: the `keep` newest that can be resumed, the ends of the last outermost loops, the
    best, and the newest of each name. A checkpoint that a resume may pass also keeps the best weights as of then.

    Thinning cuts the steps into stretches of 1, 2, 4, 8 and so on, and keeps the first checkpoint of the last two
    stretches of each length. What it drops is never wanted later, and it goes by the steps alone, so applying it to
    a whole folder gives what applying it all along would have. Those, and the ones that `is_kept` approves, are
    there to be gone back to, and so also keep the ends of loops and the named checkpoints as of then.
    """

    def __init__(
        self,
        directory: CheckpointDirectory,
        keep: Keep,
        is_kept: Callable[[Mapping[str, Any]], Any] = lambda meta: meta.get("kept"),
    ) -> None:
        self._directory, self._is_kept, self._thins = directory, is_kept, keep == "thinned"
        self._keep = _NEWEST_WHEN_THINNED if keep == "thinned" else keep
        self._forget()

    def _forget(self) -> None:
        self._sizes: dict[int, int | None] = {}  # of the manifests
        self._paths: dict[int, Path] = {}
        self._reasons: Counter[int] = Counter()
        self._groups: dict[tuple[str, Any], list[tuple[int, list[int]]]] = {}  # heaps, with the oldest slot first
        self._names: set[tuple[str, Any]] = set()  # those of the groups
        self._unneeded: set[int] = set()

    def committed(self, path: Path, meta: Mapping[str, Any]) -> None:
        if not self._paths or not self._newest_are_intact():
            self._read()
        elif path.name != ENDING:
            self._add(path, meta)
        for serial in sorted(self._unneeded):
            if not self._reasons[serial] and serial in self._paths:
                discard(self._paths.pop(serial))
                del self._reasons[serial], self._sizes[serial]
        self._unneeded.clear()

    def _read(self) -> None:
        self._forget()
        for saved in self._directory.all():
            self._add(saved.path, saved.meta)

    def needed(self) -> set[int]:
        """The serial numbers of the folder's checkpoints that would stay."""
        self._read()
        return set(+self._reasons)

    def _newest_are_intact(self) -> bool:
        """One that was deleted or cut short meanwhile must not take the place of an older one."""
        serials = [serial for serial, _ in self._groups.get(("recent", None), ())]
        return all(_manifest_size(self._paths[serial]) == self._sizes[serial] for serial in serials)

    def _add(self, path: Path, meta: Mapping[str, Any]) -> None:
        serial = meta["serial"]
        self._paths[serial], self._sizes[serial] = path, _manifest_size(path)
        self._unneeded.add(serial)
        for name in meta["names"]:
            self._names.add(("name", name))
            self._fill(("name", name), 1, serial, [serial])
        if meta["best"]:
            self._fill(("best", None), 1, serial, [serial])
        if place := meta.get("place"):
            needs = [x for x in (serial, meta["watch"]["checkpoint"]) if x is not None]
            self._fill(("recent", None), self._keep, serial, needs)
            if place["after"] == "loop":
                self._add_stage_end(place["stage"], needs)
            if place["after"] != "script" and (self._thins or self._is_kept(meta)):
                self._add_lasting(meta, needs)

    def _add_lasting(self, meta: Mapping[str, Any], own: list[int]) -> None:
        groups = [self._groups[key] for key in (*self._names, ("stage", None)) if key in self._groups]
        needs, step = sorted({*own, *(x for slots in groups for _, serials in slots for x in serials)}), meta["step"]
        if self._is_kept(meta):
            self._fill(("kept", step), 1, meta["serial"], needs)
        for scale in range(_SCALES if self._thins else 0):
            if all(stretch < step >> scale for stretch, _ in self._groups.get(("scale", scale), ())):
                self._fill(("scale", scale), 2, step >> scale, needs)

    def _add_stage_end(self, stage: int, needs: list[int]) -> None:
        """A loop whose bound was raised ends twice, and its later end replaces the earlier."""
        slots = self._groups.setdefault(("stage", None), [])
        for slot in [slot for slot in slots if slot[0] == stage]:
            slots.remove(slot)
            heapq.heapify(slots)
            self._release(slot[1])
        self._fill(("stage", None), STAGES_KEPT, stage, needs)

    def _fill(self, group: tuple[str, Any], size: int, age: int, needs: list[int]) -> None:
        slots = self._groups.setdefault(group, [])
        heapq.heappush(slots, (age, needs))
        self._reasons.update(needs)
        if len(slots) > size:
            self._release(heapq.heappop(slots)[1])

    def _release(self, serials: list[int]) -> None:
        self._reasons.subtract(serials)
        self._unneeded.update(serials)


def _manifest_size(path: Path) -> int | None:
    try:
        return (path / manifest.NAME).stat().st_size
    except OSError:
        return None
