"""Claim a run folder, and write what a start leaves in it besides checkpoints."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadyloop.atomic import atomic_path, sync_directory
from steadyloop.checkpoint.schema import is_number
from steadyloop.errors import FolderError
from steadyloop.folder import digest, history, lineage, lock, log_file, media, mounts, record
from steadyloop.folder.checkpoints import CheckpointDirectory
from steadyloop.folder.heartbeat import Pace
from steadyloop.folder.history import History
from steadyloop.folder.links import require_inside, require_regular

PATCH = "code.patch"
_NUMBERS = {int, float}
RESTORING = ".restoring.tmp"  # present until a mirror has filled the folder
BRANCHING = ".branching.tmp"  # where a fork is put together. It moves up once it has a record, and the folder has none.
MOVING = ".moving.tmp"  # present while the run is being moved aside, and holds the name of where to
# What file managers, notebooks and file systems leave in a folder that its owner considers empty.
_CLUTTER = (
    ".DS_Store",
    "Thumbs.db",
    "desktop.ini",
    "lost+found",
    ".ipynb_checkpoints",
    ".gitkeep",
    ".gitignore",
)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write into an error with its remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space and run the same command again; the last checkpoint is intact."
        elif error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):
            remedy = "If this is a mounted bucket, put the run folder on a disk, and pass the bucket as mirror=."
        else:
            remedy = "Make the folder writable, or choose another."
        raise FolderError(f"Cannot write to {error.filename or path}: {error.strerror or error}. {remedy}") from error


def _move(source: Path, target: Path) -> None:
    """A rename, unless the run folder is a mount of its own. Then a copy that a kill cut short is completed."""
    if source.is_dir() and not source.is_symlink() and target.is_dir():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(source)
    else:
        shutil.move(source, target)


def content_of(folder: Path) -> list[Path]:
    """What belongs to the folder's run, or to somebody else."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.name not in (lock.NAME, *_CLUTTER)
        and not path.name.startswith(".nfs")
        and not (path.name.startswith(".") and path.suffix == ".tmp")
    )


def move_into_place(staging: Path) -> None:
    """The record goes last: until then, its presence in `staging` tells the next start to go on moving."""
    for path in sorted(staging.iterdir(), key=lambda path: path.name == record.NAME):
        sync_directory(staging.parent)
        path.rename(staging.parent / path.name)
    sync_directory(staging.parent)


