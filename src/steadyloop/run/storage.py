"""Rank 0's hold on the run folder and its mirror: claim them, and record each start and its end."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyloop.folder import history, lineage
from steadyloop.folder.branching import Layout, Point
from steadyloop.folder.code import code_patch
from steadyloop.folder.forking import place
from steadyloop.folder.heartbeat import Heartbeat
from steadyloop.folder.hydra_job import dated_folder_warning, launch_directory
from steadyloop.folder.lineage import parents_of
from steadyloop.folder.provenance import describe_start
from steadyloop.folder.record import identity_of
from steadyloop.folder.skips import Skips
from steadyloop.folder.timeline import Timeline
from steadyloop.folder.writing import BRANCHING, RESTORING, RunFolder
from steadyloop.run.checkpointer import RestorePoint
from steadyloop.run.options import RunOptions
from steadyloop.run.resume_plan import ResumePlan
from steadyloop.trackers.messages import Messages

if TYPE_CHECKING:
    from steadyloop.folder.mirror import Mirror


class Storage:
    """The one writer of the starts and ends in run.json."""

    def __init__(self, options: RunOptions, messages: Messages) -> None:
        self._options, self._messages = options, messages
        self._mirror: Mirror | None = None
        self._patch = b""
        if options.mirror is not None:
            from steadyloop.folder import mirror

            self._mirror = mirror.Mirror(options.mirror, options.folder, messages.say)
        self.folder = RunFolder(options.folder)
        self.heartbeat = Heartbeat(self.folder.lock, lambda: self.folder.pace)

    def prepare(self) -> dict[str, Any]:
        """Fill the folder from the mirror or a parent, or move its run aside. Returns this start's provenance."""
        folder, fresh, fork = self.folder, self._options.fresh, self._options.fork_from
        self._refuse_parents_mirror()
        # Half a restored run must be made whole even to be moved aside.
        wanted = not fresh or (folder.path / RESTORING).exists()
        if wanted and folder.record is None and self._mirror is not None and self._mirror.restore():
            folder.reload()
        if folder.record is None and (other := self._options.stands_in_for) and lineage.id_at(other):
            timeline = Timeline(other)
            newest = next((saved for saved in reversed(timeline.checkpoints) if saved.resumable), None)
            folder.branch(Layout(timeline, Point(newest), folder.path / BRANCHING).write_as_it_is)
        layout = fork.layout(folder.path) if fork and (fresh or folder.record is None) else None
        if fresh and folder.record is not None:
            folder.end_branch()
            self._messages.say(f"Moved the earlier run to {folder.move_aside()}.")
        if layout is not None:
            notes = place(layout, folder, "fork")
            self._messages.say(" ".join([f"Forked {layout.timeline.folder} at step {layout.point.step}.", *notes]))
        elif fork is not None and folder.record is not None:
            fork.require_made(folder.path, folder.record)
        for warning in filter(None, (folder.lock_warning(), dated_folder_warning(folder.path))):
            self._messages.warn(warning)
        provenance = describe_start()
        self._patch = code_patch(exclude=[folder.path]) if (provenance["git"] or {}).get("dirty") else b""
        return provenance | {"cwd": launch_directory() or provenance["cwd"]}

    def _refuse_parents_mirror(self) -> None:
        """Before a fork's first start. Afterwards the uploads themselves hold back."""
        record, fork = self.folder.record, self._options.fork_from
        if self._mirror is None:
            return
        if fork is not None and (record is None or self._options.fresh):
            parent = Timeline(fork.folder).record if lineage.id_at(fork.folder) else None
            self._mirror.refuse_if_held_by({identity_of(parent), *(x.id for x in parents_of(parent))} if parent else ())
        elif record is not None and not lineage.has_started(record):
            self._mirror.refuse_if_held_by(lineage.forked_from(record))

    def begin(self, step: int, point: RestorePoint | None, plan: ResumePlan, details: dict[str, Any]) -> int:
        """Record a start, and cut the folder back to its checkpoint. Returns how many rows the history then has."""
        folder, options = self.folder, self._options
        mark = point.meta["history"] if point else history.START
        start = {"step": step, "checkpoint": point and point.objects.path.name, **details, "changes": plan.changes}
        repeated = folder.seconds_logged_since(point.meta["time"] if point else None)
        start["lost_seconds"] = round(details["lost_seconds"] + repeated, 3)
        watched, maximize = options.watched.name, options.watched.name is not None and options.watched.maximize
        start |= {"watched": watched, "maximize": maximize}
        start |= {"mirror": self._mirror.label} if self._mirror else {}
        was, skipped = parents_of(folder.record), Skips.recorded(folder.record).between(0, step)
        settings = {"config": options.config, "seed": options.seed, **(skipped | options.skips).stored()}
        folder.begin(settings | ({} if options.reseed else {"reseed": False}), start, self._patch)
        for parent in parents_of(folder.record)[len(was) :]:
            self._messages.say(f"This is a copy of {parent.folder}, so it gets an id and a tracker run of its own.")
        folder.log(f"Started at step {step}: {start['command']}")
        if lost := folder.cut_back(
            point.objects.serial if point else 0, step, plan.damaged, mark, not options.require_exact
        ):
            self._messages.warn(f"{history.NAME} lacks {lost} rows that were written before the checkpoint.")
        folder.sum_up(watched, maximize, [point.meta] if point else [])
        return mark["rows"] - lost

    def end(self, status: str, step: int, checkpoint: Path | None, **details: str) -> None:
        """Record how this start ended, if it had begun."""
        if self.folder.history is not None:
            self.folder.end(status, {"step": step, "checkpoint": checkpoint and checkpoint.name, **details})

    def confirm_finished(self, step: int, checkpoint: Path) -> None:
        """The last start may have been killed between its final checkpoint and the record of its end."""
        if self.folder.record is not None and self.folder.record["status"] != "finished":
            self.folder.end("finished", {"step": step, "checkpoint": checkpoint.name})

    def start_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.begin(self._options.fresh)

    def sync_mirror(self) -> None:
        if (mirror := self._mirror) is not None:
            mirror.sync()

    def close_mirror(self, wait: bool) -> None:
        mirror, self._mirror = self._mirror, None
        if mirror is not None:
            mirror.close(wait and self.folder.lock.is_ours)
