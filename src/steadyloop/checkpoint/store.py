"""Write, commit and remove checkpoint folders, so that whatever looks like one is whole."""

from __future__ import annotations

import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyloop import activity
from steadyloop.atomic import sync_directory
from steadyloop.checkpoint import checksums, manifest
from steadyloop.checkpoint.manifest import JSON, TENSORS, file_stem
from steadyloop.errors import CheckpointError

if TYPE_CHECKING:
    from steadyloop.checkpoint.snapshot import Snapshot

WRITE_BACK_BYTES = 16 << 20

_REMEDIES = {
    errno.ENOSPC: "The disk is full: free some space, or keep fewer checkpoints.",
    errno.EDQUOT: "Your disk quota is used up: free some space, or keep fewer checkpoints.",
    errno.EROFS: "The file system is read-only: use a folder on a writable one.",
    errno.EACCES: "Fix the folder's permissions, or use a folder that you may write to.",
    errno.EPERM: "Fix the folder's permissions, or use a folder that you may write to.",
    errno.EFBIG: "The file is over a size limit: raise it (ulimit -f), or use another file system.",
    errno.EEXIST: "Move away what has that name, or use another name.",
}


@contextmanager
def _writing(path: Path, verb: str = "write") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the disk and its mount, then try again.")
        raise CheckpointError(f"Cannot {verb} {path}: {error.strerror or error}. {remedy}") from error


def _write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> int:
    with _writing(path):
        path.unlink(missing_ok=True)  # A killed save may have left it.
        with path.open("xb") as file:
            size = sent = 0
            for piece in pieces:
                size += file.write(piece)
                activity.note()
                if size - sent >= WRITE_BACK_BYTES:
                    _start_write_back(file.fileno())
                    sent = size
            file.flush()
            os.fsync(file.fileno())
    return size


def _start_write_back(descriptor: int) -> None:
    """Let the disk work while the rest is written. What it has taken leaves the page cache, which the data needs."""
    if sys.platform == "linux":
        with suppress(OSError):  # It is only advice. The sync reports a write that failed.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _make_folder(path: Path) -> None:
    if not path.parent.exists():
        _make_folder(path.parent)
        sync_directory(path.parent.parent)
    path.mkdir(exist_ok=True)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def staging_path(target: Path) -> Path:
    """Where `target` is put together: beside it, since a rename cannot cross file systems."""
    return target.with_name(f".{target.name}.tmp")


def write_parts(staging: Path, snapshot: Snapshot, *, shared: bool = False) -> dict[str, Any]:
    """Write and sync a snapshot's parts, and return their entries for `commit`.

    Several processes may write different parts into a `shared` folder. One that fails removes only its own, and leaves
    the folder, or the others would fail too and hide the cause.
    """
    entries: dict[str, Any] = {}
    try:
        with _writing(staging):
            _make_folder(staging)
        for part in snapshot.parts:
            files = {}
            for suffix in snapshot.suffixes(part):
                name = file_stem(part) + suffix
                size = _write_file(staging / name, snapshot.stream(part, suffix))
                files[name] = {"size": size, checksums.CURRENT: snapshot.checksum(part, suffix)}
            entries[part] = {"files": files}
    except BaseException:
        for name in (file_stem(part) + suffix for part in snapshot.parts for suffix in (JSON, TENSORS)):
            with suppress(OSError):
                (staging / name).unlink()
        if not shared:
            with suppress(OSError):
                staging.rmdir()
        raise
    return entries


def commit(
    staging: Path,
    target: Path,
    entries: Mapping[str, Any],
    meta: Mapping[str, Any],
    before_rename: Callable[[], None] | None = None,
) -> None:
    """Turn staged parts into the checkpoint `target`, which must not exist yet, in one atomic step.

    `before_rename` is the last chance to call it off, by raising. A failure removes what was staged.
    """
    renamed = False
    try:
        _write_file(staging / manifest.NAME, [manifest.render(entries, meta)])
        with _writing(target):
            # Another process's sweep or failure may have taken files since they were written.
            for entry in entries.values():
                for name, file in entry["files"].items():
                    if (staging / name).stat().st_size != file["size"]:
                        raise OSError(errno.EIO, f"{name} changed after it was written")
            sync_directory(staging)
        if before_rename is not None:
            before_rename()
        with _writing(target):
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "it already exists")
            staging.rename(target)
            renamed = True
            sync_directory(target.parent)
    except BaseException:
        with suppress(OSError):
            if renamed:  # It may not survive a power cut, so nothing may come to rely on it.
                target.rename(staging)
            _remove(staging)
        raise


def discard(path: Path) -> None:
    """Remove a checkpoint, if it is there. A kill halfway leaves only something for `sweep`."""
    doomed = path.with_name(f".{path.name}.old.tmp")
    with _writing(path, "remove"):
        _remove(doomed)
        try:
            path.rename(doomed)
        except FileNotFoundError:
            return
        sync_directory(path.parent)
    # NFS cannot remove a folder while a reader has a file open. It is out of sight, and sweep retries.
    with suppress(OSError):
        _remove(doomed)


def sweep(parent: Path) -> None:
    """Remove, as far as possible, what killed saves and removals left. No save may be under way."""
    for leftover in list(parent.glob(".*.tmp")):
        with suppress(OSError):
            _remove(leftover)
