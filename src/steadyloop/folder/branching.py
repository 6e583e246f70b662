"""Lay out a run as it was at one of its checkpoints, for a fork or for a scratch folder. The run is only read."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyloop.atomic import sync_directory
from steadyloop.checkpoint import manifest
from steadyloop.errors import DamagedCheckpointError, FolderError
from steadyloop.folder import attached, checkpoints, digest, history, lineage, media, probes, record
from steadyloop.folder.checkpoints import STAGES_KEPT, CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.evidence import REPEATED
from steadyloop.folder.links import require_regular
from steadyloop.folder.log_file import log_path
from steadyloop.folder.timeline import Timeline, unusable
from steadyloop.folder.writing import content_of, writing_to

MAX_LATER_BYTES = 64 << 20  # A larger file from after the step is a result of that time, such as the final weights.
_OURS = {record.NAME, history.NAME, checkpoints.NAME, checkpoints.FINGERPRINTS, media.NAME, REPEATED, "trackers"}
_OURS |= {attached.NAME, digest.NAME}


@dataclass(frozen=True)
class Point:
    """A place in a run to go on from: a checkpoint, or with none the top of the script."""

    saved: SavedCheckpoint | None = None
    base: Point | None = None  # If a replay has made the checkpoint in its scratch folder, where that began.

    @property
    def step(self) -> int:
        return self.saved.step if self.saved else 0

    @property
    def root(self) -> Point:
        """The run's own checkpoint that this goes back to."""
        return self.base.root if self.base else self

    def mark(self, run: Path) -> Mapping[str, int]:
        """Where it stands in the run's own history."""
        if self.saved is None or self.base is None:
            return self.saved.meta["history"] if self.saved else history.START
        return history.matching_mark(run, self.base.mark(run), self.saved.path.parent.parent, self.saved.meta)