class RunFolder:
    """A locked run folder. Until `begin`, nothing but the lock is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = CheckpointDirectory(path)
        self._media = media.MediaFiles(path)
        self.history: History | None = None
        self.digest, self._digest_due = digest.Digest(), 0
        self.pace: Pace | None = None  # for the heartbeat to publish
        self._messages: list[str] = []
        self._read_record()  # Refuse a foreign folder before leaving a lock file in it.
        for name in (history.NAME, log_file.NAME, log_file.OTHER_NAME):
            require_regular(path / name)
        for name in (media.NAME, RESTORING, BRANCHING):
            require_inside(path, name)
        with writing_to(path):
            path.mkdir(parents=True, exist_ok=True)
            self.lock = lock.FolderLock(path)
        try:
            self._finish_move()
            self._finish_branch()
            self.record = self._read_record()
        except BaseException:
            self.lock.release()
            raise

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Goes around every write: nothing of ours may end up in the folder of a job that has taken over."""
        with writing_to(self.path):
            self.lock.check()
            yield

    def lock_warning(self) -> str | None:
        """What the user must know if the lock does not keep other jobs out."""
        if not self.lock.enforced:
            return f"{self.path} is on a file system without locks. Never start two jobs on it."
        if cause := mounts.why_locks_are_local(self.path):
            return (
                f"{self.path} is mounted with {cause}, so its lock excludes only jobs on this machine, and elsewhere "
                "the run shows as crashed. Never start a second job on it, or a sweep's worker, from another machine."
            )
        return None

    def reload(self) -> None:
        """Look again, after a mirror or a fork has filled the folder. Its run is then no copy by hand."""
        found = self._read_record()
        self.record = found and found | {"folder": str(self.path.resolve())}

    def _read_record(self) -> dict[str, Any] | None:
        with writing_to(self.path):
            if os.path.lexists(self.path / record.NAME):
                return record.read_record(self.path)
            if self.path.is_file():
                raise FolderError(f"{self.path} is a file. Give Run a folder of its own.")
            unfinished = any((self.path / marker).exists() for marker in (RESTORING, MOVING, BRANCHING))
            content = content_of(self.path) if self.path.exists() and not unfinished else []
        if content := [path for path in content if path.name != log_file.NAME]:  # The script may have begun its own.
            shown = ", ".join(path.name for path in content[:3]) + (", ..." if len(content) > 3 else "")
            raise FolderError(
                f"{self.path} holds other files ({shown}) and no {record.NAME}. Give Run a new or empty folder, "
                f"such as {self.path / 'run'}."
            )
        return None

    def branch(self, lay_out: Callable[[], None]) -> None:
        """Put a fork in the place of the run, if there is one. `lay_out` fills `BRANCHING`, and writes the record last.

        The emptied staging folder stays until `end_branch`, as a sign that the command was not through.
        """
        self.end_branch()
        try:
            lay_out()
        except BaseException:
            self.end_branch()
            raise
        if self.record is not None:
            self.move_aside()
        self._finish_branch()
        self.reload()

    def _finish_branch(self) -> None:
        if (self.path / BRANCHING / record.NAME).exists() and not os.path.lexists(self.path / record.NAME):
            with self.writing():
                move_into_place(self.path / BRANCHING)

    def end_branch(self) -> None:
        with self.writing():
            for leftover in self.path.glob(f".{MOVING}.*.tmp"):
                leftover.unlink()
            if (staging := self.path / BRANCHING).exists():
                (staging / record.NAME).unlink(missing_ok=True)  # First, so that half of it never looks whole.
                shutil.rmtree(staging)

    def next_aside(self) -> Path:
        """The numbered sibling that the run would move to. A kill may have left that empty."""
        here = self.path.resolve()
        names = (here.with_name(f"{here.name}.old-{number}") for number in itertools.count(1))
        return next(name for name in names if not name.exists() or (name.is_dir() and not any(name.iterdir())))

    def move_aside(self) -> Path:
        """Move the existing run away, and return where to. The lock stays where it is."""
        aside = self.next_aside()
        with self.writing():
            aside.mkdir(exist_ok=True)
            with atomic_path(self.path / MOVING) as temporary:
                temporary.write_text(aside.suffix, encoding="ascii")
        self._finish_move()
        self.record = None
        return aside

    def _finish_move(self) -> None:
        """Carry out the move that the marker names. After a kill the next start does, with `fresh` or without."""
        here = self.path.resolve()
        if not (marker := require_regular(here / MOVING)).exists():
            return
        with self.writing():
            if not re.fullmatch(rb"\.old-\d{1,9}", suffix := marker.read_bytes()):
                raise FolderError(f"{marker} does not say where the earlier run was being moved. Delete that file.")
            aside = here.with_name(here.name + suffix.decode())
            aside.mkdir(exist_ok=True)
            for path in sorted(content_of(self.path), key=lambda path: path.name == record.NAME):
                _move(path, aside / path.name)
            log_file.forget(here)
            marker.unlink()

    @property
    def has_saved(self) -> bool:
        """Whether the run has ever had a checkpoint."""
        return self.record is not None and any(start.get("saved") for start in self.record["starts"])

    def note_save(self) -> None:
        if self.record is not None and not self.has_saved:
            self.note_start(saved=True)

    def note_start(self, **facts: Any) -> None:
        """Add to the latest start's entry."""
        assert self.record is not None
        with self.writing():
            self.record["starts"][-1] |= facts
            record.write_record(self.path, self.record)

    def put_back(self, mark: Mapping[str, int], lines: bytes) -> None:
        """Replace the history's rows after a mark."""
        assert self.history is not None
        with self.writing():
            self.history.close()
            (self.path / digest.NAME).unlink(missing_ok=True)
            self.history = History(self.path, mark)
            self.history.append_lines(lines)
            self.history.sync()
        self.sum_up(self.digest.watched, self.digest.maximize, [x.meta for x in self.checkpoints.all() if x.resumable])

    def sum_up(self, watched: str | None, maximize: bool, metas: Sequence[Mapping[str, Any]]) -> None:
        """Take up the digest of a history that was just cut back, from checkpoints' `metas` if they have it."""
        self.digest, self._digest_due = digest.read_digest(self.path, watched, maximize, metas), digest.EVERY_BYTES
        self._write_digest()

    def _write_digest(self) -> None:
        assert self.history is not None
        if (mark := self.history.mark())["bytes"] >= self._digest_due:
            digest.write_digest(self.path, self.digest, mark)
            self._digest_due = mark["bytes"] + max(digest.EVERY_BYTES, 256 * len(self.digest.latest))

    def seconds_logged_since(self, moment: float | None) -> float:
        """For how long the latest start went on writing rows after a moment, or else after its beginning."""
        if not self.record or not self.record["starts"] or not self.has_history():
            return 0.0
        began: Any = self.record["starts"][-1].get("time")
        since = max(float(began) if is_number(began) else 0.0, moment or 0.0)
        return max(0.0, (self.path / history.NAME).stat().st_mtime - since)

    def has_history(self) -> bool:
        path = self.path / history.NAME
        return path.exists() and path.stat().st_size > 0

    def require_renaming(self) -> None:
        with writing_to(self.path):  # The checkpoints may be linked to another file system.
            mounts.require_renaming(self.checkpoints.path if self.checkpoints.path.is_dir() else self.path)

    def begin(self, settings: dict[str, Any], start: dict[str, Any], patch: bytes) -> None:
        """Record a start under these `settings`: the config, the seed and the steps to skip."""
        self.end_branch()
        was = self.record or {"starts": []}
        if self.record and (original := lineage.original_of(self.path, was)):
            was = lineage.descendant(was, lineage.Parent("copy", record.identity_of(was), str(original), start["step"]))
        starts = was["starts"]
        has_own_log = self.record is None and (self.path / log_file.NAME).exists()
        with self.writing():
            patch_name, is_new = self._name_patch(patch, starts)
            start = {"time": round(time.time(), 3), **start, "patch": patch_name}
            start |= {"check": "unchecked"} if starts else {}
            self.record = {
                "format": record.FORMAT,
                "id": was.get("id") or uuid.uuid4().hex,
                "folder": str(self.path.resolve()),
                "status": "running",
                **settings,
                **({"lineage": was["lineage"]} if "lineage" in was else {}),
                "starts": [*starts, start],
            }
            record.write_record(self.path, self.record)
            if has_own_log:
                log_file.make_way(self.path)
            if patch_name and is_new:
                with atomic_path(self.path / patch_name) as temporary:
                    temporary.write_bytes(patch)

    def cut_back(
        self, serial: int, step: int, damaged: Sequence[Path], mark: Mapping[str, int], media_too: bool = True
    ) -> int:
        """Forget what came after a checkpoint, and return how many of the rows before it are missing."""
        with self.writing():
            self.checkpoints.cut_back(serial, damaged)  # First, since those checkpoints count on the longer history.
            (self.path / digest.NAME).unlink(missing_ok=True)
            self.history = History(self.path, mark)
            if media_too:
                self._media.cut_back(step, mark["rows"])
        self._write_messages()
        return mark["rows"] - self.history.rows

    def _name_patch(self, patch: bytes, starts: Sequence[dict[str, Any]]) -> tuple[str | None, bool]:
        """The file for this start's uncommitted changes. Earlier starts keep theirs."""
        if not patch:
            return None, False
        for path in self.path.glob("code*.patch"):
            if require_regular(path).stat().st_size == len(patch) and path.read_bytes() == patch:
                return path.name, False
        return (f"code-{len(starts) + 1}.patch" if (self.path / PATCH).exists() else PATCH), True

    def append(self, rows: Sequence[dict[str, Any]]) -> None:
        """Write rows. Media in them is replaced, in place, by what points to its file."""
        if not rows or self.history is None:
            return
        with writing_to(self.history.path):
            self.lock.check()  # Rows of ours would end up among those of a job that has taken over.
            for number, row in enumerate(rows, self.history.rows):
                if not _NUMBERS.issuperset(map(type, row.values())):
                    for column, (name, value) in enumerate(row.items()):
                        if not isinstance(value, (int, float)):
                            row[name] = self._media.store(value, name, row["step"], number, column)
            self.history.append(rows)
        self.digest.add(rows)
        self._write_digest()

    def sync(self) -> None:
        """Make what was appended so far durable."""
        self._media.sync()
        if self.history is not None:
            self.history.sync()

    def log(self, text: str, *, at_once: bool = False) -> None:
        """Messages from before `cut_back` wait for it, so that a refused start leaves the folder as it was."""
        self._messages.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        if at_once or self.history is not None:
            self._write_messages()

    def _write_messages(self) -> None:
        messages, self._messages = self._messages, []
        if not self.lock.is_ours:
            return
        # A message that cannot be kept is no reason to end a run; the next save reports the cause.
        with contextlib.suppress(OSError, FolderError):
            log_file.append(self.path, "".join(messages))

    def end(self, status: str, details: dict[str, Any]) -> None:
        """Record how the latest start ended."""
        assert self.record is not None
        self.record["status"] = status
        for start in self.record["starts"][-1:]:
            start["end"] = {"time": round(time.time(), 3), "status": status, **details}
        with self.writing():
            record.write_record(self.path, self.record)

    def close(self) -> None:
        if self.history is not None:
            self.history.close()
            self.history = None
            if self.lock.is_ours:
                with contextlib.suppress(OSError):
                    log_file.forget(self.path)
        self.lock.release()
