"""Run a script from a checkpoint to a later step, in a scratch folder, and find out whether it is the same step."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyloop.analysis.relaunch import Relaunch, agrees, command_of, words_of
from steadyloop.analysis.replay.result import Replay, worded
from steadyloop.analysis.replay.scratch import scratch_folder
from steadyloop.analysis.verify.launch import Event, Start, start_once
from steadyloop.config.snapshot import Difference, differences
from steadyloop.errors import DamagedCheckpointError, FolderError, UsageError
from steadyloop.folder import history, probes
from steadyloop.folder.branching import Layout, Point
from steadyloop.folder.checkpoints import FINGERPRINTS, CheckpointDirectory
from steadyloop.folder.record import identity_of, read_record
from steadyloop.folder.timeline import Span, Timeline
from steadyloop.trackers.wording import duration

Command = Sequence[str | os.PathLike[str]] | str
BATCH = "batch.pt"
_MADE_UP = re.compile(r"\d\d\D?\d\d\D?\d\d|[0-9a-f]{8}")  # a time or an id in a folder's name
_GO_ON = "go-on"
_SECONDS_BETWEEN_LINES = 5.0


@dataclass
class Trip:
    """What one `go` has found. It takes a launch for each config that the run had on the way."""

    replay: Replay
    events: list[Event] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # of the config that the script had, against the original's
    batch: Path | None = None
    saved: Point | None = None  # the checkpoint that `save_at` asked for


@dataclass(frozen=True)
class _Wishes:
    probes: Mapping[str, Any] | None = None
    batch: bool = False
    pdb: int | None = None


class Visitor(contextlib.ExitStack):
    """Replays one run any number of times. What these leave stays until the `with` block ends."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        command: Command | None = None,
        yes: bool = False,
        scratch: str | os.PathLike[str] | None = None,
        ignore: Sequence[str] = (),
        verbose: bool = False,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__()
        self.timeline = Timeline(folder)
        self._command = None if command is None else words_of(command)
        self._yes, self._scratch, self._verbose = yes, scratch, verbose
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self._progress = progress or (lambda _: None)
        self._root: Path | None = None
        self._numbers = itertools.count(1)
        self._points: list[Point] = []
        self._agreed: list[Relaunch] = []

    def go(
        self,
        step: int,
        *,
        since: int | None = None,
        probes: Mapping[str, Any] | None = None,
        save_at: int | None = None,
        patient: bool = False,
        batch: bool = False,
        pdb: int | None = None,
    ) -> Trip:
        """Replay through `step`, beginning before `since`. Unless `patient`, it ends once it is sure to differ."""
        timeline = self.timeline
        timeline.require_step("step", step, 1, or_next=True)
        point = self._start_for(min(step, since or step))
        spans = list(timeline.spans(point.step, step))
        self.confirm(spans)
        self._announce(point, step)
        trips: list[Trip] = []
        for span in spans:
            is_last = span is spans[-1]
            wishes = _Wishes(probes, batch and is_last, pdb if is_last else None)
            wanted = span.until if not is_last else save_at if span.after < (save_at or 0) <= step else None
            trips.append(trip := self._leg(point, span, wanted, wishes, patient or pdb is not None))
            if trip.saved is None or (trip.replay.outcome == "differs" and not patient and pdb is None):
                break
            self._points.append(point := trip.saved)
        return _joined(trips, step)

    def forget(self) -> None:
        """Free what the replays so far have left in the scratch folder."""
        self.close()
        self._root, self._points = None, []

    def _start_for(self, step: int) -> Point:
        own = Point(self.timeline.newest_up_to(step - 1))
        return max([own, *(x for x in self._points if x.step < step)], key=lambda point: point.step)

    def confirm(self, spans: Sequence[Span]) -> None:
        """Ask about all recorded commands that these need, before any of them runs."""
        for span in spans if self._command is None else ():
            if (plan := self._plan(span)) not in self._agreed:
                lines = [f"directory  {shlex.quote(str(plan.directory))}", f"command    {shlex.join(plan.command)}"]
                warning = "It runs in a scratch folder, but what it writes to paths of its own is written as usual."
                if not self._yes and not agrees("Run it?", [*lines, warning]):
                    raise UsageError("Nothing was run or changed. To use another command, give it after --.")
                self._agreed.append(plan)

    def _plan(self, span: Span) -> Relaunch:
        if self._command is not None:
            return Relaunch(self._command, Path.cwd(), self.timeline.status, False)
        # With pieces, one process computes what any number did.
        start = span.start | ({"world_size": 1} if "pieces" in self.timeline.conditions_of(span.after + 1) else {})
        return command_of(self.timeline.folder, start, self.timeline.status, to_replay=True)

    def _announce(self, point: Point, step: int) -> None:
        seconds, times = 0.0, [x["time"] for x in self.timeline.record["starts"] if type(x.get("time")) is float]
        rows = ((row["step"], row["time"]) for row in self._original_rows(point, step) if "time" in row)
        steps = 0
        for (before, then), (after, now) in itertools.pairwise(rows):
            if not any(then < moment < now for moment in times):  # Otherwise the job was down in between.
                seconds, steps = seconds + max(0.0, now - then), steps + after - before
        meta: dict[str, Any] = self.timeline.places[-1].meta if self.timeline.places else {"step": 0}
        if not steps and meta["step"]:
            seconds, steps = max(meta["seconds"].values(), default=0.0), meta["step"]
        count = step - point.step
        about = f", which takes about {duration(max(1, seconds / steps * count))} after the start-up" if steps else ""
        where = f"the checkpoint at step {point.step}" if point.saved else "the top of the script"
        self._progress(f"Replaying {count:,} step{'s' * (count != 1)} from {where}{about}.")

    def _original_rows(self, point: Point, last: int) -> Iterator[dict[str, Any]]:
        rows = (row for _, row in history.rows_after(self.timeline.folder, point.mark(self.timeline.folder)))
        return itertools.takewhile(lambda row: row["step"] <= last, rows)

    def _leg(self, point: Point, span: Span, save_at: int | None, wishes: _Wishes, patient: bool) -> Trip:
        if self._root is None:
            self._root = self.enter_context(scratch_folder(self.timeline.folder, self._scratch))
        root = self._root / str(next(self._numbers))
        run = root / "run" / self.timeline.folder.resolve().name
        notes, conditions = self._lay_out(point, span, root, run), self.timeline.conditions_of(point.step + 1)
        record = self.timeline.record
        here = str(self.timeline.folder.resolve())
        named = [
            name
            for name in (here, here.rpartition(".old-")[0], record.get("folder"), span.start.get("inherited"))
            if name
        ]
        orders = {
            "run": str(run),
            "folders": named,
            # Otherwise a folder without a run is another of the script's, such as an earlier fold that was deleted.
            "may_be_new": self._command is not None
            or "folder" not in record
            or bool(_MADE_UP.search("/".join(Path(record["folder"]).parts[-3:]))),
            "telling": sorted(self.timeline.telling_names(point.step)),
            "id": identity_of(record),
            "last": span.until,
            "save_at": save_at,
            "conditions": conditions,
            "ignore": self._ignore,
            "probes": wishes.probes,
            "batch": BATCH if wishes.batch else None,
            "pdb": wishes.pdb,
            "go_on": _GO_ON,
            **self.timeline.skips.stored(),
        }
        env = {**os.environ, "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
        if conditions.get("OMP_NUM_THREADS") == "":  # Pieces had fixed the count, but only after the set-up.
            env.pop("OMP_NUM_THREADS", None)
        elif type(threads := conditions.get("thread count")) is int:  # Sums depend on it.
            env["OMP_NUM_THREADS"] = str(threads)
        plan, follower = self._plan(span), _Follower(span, root, patient, self._progress)
        start = start_once(
            plan.command,
            root,
            {"visit": orders},
            env | {"PWD": str(plan.directory)},
            math.inf,
            sys.stderr if self._verbose else None,
            cwd=plan.directory,
            follow=follower.follow,
            is_interactive=wishes.pdb is not None,
        )
        trip = self._outcome(start, point, span, run, save_at)
        replay, opened = trip.replay, {event["folder"] for event in start.events if event["event"] == "open"}
        notes += [
            f"The script's Run on {x} was taken for this one." for x in opened if os.path.realpath(x) not in named
        ]
        replay.notes += notes if replay.outcome not in ("same", "unchecked") else []
        replay.output, replay.error = (
            replay.output.replace(str(run), here),
            replay.error and replay.error.replace(str(run), here),
        )
        replay.notes = [note.replace(str(run), here) for note in replay.notes]
        return trip

    def _lay_out(self, point: Point, span: Span, root: Path, run: Path) -> list[str]:
        """The scratch run, and what its steps are compared with. Returns how it may differ from the original."""
        timeline = self.timeline
        layout = Layout(timeline, point, run)
        try:
            layout.verify()
            layout.write("fork", run, timeline.folder)
        except (FolderError, DamagedCheckpointError):
            if point.saved and not point.saved.path.exists():
                raise FolderError(f"The live run has just rotated {point.saved.path} away. Try again.") from None
            raise
        history.write_rows(root / history.NAME, self._original_rows(point, span.until))
        found = [probe for probe in timeline.probes if point.step < probe.step <= span.until]
        header = {"start": 0, "config": 0, "conditions": {}}
        (root / FINGERPRINTS).write_bytes(b"".join(map(probes.render, [header, *found])))
        return layout.notes

    def _outcome(self, start: Start, point: Point, span: Span, run: Path, save_at: int | None) -> Trip:
        timeline, first, last = self.timeline, span.after + 1, span.until
        if not (verdicts := [event["verdict"] for event in start.events if event["event"] == "verdict"]):
            return Trip(self._never_began(start, first, last), start.events)
        record, settings = read_record(run), timeline.settings_of(first)
        now = {"config": record["config"], "seed": record["seed"]}
        changes = [str(x).removeprefix("config.") for x in differences(settings or now, now) if not self._is_move(x)]
        commit = span.start.get("git", {}).get("commit") if isinstance(span.start.get("git"), dict) else None
        code = f"commit {str(commit)[:10]}" if commit else "the code of that time"
        code += f" with the run's {span.start['patch']}" if span.start.get("patch") else ""
        replay = worded(first, last, verdicts[-1], changes, code)
        if not replay and self._command is not None and len(list(timeline.spans(first - 1, timeline.last_step))) > 1:
            replay.notes.append("The run's config changed later on. Without --, each part gets its recorded command.")
        trip = Trip(replay, start.events, changes=changes)
        trip.rows = [row for _, row in history.rows_after(run, point.mark(timeline.folder))]
        made = [x for x in CheckpointDirectory(run).all() if x.resumable and x.meta["place"]["after"] != "script"]
        trip.saved = next((Point(x, point) for x in reversed(made) if x.step == save_at), None)
        for event in start.events:
            if event["event"] == "batch":
                trip.batch, replay.indices = run.parent.parent / BATCH, event["indices"]
                replay.notes += ["The script draws its own batches. Look at one with --pdb."] * event["is_count"]
        if start.ending not in ("done", "differs"):
            self._ended_early(start, replay)
        return trip

    def _is_move(self, change: Difference) -> bool:
        """A setting that holds the run's folder."""
        return isinstance(change.new, str) and Path(change.new).expanduser().resolve() == self.timeline.folder.resolve()

    def _never_began(self, start: Start, first: int, last: int) -> Replay:
        if others := [event["folder"] for event in start.events if event["event"] == "other run"]:
            if start.ending == "other run" or not start.code:
                raise UsageError(
                    f"The command runs {others[-1]}, which is another run than {self.timeline.folder}. Give the "
                    "command of this one after --, or put back that run if the script needs it first."
                )
        elif not start.events and not start.code:
            raise UsageError(
                "The command ended without opening a steadyloop.Run. Give the one that trains after --. A container "
                f"or a remote shell must pass on STEADYLOOP_VERIFY, and share {self._root}."
            )
        text = "The script ended before it got to the checkpoint. Mend it, or go back to the code of that time."
        return Replay("failed", first, last, text, error=_error_in(start), output=start.output)

    def _ended_early(self, start: Start, replay: Replay) -> None:
        """That is no fault if the step is through, or if the original died in it too."""
        closed = [event for event in start.events if event["event"] == "closed"]
        begun, ended = (min((event[key] for event in closed), default=0) for key in ("begun", "ended"))
        replay.error = _error_in(start)
        timeline = self.timeline
        died_too = timeline.status == "failed" and timeline.last_step - 1 <= max(ended, replay.first - 1)
        if begun >= replay.last and any(event["kind"] == "BdbQuit" for event in closed):
            replay.error = None
        elif closed and (ended >= replay.last or died_too):
            replay.notes.append(f"The script raised{', as the original did' * died_too}: {replay.error}")
        elif replay.outcome in ("same", "unchecked"):
            reached = max((event["step"] for event in start.events if event["event"] == "verdict"), default=0)
            replay.outcome, replay.output = "failed", start.output
            replay.text = (
                f"The script ended near step {reached}, and the original got to step {replay.last}. Mend it, or go "
                "back to the code of that time."
            )


class _Follower:
    """Shows how far a replay is, and says when to give it up."""

    def __init__(self, span: Span, root: Path, patient: bool, progress: Callable[[str], None]) -> None:
        self._span, self._root, self._patient, self._progress = span, root, patient, progress
        self._began: tuple[float, int] | None = None
        self._shown = time.monotonic()
        self._verdict: Mapping[str, Any] | None = None

    def follow(self, event: Event) -> str | None:
        first, last = self._span.after + 1, self._span.until
        if event["event"] == "debugger":
            if self._verdict and last > first:
                self._progress(str(worded(first, last - 1, self._verdict, [], "the code of that time")))
            self._progress(f"Step {last} begins, and run.step is {last - 1}.")
            (self._root / _GO_ON).touch()
        if event["event"] != "verdict":
            return None
        self._verdict, step, now = event["verdict"], event["step"], time.monotonic()
        self._began = self._began or (now, step)
        if now - self._shown >= _SECONDS_BETWEEN_LINES and self._began[1] < step < last:
            left, self._shown = (now - self._began[0]) / (step - self._began[1]) * (last - step), now
            self._progress(f"At step {step:,} of {last:,}, {duration(left)} left.")
        is_lost = event["verdict"]["outcome"] == "differs" and event["verdict"]["sure"]
        return "differs" if is_lost and not self._patient else None


def _error_in(start: Start) -> str | None:
    errors = [event for event in start.events if event["event"] == "closed" and event["error"]]
    return str(min(errors, key=lambda event: event["kind"] == "RankError")["error"]) if errors else None


def _joined(trips: list[Trip], last: int) -> Trip:
    """The first leg that is not the same speaks for all."""
    *earlier, trip = trips
    replay = next((x.replay for x in trips if x.replay.outcome not in ("same", "unchecked")), trip.replay)
    if replay is not trip.replay or replay.last < last:
        replay.last, replay.error, replay.indices = last, trip.replay.error, trip.replay.indices
        if replay.outcome in ("same", "unchecked"):
            replay.outcome, replay.text = "failed", f"The script took no checkpoint on its way to step {last}."
    replay.notes += [f"Before a change of the config, {x.replay}" for x in earlier if x.replay is not replay]
    replay.first = trips[0].replay.first
    events, rows = [event for x in trips for event in x.events], [row for x in trips for row in x.rows]
    return Trip(replay, events, rows, [change for x in trips for change in x.changes], trip.batch, trip.saved)