@dataclass
class Layout:
    """Fills `target` with a run as of `point`. `lasting` is for a fork, which gets more and is synced."""

    timeline: Timeline
    point: Point
    target: Path
    lasting: bool = False
    copied: int = 0  # bytes of checkpoints that could not be shared by hard links
    notes: list[str] = field(default_factory=list)

    def verify(self) -> None:
        """Raise unless all the checkpoints that a resume from the point reads are whole."""
        for saved in self._needed():
            try:
                saved.files.verify()
            except DamagedCheckpointError as error:
                raise unusable(saved.path, error) from None

    def write(self, how: lineage.How, home: Path, parent: Path) -> None:
        """The record comes last, and says that the run lies in `home`, and that its parent lies in `parent`."""
        timeline, step = self.timeline, self.point.step
        starts = timeline.starts_up_to(step)
        if not step:
            starts = [{key: value for key, value in start.items() if key != "saved"} for start in starts]
        ending = {"time": self._time, "status": "stopped", "step": step}
        made = timeline.record | {"format": record.FORMAT, "status": "stopped"}
        made |= {"starts": [*starts[:-1], *(start | {"end": ending} for start in starts[-1:])]}
        settings = self.point.saved.meta if self.point.saved else timeline.settings_of(1) or made
        made |= {"config": settings["config"], "seed": settings["seed"]}
        identity = record.identity_of(timeline.record)
        if how == "rewind" and (original := lineage.original_of(timeline.folder, timeline.record)):
            made = lineage.descendant(made, lineage.Parent("copy", identity, str(original), timeline.last_step))
        made = lineage.descendant(made, lineage.Parent(how, identity, str(parent), step))
        self._write_files(made | {"folder": str(home)})

    def write_as_it_is(self) -> None:
        """For a run that a script passes on its way to another. The point is its newest checkpoint."""
        self._write_files(self.timeline.record | {"folder": str(self.target)}, with_ending=True)

    def _write_files(self, made: dict[str, Any], with_ending: bool = False) -> None:
        source, saved = self.timeline.folder, self.point.saved
        ending = saved.ending() if saved and with_ending else None
        with writing_to(self.target):
            (self.target / checkpoints.NAME).mkdir(parents=True, exist_ok=True)
            self._write_checkpoints()
            if saved and ending:
                self._share_checkpoint(ending, self.target / checkpoints.NAME / saved.path.name / checkpoints.ENDING)
            history.copy_until(source, ending.meta["history"] if ending else self.point.mark(source), self.target)
            # A start counts the time up to the history's last change as lost.
            os.utime(self.target / history.NAME, (self._time, self._time))
            self._write_probes(made)
            self._write_own_files(float("inf") if with_ending else self._time)
            self._write_attached(float("inf") if with_ending else self.point.step)
            if self.lasting:
                self._write_digest(made)
                self._write_media()
                _sync_tree(self.target)
            record.write_record(self.target, made)

    @property
    def _time(self) -> float:
        """When the run's own checkpoint was taken, or with none when the run began."""
        root, starts = self.point.root.saved, self.timeline.record["starts"]
        found = root.meta["time"] if root else starts[0].get("time") if starts else None
        return float(found) if isinstance(found, (int, float)) and 0 < found < 2**35 else 0.0

    def _earlier(self) -> list[SavedCheckpoint]:
        """The point's checkpoint and those before it, oldest first."""
        saved, root = self.point.saved, self.point.root.saved
        found = {x.serial: x for x in self.timeline.checkpoints if root and x.serial <= root.serial}
        if saved and self.point.base:
            made = CheckpointDirectory(saved.path.parent.parent).all()
            found = {x.serial: x for x in made if x.serial <= saved.serial} | found
        return sorted(found.values(), key=lambda x: x.serial)

    def _needed(self) -> list[SavedCheckpoint]:
        """The point's own, the ends of the last loops, the newest of each name, and the best weights as of each."""
        if (saved := self.point.saved) is None:
            return []
        earlier = self._earlier()
        ends = {x.ends_stage: x for x in earlier if x.ends_stage is not None}
        places = [saved, *(ends[stage] for stage in sorted(ends)[-STAGES_KEPT:])]
        serials = {x.serial for x in places} | {x.meta["watch"]["checkpoint"] for x in places}
        serials |= set({name: x.serial for x in earlier for name in x.names}.values())
        return [x for x in earlier if x.serial in serials]

    def _write_checkpoints(self) -> None:
        saved, needed = self.point.saved, self._needed()
        others = [x for x in self._earlier() if x not in needed] if self.lasting else []
        if saved and (best := saved.meta["watch"]["checkpoint"]) and all(x.serial != best for x in needed):
            self.notes.append(
                f"The best weights as of step {saved.step} are no longer kept, so there is no 'best' yet."
            )
            needed, others = ([x for x in group if not x.best] for group in (needed, others))
        for one in needed:
            self._share_checkpoint(one, self.target / checkpoints.NAME / one.path.name)
        for one in others if not self.copied else ():  # They let the fork's own past be visited, where that is free.
            path = self.target / checkpoints.NAME / one.path.name
            try:
                self._share_checkpoint(one, path, may_copy=False)
            except OSError:  # A live run has rotated it away.
                shutil.rmtree(path, ignore_errors=True)

    def _share_checkpoint(self, saved: SavedCheckpoint, target: Path, may_copy: bool = True) -> None:
        """No file of a checkpoint is ever written again, so two runs can hold the same one."""
        target.mkdir()
        content = manifest.parse((saved.path / manifest.NAME).read_bytes(), saved.path)
        for name in (name for part in content["parts"].values() for name in part["files"]):
            self.copied += _share(saved.path / name, target / name, may_copy)
        base = self.point.base
        if saved.resumable and base and saved.serial > (base.saved.serial if base.saved else 0):
            # A replay made it, and the run's own rows take the place of the replay's.
            meta = {key: value for key, value in saved.meta.items() if key not in ("kept", "digest")}
            meta |= {"history": Point(saved, base).mark(self.timeline.folder)}
            (target / manifest.NAME).write_bytes(manifest.render(content["parts"], meta))
        else:
            _share(saved.path / manifest.NAME, target / manifest.NAME)

    def _write_probes(self, made: dict[str, Any]) -> None:
        header, found = probes.read_probes(self.timeline.folder, len(self.timeline.record["starts"]))
        header = (header or {"config": 0, "conditions": {}}) | {"start": len(made["starts"])}
        kept = [probe for probe in found if probe.step <= self.point.step and self.lasting]
        (self.target / checkpoints.FINGERPRINTS).write_bytes(b"".join(map(probes.render, [header, *kept])))

    def _write_attached(self, until: float) -> None:
        """Results of later steps belong to weights that the fork never had."""
        for path in attached.files_of(self.timeline.folder):
            try:
                if attached.read_row(path)["step"] <= until:
                    (self.target / attached.NAME).mkdir(exist_ok=True)
                    shutil.copyfile(path, self.target / attached.NAME / path.name)
            except FolderError as error:
                self.notes.append(f"An attached result is left out. {error}")

    def _write_digest(self, made: dict[str, Any]) -> None:
        """A checkpoint has none if a replay or an earlier release has taken it."""
        mark = self.point.mark(self.timeline.folder)
        if mark["bytes"] >= digest.EVERY_BYTES:
            metas = [x.meta for x in CheckpointDirectory(self.target).all() if x.resumable]
            found = digest.read_digest(self.target, *digest.watched_in(made["starts"], metas), metas)
            digest.write_digest(self.target, found, mark)

    def _write_media(self) -> None:
        if not (self.timeline.folder / media.NAME).exists():
            return
        for row in history.read_history(self.target):
            for value in filter(media.is_media, row.values()):
                (self.target / value["path"]).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # `steadyloop check` names what is missing.
                    _share(media.media_path(self.timeline.folder, value), self.target / value["path"])

    def _write_own_files(self, until: float) -> None:
        """The script finds its files as they are now, as on a resume. They are copies, since it may write to them."""
        source, later = self.timeline.folder.resolve(), []
        patches = {start.get("patch") for start in self.timeline.starts_up_to(self.point.step) if "patch" in start}
        for path in content_of(source):
            if path.match("code*.patch"):
                if path.name in patches:
                    shutil.copy2(require_regular(path), self.target / path.name)
            elif path.name not in (*_OURS, log_path(source).name):
                later += [x.relative_to(source) for x in copy_tree(path, self.target / path.name, source, until)]
        for is_there, words in (
            (True, "These files of the script's have changed since that step, and are copied as they are now"),
            (False, "These are left out, since they are large and have changed since that step"),
        ):
            if names := [str(path) for path in later if (self.target / path).exists() == is_there]:
                more = f" and {len(names) - 5} more" if len(names) > 5 else ""
                self.notes.append(f"{words}: {', '.join(names[:5])}{more}.")


