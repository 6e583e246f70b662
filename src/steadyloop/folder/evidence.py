"""Keep what one start computed past its checkpoint, for the next start to compare its own results with."""

from __future__ import annotations

import contextlib
import itertools
import shutil
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steadyloop.atomic import atomic_path
from steadyloop.checkpoint.store import discard
from steadyloop.errors import CheckpointError, FolderError
from steadyloop.folder import history
from steadyloop.folder.checkpoints import FINGERPRINTS
from steadyloop.folder.links import require_regular
from steadyloop.folder.probes import MAX_BYTES, STEPS_KEPT, Probe, read_probes, render
from steadyloop.folder.writing import RunFolder

REPEATED = "repeated.jsonl"
_ASIDE = ".unconfirmed"
_LINES_BEFORE_PRUNING = 400


@dataclass
class Earlier:
    header: dict[str, Any] | None = None  # under which config and conditions. None if the file cannot be used.
    probes: list[Probe] = field(default_factory=list)
    rows: bytes = b""  # lines of the history


class Evidence:
    """Rank 0's files. The first fingerprints after a checkpoint stay as long as it does, for replays to go by."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / FINGERPRINTS
        self._aside = folder.checkpoints.path / _ASIDE
        self._header: dict[str, Any] = {}
        self._lines: deque[tuple[int, bytes]] = deque()
        self._past: list[tuple[int, bytes]] = []  # of the steps before this start's checkpoint
        self._pruned, self._exists = 0, False

    def read(self, step: int, mark: Mapping[str, int]) -> Earlier:
        """What the latest start left past a checkpoint. Call it before the folder is changed."""
        found, starts = Earlier(), len(self._folder.record["starts"]) if self._folder.record else 0
        header, probes = read_probes(self._folder.path, starts)
        self._past = self._still_needed([(probe.step, render(probe)) for probe in probes if probe.step <= step], step)
        with contextlib.suppress(OSError, FolderError):
            found.rows = history.lines_after(self._folder.path, mark)
            if header is not None:
                found.header, found.probes = header, [probe for probe in probes if probe.step > step]
                found.rows += self._rows_kept_after(found.rows, step)
        return found

    def _still_needed(self, lines: list[tuple[int, bytes]], needed_after: int) -> list[tuple[int, bytes]]:
        """The oldest go first, if they would take up too much of the file."""
        kept = {step + later for step in (0, *self._folder.checkpoints.steps()) for later in range(1, STEPS_KEPT + 1)}
        lines = [line for line in lines if line[0] > needed_after or line[0] in kept]
        sizes = itertools.accumulate(len(line) for _, line in reversed(lines))
        return lines[len(lines) - sum(size < MAX_BYTES // 4 for size in sizes) :]

    def _rows_kept_after(self, rows: bytes, step: int) -> bytes:
        """Those of a still earlier start, which the latest was killed before repeating."""
        with contextlib.suppress(OSError, FolderError):
            last = max((row["step"] for row in history.rows_in(b"".join(rows.splitlines(True)[-2:]))), default=step)
            lines = require_regular(self._folder.path / REPEATED).read_bytes().splitlines(keepends=True)
            return b"".join(line for line in lines if any(row["step"] > last for row in history.rows_in(line)))
        return b""

    def begin(self, header: dict[str, Any], kept: Earlier) -> None:
        """Start the file anew, with what is `kept` in case this start is killed too. The start is recorded next."""
        self._header = header | {"start": len(self._folder.record["starts"]) + 1 if self._folder.record else 1}
        self._lines = deque((probe.step, render(probe)) for probe in kept.probes)
        with self._folder.writing():
            if kept.rows:
                with atomic_path(self._folder.path / REPEATED) as temporary:
                    temporary.write_bytes(kept.rows)
            else:
                (self._folder.path / REPEATED).unlink(missing_ok=True)
            if self._folder.record is not None:  # A folder with no record must stay empty.
                self._rewrite()

    def amend(self, conditions: dict[str, Any]) -> None:
        if conditions != self._header.get("conditions", conditions):
            self._header["conditions"] = conditions
            with contextlib.suppress(OSError, FolderError, CheckpointError), self._folder.writing():
                self._rewrite()

    def _rewrite(self) -> None:
        with atomic_path(self._path) as temporary:
            temporary.write_bytes(b"".join([render(self._header), *(line for _, line in (*self._past, *self._lines))]))
        self._exists = True

    def append(self, probes: Iterable[Probe], needed_after: int) -> None:
        """Those up to the step `needed_after` may go. A failure here ends no run: the next save reports the cause."""
        lines = [(probe.step, render(probe)) for probe in probes]
        if not lines and self._exists:
            return
        self._lines += lines
        with contextlib.suppress(OSError, FolderError, CheckpointError):
            self._folder.lock.check()
            if len(self._lines) > self._pruned + _LINES_BEFORE_PRUNING + (self._pruned + len(self._past)) // 2:
                self._past = self._still_needed(self._past, needed_after)
                self._lines = deque(self._still_needed(list(self._lines), needed_after))
                self._pruned = len(self._lines)
                self._rewrite()
            elif not self._path.exists():
                self._rewrite()
            elif lines:
                with require_regular(self._path).open("ab") as file:
                    file.writelines(line for _, line in lines)

    def forget(self, probes: Iterable[Probe]) -> None:
        """The comparison is over, so the earlier start's `probes`, rows and checkpoints can go."""
        for probe in probes:
            with contextlib.suppress(ValueError):
                self._lines.remove((probe.step, render(probe)))
        if not self._folder.lock.is_ours:
            return
        with contextlib.suppress(OSError):
            self._rewrite()
            (self._folder.path / REPEATED).unlink(missing_ok=True)
        shutil.rmtree(self._aside, ignore_errors=True)

    def set_aside(self, serial: int) -> None:
        """Keep the checkpoints that the resume is about to cut off."""
        with self._folder.writing():
            for saved in self._folder.checkpoints.all():
                if saved.serial > serial and not saved.names:
                    self._aside.mkdir(exist_ok=True)
                    discard(self._aside / saved.path.name)
                    saved.path.rename(self._aside / saved.path.name)

    def roll_back(self, first_serial: int, mark: Mapping[str, int], earlier: Earlier) -> None:
        """Undo this start, whose checkpoints count from `first_serial`. No save may be under way."""
        folder = self._folder
        with folder.writing():
            for saved in reversed(folder.checkpoints.all()):
                if saved.serial >= first_serial:
                    discard(saved.path)
            for path in sorted(self._aside.glob("[0-9]*")):
                path.rename(folder.checkpoints.path / path.name)
            folder.put_back(mark, earlier.rows)
            self._header = (earlier.header or self._header) | {"start": self._header["start"]}
            self._lines = deque((probe.step, render(probe)) for probe in earlier.probes)
        self.forget(())
