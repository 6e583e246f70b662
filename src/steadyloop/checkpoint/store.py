"""Write, commit, read and remove checkpoint folders, so that whatever looks like one is whole.

Importing this needs neither torch nor NumPy, and nor does opening or verifying a checkpoint.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from steadyloop.atomic import sync_directory
from steadyloop.checkpoint import manifest
from steadyloop.checkpoint.manifest import JSON, TENSORS, file_stem
from steadyloop.errors import CheckpointError, DamagedCheckpointError

if TYPE_CHECKING:
    from steadyloop.checkpoint.snapshot import Snapshot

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
            size = sum(file.write(piece) for piece in pieces)
            file.flush()
            os.fsync(file.fileno())
    return size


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


def write_parts(staging: Path, snapshot: Snapshot) -> dict[str, Any]:
    """Write and sync a snapshot's parts, and return their entries for `commit`.

    Several processes may write different parts into one folder. One that fails removes only its own.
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
                files[name] = {"size": size, "sha256": snapshot.sha256(part, suffix)}
            entries[part] = {"files": files}
    except BaseException:
        for name in (file_stem(part) + suffix for part in snapshot.parts for suffix in (JSON, TENSORS)):
            with suppress(OSError):
                (staging / name).unlink()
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
) -> Checkpoint:
    """Turn staged parts into the checkpoint `target`, which must not exist yet, in one atomic step.

    `before_rename` is the last chance to call it off, by raising. A failure removes what was staged.
    """
    renamed = False
    try:
        data = manifest.render(entries, meta)
        content = manifest.parse(data, target)
        _write_file(staging / manifest.NAME, [data])
        with _writing(target):
            # Another process's sweep or failure may have taken files since they were written.
            for entry in content["parts"].values():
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
    return Checkpoint(target, content)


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


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Name the file in every error, and tell damage from trouble that leaves the file intact."""
    try:
        yield
    except (DamagedCheckpointError, FileNotFoundError, NotADirectoryError) as error:
        reason = "it is missing" if isinstance(error, OSError) else error
        raise DamagedCheckpointError(
            f"{path} is damaged: {reason}. Restore it from a backup, or use another checkpoint."
        ) from error
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {path}: {error}") from error
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror or error}. Check its permissions and the disk."
        ) from error


def _open(path: Path) -> BinaryIO:
    if not stat.S_ISREG(path.lstat().st_mode):  # A link leads outside the folder, and a pipe would hang.
        raise DamagedCheckpointError("it is not a regular file")
    return path.open("rb")


class Checkpoint:
    """A committed checkpoint. Get one from `Checkpoint.open` or `commit`."""

    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        self.path = path
        self.meta: dict[str, Any] = content["meta"]
        self._files = {part: entry["files"] for part, entry in content["parts"].items()}
        self.parts: tuple[str, ...] = tuple(self._files)
        self.size: int = sum(file["size"] for files in self._files.values() for file in files.values())
        self._verified = False

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, parts={self.parts})"

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Read and check the manifest, and nothing else."""
        folder = Path(path)
        with _reading(folder / manifest.NAME), _open(folder / manifest.NAME) as file:
            if os.fstat(file.fileno()).st_size > manifest.MAX_BYTES:
                raise DamagedCheckpointError(f"it is larger than {manifest.MAX_BYTES} bytes")
            return cls(folder, manifest.parse(file.read(), folder))

    def digest(self, part: str) -> str:
        """The hash that the part's snapshot had. No file is read."""
        files = self._files_of(part)
        return manifest.combine_digests(files[name]["sha256"] for name in sorted(files))

    def verify(self) -> None:
        """Raise DamagedCheckpointError unless every file has its recorded size and checksum."""
        self._verified = False
        for part in self.parts:
            self._verify(part)
        self._verified = True

    def read(self, part: str, devices: bool = False) -> Any:
        """A part's value, in memory of its own.

        Tensors are on the CPU, or with `devices` on the type of device they came from, if there is one.
        """
        from steadyloop.checkpoint import decoding, tensorfile

        files = self._files_of(part)
        if not self._verified:
            self._verify(part)
        text, tensors = (self.path / (file_stem(part) + suffix) for suffix in (JSON, TENSORS))
        with ExitStack() as stack:
            fetch: decoding.Fetch = _no_tensors
            if tensors.name in files:
                with _reading(tensors):
                    fetch = tensorfile.Reader(stack.enter_context(_open(tensors))).fetch
            with _reading(text), _open(text) as file:
                return decoding.decode(manifest.parse_json(file.read()), fetch, "devices" if devices else "cpu")

    def _files_of(self, part: str) -> Any:
        if part not in self._files:
            raise CheckpointError(f"{self.path} has no part {part!r}. Choose among {list(self.parts)}.")
        return self._files[part]

    def _verify(self, part: str) -> None:
        for name, expected in self._files[part].items():
            with _reading(self.path / name), _open(self.path / name) as file:
                size = os.fstat(file.fileno()).st_size
                if size != expected["size"]:
                    raise DamagedCheckpointError(f"it has {size} bytes, not {expected['size']}")
                checksum = hashlib.sha256()
                while piece := file.read(1 << 20):
                    checksum.update(piece)
                if checksum.hexdigest() != expected["sha256"]:
                    raise DamagedCheckpointError("it does not match its checksum")


def _no_tensors(key: str, shape: list[int], dtype: Any) -> Any:
    raise DamagedCheckpointError(f"it refers to the tensor {key!r}, but the part has no tensor file")