def _share(source: Path, target: Path, may_copy: bool = True) -> int:
    """Returns how many bytes had to be copied."""
    try:
        os.link(require_regular(source), target)
    except OSError:
        if not may_copy:
            raise
        shutil.copyfile(source, target)
        return target.stat().st_size
    return 0


def copy_tree(path: Path, target: Path, run: Path, until: float = float("inf")) -> list[Path]:
    """The copy is writable, and no link in it leads back into the run. Returns the files that changed after `until`."""
    if path.is_symlink() and ((real := path.resolve()).is_relative_to(run) or path.is_dir()):  # such as a dataset
        target.unlink(missing_ok=True)
        target.symlink_to(os.path.relpath(real, path.parent) if real.is_relative_to(run) else real)
    elif path.is_dir():
        target.mkdir(exist_ok=True)
        return [
            later for child in sorted(path.iterdir()) for later in copy_tree(child, target / child.name, run, until)
        ]
    elif path.is_file():
        is_later = (status := path.stat()).st_mtime > until + 0.001
        if not is_later or status.st_size <= MAX_LATER_BYTES:
            shutil.copyfile(path, target)
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        return [path] * is_later
    return []


def _files_in(folder: Path) -> Iterator[Path]:
    return (path for path in folder.iterdir() if path.is_file() and not path.is_symlink())


def _sync_tree(root: Path) -> None:
    for folder, _, _ in os.walk(root):
        for path in _files_in(Path(folder)):
            if path.stat().st_nlink == 1:  # What is shared has been synced by its run.
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        sync_directory(folder)
