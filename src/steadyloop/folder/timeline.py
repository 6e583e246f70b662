"""A run's past as its folder tells it: which start computed each step, and from which checkpoint it can be reached."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steadyloop.errors import DamagedCheckpointError, UsageError, whole_number
from steadyloop.folder import history, skips
from steadyloop.folder.checkpoints import CheckpointDirectory, SavedCheckpoint, step_in_name
from steadyloop.folder.names import telling_names
from steadyloop.folder.probes import Probe, read_probes
from steadyloop.folder.reading import read_state
from steadyloop.folder.skips import Skips

_ROWS_TO_JUDGE_BY, _FARTHEST = 3000, 1000


class Span(NamedTuple):
    """The steps after `after` that were computed under one config and process count. `start` is its latest."""

    after: int
    until: int
    start: dict[str, Any]


class Timeline:
    """It is read once, so a live run may have moved on since."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, (str, os.PathLike)):
            raise UsageError(f"folder is {folder!r}. Pass the folder of a run, such as 'runs/first'.")
        self.folder = Path(folder).expanduser()
        self.record, self.status = read_state(self.folder)
        self.skips = Skips.recorded(self.record)
        self._unreadable: dict[Path, Exception] = {}
        self.checkpoints = list(CheckpointDirectory(self.folder).newest_first(self._unreadable.__setitem__))[::-1]
        # Lines that ran after the last loop have left their mark on a checkpoint at the script's end.
        self.places = [x for x in self.checkpoints if x.resumable and x.meta["place"]["after"] != "script"]
        self.checkpoint_steps = sorted({saved.step for saved in self.places})

    @cached_property
    def last_step(self) -> int:
        newest = self.places[-1] if self.places else None
        rows = history.rows_after(self.folder, newest.meta["history"] if newest else history.START)
        ends = [start.get("end") for start in self.record["starts"][-1:]]
        steps = [end.get("step") for end in ends if isinstance(end, dict)] + self.checkpoint_steps
        return max([*(step for step in steps if type(step) is int), max((row["step"] for _, row in rows), default=0)])

    def require_step(self, name: str, step: Any, least: int, *, or_next: bool = False) -> int:
        """`or_next` also takes the step in which an unfinished run may have died."""
        number, last = whole_number(name, step, least), self.last_step
        if number > last + (or_next and self.status != "finished"):
            raise UsageError(
                f"{self.folder} has not got beyond step {last}, so it has no step {number}. Choose one from {least} to "
                f"{last}, or train on first."
            )
        return number

    def newest_up_to(self, step: int) -> SavedCheckpoint | None:
        """The checkpoint from which step `step` + 1 is nearest, or None for the top of the script."""
        found = next((saved for saved in reversed(self.places) if saved.step <= step), None)
        for path, error in self._unreadable.items():
            is_nearer = (found.step if found else 0) < step_in_name(path.name) <= step
            if is_nearer and not path.name.endswith("-best") and path.exists():
                raise unusable(path, error)
        return found

    def telling_names(self, step: int) -> set[str]:
        """Judged by the rows that follow the checkpoint before a step."""
        return telling_names(itertools.islice(self._rows_near(step), _ROWS_TO_JUDGE_BY))

    def _rows_near(self, step: int) -> Iterator[dict[str, Any]]:
        saved = self.newest_up_to(step)
        return (row for _, row in history.rows_after(self.folder, saved.meta["history"] if saved else history.START))

    def next_evidence(self, step: int, *, of_rows: int | None = None) -> int | None:
        """The first step from this one on that has a fingerprint of the state, or from `of_rows` on a telling value.

        It looks only as far as the config stays the same, and `_FARTHEST` steps.
        """
        until, names = next(self.spans(step - 1, step + _FARTHEST)).until, self.telling_names(step - 1)
        rows = itertools.takewhile(lambda row: row["step"] <= until, self._rows_near(step - 1))
        logged = (row["step"] for row in rows if row["step"] >= (of_rows or step) and not names.isdisjoint(row))
        printed = (x.step for x in self.probes if x.what == "state" and step <= x.step <= min(until, self.last_step))
        return min([*itertools.islice(logged, 1), *printed], default=None)

    @cached_property
    def probes(self) -> list[Probe]:
        return read_probes(self.folder, len(self.record["starts"]))[1]

    def kept_steps(self, near: int) -> str:
        """For a message: the steps that have a checkpoint."""
        steps = sorted(sorted(self.checkpoint_steps, key=lambda step: abs(step - near))[:20])
        if not steps:
            return "It has no checkpoints"
        others = len(self.checkpoint_steps) - len(steps)
        return f"It has checkpoints at steps {', '.join(map(str, steps))}" + (f" and {others} more" if others else "")

    def starts_up_to(self, step: int) -> list[dict[str, Any]]:
        """Those that made the first `step` steps what they are. At least one, for its command."""
        starts = [start for start in self.record["starts"] if not start.get("undone")]
        count = max((number for number, start in enumerate(starts, 1) if _begin(start) < max(step, 1)), default=1)
        return starts[:count]

    def spans(self, after: int, until: int) -> Iterator[Span]:
        """Those that hold the steps after `after` up to `until`, cut to these."""
        for span in self._spans:
            if span.after < until and span.until > after:
                yield Span(max(after, span.after), min(until, span.until), span.start)

    @cached_property
    def _spans(self) -> list[Span]:
        lasting: list[dict[str, Any]] = []
        for start in self.starts_up_to(1 << 53):  # A start takes back the steps after its checkpoint.
            lasting = [*(earlier for earlier in lasting if _begin(earlier) < _begin(start)), start]
        spans = [Span(0, 1 << 53, lasting[0] if lasting else {})]
        for start in lasting[1:]:
            last, changes = spans.pop(), start.get("changes")
            is_changed = isinstance(changes, list) and any(not str(x).startswith(f"{skips.NAME}:") for x in changes)
            if is_changed or start.get("world_size") != last.start.get("world_size"):
                spans += [last._replace(until=_begin(start)), Span(_begin(start), last.until, start)]
            else:
                spans.append(last._replace(start=start))
        return spans

    def _witness(self, step: int) -> dict[str, Any] | None:
        """The metadata of the nearest checkpoint that was taken under the same config as a step."""
        span = next(span for span in self._spans if step <= span.until)
        held = [x for x in self.places if span.after < x.step <= span.until]
        return min(held, key=lambda x: (x.step < step, abs(x.step - step))).meta if held else None

    def settings_of(self, step: int) -> dict[str, Any] | None:
        """The config and the seed under which a step was computed, unless all that held them is gone."""
        found = self._witness(step) or (self.record if step > self._spans[-1].after else None)
        return found and {"config": found["config"], "seed": found["seed"]}

    def conditions_of(self, step: int) -> dict[str, Any]:
        """The versions, hardware and counts under which a step was computed, as far as they are known."""
        if found := self._witness(step):
            return dict(found["conditions"])
        header, _ = read_probes(self.folder, len(self.record["starts"]))
        return dict(header["conditions"]) if header and step > self._spans[-1].after else {}


def _begin(start: dict[str, Any]) -> int:
    return step if type(step := start.get("step")) is int else 0


def unusable(checkpoint: Path, error: Exception) -> DamagedCheckpointError:
    cause = str(error).partition(" Restore it from")[0]
    return DamagedCheckpointError(
        f"{cause} Restore it from a backup, or move {checkpoint} out of the run, so that an earlier checkpoint is used."
    )
