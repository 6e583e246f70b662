"""Bring a mirror up to date with a run folder, in an order that leaves it whole at every instant."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from steadyloop.checkpoint import manifest
from steadyloop.checkpoint.checksums import SHA256, Check
from steadyloop.config import snapshot as config
from steadyloop.errors import DamagedCheckpointError, FolderError
from steadyloop.folder import attached, checkpoints, lineage, log_file, record
from steadyloop.folder.mirror import index as layout
from steadyloop.folder.mirror.index import Index, checksum
from steadyloop.folder.mirror.remote import BLOCK, Remote

PINS = ".mirroring-*.tmp"
_TAIL_BYTES = 256
_PLAIN_FILES = ("code*.patch", "media/**/*", f"{attached.NAME}/*.json")


class HeldBackError(Exception):
    """The mirror holds something that this run may not replace."""


class RotatedError(Exception):
    """The checkpoints changed while they were being listed."""


def parents_mirror(label: str) -> str:
    return f"The mirror {label} holds the run that this one is a fork or a copy of. Give the fork a mirror of its own."


class Uploader:
    """Each `upload` looks at the mirror anew, so it may follow one that failed at any point."""

    def __init__(self, remote: Remote, folder: Path, warn: Callable[[str], None]) -> None:
        self.supersede = False  # start a new copy, whatever the mirror holds
        self._remote, self._folder, self._warn = remote, folder, warn
        self._pins = folder / PINS.replace("*", os.urandom(6).hex())
        self._has_written = False
        self._damaged: set[str] = set()
        self._chunks: dict[tuple[str, int], tuple[bytes, str]] = {}  # the tail and checksum of full chunks
        self._modified: dict[str, int] = {}

    def upload(self) -> None:
        previous, text = layout.current_copy(self._remote)
        # The record, then the checkpoints, then the history: each counts only on what is read after it.
        index = Index(record.read_record(self._folder), -1, {}, {})
        try:
            self._pin_checkpoints(index)
            copy = self._choose_copy(index, previous, text)
            present = self._remote.sizes(copy)
            needed = self._send_checkpoints(copy, index, present)
        finally:
            shutil.rmtree(self._pins, ignore_errors=True)
        for name in [x for x in layout.GROWING if x != log_file.OTHER_NAME or (self._folder / x).exists()]:
            index.chunks[name] = list(self._send_chunks(copy, name, present))
            needed |= {f"{layout.CHUNKS}/{chunk}" for chunk in index.chunks[name]}
        self._send_plain_files(copy, present)
        record.read_record(self._folder)  # A folder that is being deleted must not empty its mirror.
        if layout.current_copy(self._remote) != (previous, text):
            raise RotatedError  # Another job wrote meanwhile, so the choice of copy has to be made again.
        if (data := index.render()) != text or copy != previous:
            self._remote.write(f"{copy}/{layout.NAME}", [data], len(data))
        self.supersede, self._has_written = False, True
        # Manifests first, so that what remains of a checkpoint never looks whole.
        for name in sorted(set(present) - needed, key=lambda name: not name.endswith(manifest.NAME)):
            if name.startswith((f"{checkpoints.NAME}/", f"{layout.CHUNKS}/")) or name.endswith(".tmp"):
                self._remote.remove(f"{copy}/{name}")

    def _choose_copy(self, ours: Index, previous: str | None, text: bytes) -> str:
        label, new = self._remote.label, layout.next_copy(previous, ours)
        if previous is None:
            return new
        try:
            theirs = Index.parse(text, f"{label}/{previous}/{layout.NAME}")
        except DamagedCheckpointError:
            return new
        except FolderError:
            if not self.supersede:
                raise
            return new
        if theirs.record.get("id") in lineage.forked_from(ours.record):
            raise HeldBackError(f"{parents_mirror(label)} So this run is not mirrored.")
        if self.supersede or (theirs.record.get("id") in lineage.rewound_from(ours.record) and not self._has_written):
            return new
        same_run = ours.starts[: len(theirs.starts)] == theirs.starts
        if not same_run and self._has_written:
            raise HeldBackError(f"Another job has taken over the mirror {label}. Give each job a mirror of its own.")
        if not same_run and (
            theirs.record["seed"] != ours.record["seed"]
            or config.differences(theirs.record["config"], ours.record["config"])
        ):
            raise HeldBackError(
                f"The mirror {label} holds a run with another config or seed, so this run is not mirrored. "
                "Give it a mirror of its own."
            )
        if theirs.step > ours.step:
            raise HeldBackError(
                f"The mirror {label} is at step {theirs.step}, ahead of {self._folder}, and is left as it is until "
                "this run has caught up. To continue from the mirror instead, start again with an empty folder."
            )
        return previous if same_run else new

    def _pin_checkpoints(self, index: Index) -> None:
        """Link the checkpoints' files. Without that, a slow upload would lose every one of them to rotation."""
        directory = checkpoints.CheckpointDirectory(self._folder)
        before = set(directory.path.glob("[0-9]*"))
        try:
            for saved in directory.all():
                name = saved.path.name
                if self._pin(name, index):
                    index.step = saved.step if saved.resumable else index.step
                    if (saved.path / checkpoints.ENDING / manifest.NAME).exists():
                        self._pin(f"{name}/{checkpoints.ENDING}", index)
        except FileNotFoundError:
            raise RotatedError from None
        if set(directory.path.glob("[0-9]*")) != before:
            raise RotatedError

    def _pin(self, name: str, index: Index) -> bool:
        source, target = self._folder / checkpoints.NAME / name, self._pins / name
        digest = checksum((source / manifest.NAME).read_bytes())
        if digest in self._damaged:
            return False
        self._pins.mkdir(exist_ok=True)  # Not its parents, which would bring back a deleted run folder.
        target.mkdir(exist_ok=True)
        for path in source.iterdir():
            if path.is_file() and not path.is_symlink():
                try:
                    os.link(path, target / path.name)
                except OSError:  # Without hard links, an upload has to outrun the rotation.
                    (target / path.name).symlink_to(path.absolute())
        index.checkpoints[name] = digest
        return True

    def _send_checkpoints(self, copy: str, index: Index, present: dict[str, int]) -> set[str]:
        needed = set()
        for name, digest in index.checkpoints.items():
            source, folder = self._pins / name, layout.checkpoint_folder(name, digest)
            try:
                data = (source / manifest.NAME).read_bytes()
                parts = manifest.parse(data, source)["parts"].values()
                files = {file: facts for part in parts for file, facts in part["files"].items()}
                files[manifest.NAME] = {"size": len(data), SHA256: digest}
                for file, facts in files.items():
                    needed.add(target := f"{folder}/{file}")
                    if present.get(target) != facts["size"]:
                        self._remote.write(f"{copy}/{target}", _read(source / file, Check(facts)), facts["size"])
            except DamagedCheckpointError as error:
                self._damaged.add(digest)
                if (self._folder / checkpoints.NAME / name).exists():
                    self._warn(f"The checkpoint {name} is damaged, and is not mirrored: {error}")
                raise RotatedError from None
        return needed

    def _send_chunks(self, copy: str, name: str, present: dict[str, int]) -> Iterator[str]:
        path = self._folder / name
        if not path.exists():
            return
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for start in range(0, size, layout.CHUNK_BYTES):
                if known := self._chunks.get((name, start)):
                    tail, digest = known
                    file.seek(start + layout.CHUNK_BYTES - len(tail))
                    if file.read(len(tail)) == tail and f"{layout.CHUNKS}/{digest}" in present:
                        yield digest
                        continue
                file.seek(start)
                data = file.read(min(layout.CHUNK_BYTES, size - start))
                digest = checksum(data)
                if present.get(target := f"{layout.CHUNKS}/{digest}") != len(data):
                    self._remote.write(f"{copy}/{target}", [data], len(data))
                if len(data) == layout.CHUNK_BYTES:
                    self._chunks[name, start] = data[-_TAIL_BYTES:], digest
                yield digest

    def _send_plain_files(self, copy: str, present: dict[str, int]) -> None:
        for path in (path for pattern in _PLAIN_FILES for path in self._folder.glob(pattern)):
            name = path.relative_to(self._folder).as_posix()
            if layout.is_plain(name) and path.is_file() and not path.is_symlink():
                status = path.stat()
                changed = self._modified.get(name, status.st_mtime_ns) != status.st_mtime_ns
                if changed or present.get(name) != status.st_size:
                    self._remote.write(f"{copy}/{name}", _read(path), status.st_size)
                self._modified[name] = status.st_mtime_ns


def _read(path: Path, check: Check | None = None) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while piece := file.read(BLOCK):
                if check is not None:
                    check.update(piece)
                yield piece
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path.name} is missing.") from None
    if check is not None and not check.matches:
        raise DamagedCheckpointError(f"{path.name} does not match its checksum.")
