"""Fetch a mirrored run into a staging folder, checking it on the way, and move it into place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from steadyloop.atomic import sync_directory
from steadyloop.checkpoint import manifest
from steadyloop.checkpoint.checksums import SHA256, Check
from steadyloop.errors import DamagedCheckpointError
from steadyloop.folder import checkpoints, history
from steadyloop.folder.mirror import index as layout
from steadyloop.folder.mirror.index import Index, checksum
from steadyloop.folder.mirror.remote import Remote
from steadyloop.folder.writing import writing_to


class Downloader:
    """A `download` that follows a failed one keeps the files which that had completed."""

    def __init__(self, remote: Remote, staging: Path) -> None:
        self.damage: list[str] = []
        self._remote, self._staging = remote, staging
        self._fetched: dict[str, str] = {}
        self._copy = ""
        self._present: dict[str, int] = {}

    def download(self) -> Index | None:
        """Stage everything but the record. None means that the mirror holds no run."""
        copy, text = layout.current_copy(self._remote)
        if copy is None:
            return None
        index = Index.parse(text, f"{self._remote.label}/{copy}/{layout.NAME}")
        self._copy, self._present, self.damage = copy, self._remote.sizes(copy), []
        whole = [name for name, digest in sorted(index.checkpoints.items()) if self._fetch_checkpoint(name, digest)]
        lengths = {name: self._fetch_chunks(name, chunks) for name, chunks in index.chunks.items()}
        for name in filter(layout.is_plain, self._present):
            self._fetch(name, name)
        if self.damage and layout.current_copy(self._remote) != (copy, text):
            raise OSError("another job is writing to it")
        self._keep_only(whole, index, lengths.get(history.NAME, 0))
        return index

    def _keep_only(self, whole: list[str], index: Index, history_bytes: int) -> None:
        directory = checkpoints.CheckpointDirectory(self._staging)
        for path in (*directory.path.glob("*"), *directory.path.glob(f"*/{checkpoints.ENDING}")):
            if path.relative_to(directory.path).as_posix() not in whole and path.exists():
                shutil.rmtree(path)
        resumable = [saved for saved in directory.all() if saved.resumable]
        if index.step >= 0 and not resumable:
            raise DamagedCheckpointError(
                f"Every checkpoint in the mirror {self._remote.label} is damaged, and the run will not start afresh "
                "by itself. Restore one from a copy, or pass fresh=True to start over.\n" + "\n".join(self.damage)
            )
        # Repeating some steps is better than a gap in the history, but starting over is not.
        if self.damage and resumable and resumable[0].meta["history"]["bytes"] <= history_bytes:
            for path in (path for saved in resumable for path in (saved.path / checkpoints.ENDING, saved.path)):
                if path.exists() and checkpoints.SavedCheckpoint.open(path).meta["history"]["bytes"] > history_bytes:
                    shutil.rmtree(path)

    def _fetch_checkpoint(self, name: str, digest: str) -> bool:
        source, target = layout.checkpoint_folder(name, digest), f"{checkpoints.NAME}/{name}"
        try:
            if self._present.get(f"{source}/{manifest.NAME}", 0) > manifest.MAX_BYTES:
                raise DamagedCheckpointError("its manifest is too large")
            path = self._fetch(f"{source}/{manifest.NAME}", f"{target}/{manifest.NAME}", Check({SHA256: digest}))
            for part in manifest.parse(path.read_bytes(), path.parent)["parts"].values():
                for file, facts in part["files"].items():
                    self._fetch(f"{source}/{file}", f"{target}/{file}", Check(facts))
        except DamagedCheckpointError as error:
            self.damage.append(f"Passing over {name} in the mirror: {error}.")
            return False
        return True

    def _fetch(self, source: str, target: str, check: Check | None = None) -> Path:
        path, name = self._staging / target, f"{self._copy}/{source}"
        if self._fetched.get(target) == name and path.exists():
            return path
        self._fetched.pop(target, None)
        if source not in self._present:
            raise DamagedCheckpointError(f"{path.name} is missing")
        _write(path, self._remote.pieces(name, self._present[source]), check)
        if check is not None and not check.matches:
            raise DamagedCheckpointError(f"{path.name} does not match its checksum")
        self._fetched[target] = name
        return path

    def _fetch_chunks(self, name: str, chunks: list[str]) -> int:
        """Put a growing file together up to its first damaged chunk, and return its length."""

        def pieces() -> Iterable[bytes]:
            for digest in chunks:
                source = f"{layout.CHUNKS}/{digest}"
                size = min(self._present.get(source, 0), layout.CHUNK_BYTES)
                data = b"".join(self._remote.pieces(f"{self._copy}/{source}", size))
                if checksum(data) != digest:
                    self.damage.append(f"The mirror's {name} is damaged, and is restored only up to the damage.")
                    return
                yield data

        _write(self._staging / name, pieces())
        return (self._staging / name).stat().st_size


def _write(path: Path, pieces: Iterable[bytes], check: Check | None = None) -> None:
    """Write and sync a file, and show `check` its pieces. Only the local disk's errors become a FolderError."""
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("wb")
    with file:
        for piece in pieces:
            if check is not None:
                check.update(piece)
            with writing_to(path):
                file.write(piece)
                file.flush()
        with writing_to(path):
            os.fsync(file.fileno())
            sync_directory(path.parent)
