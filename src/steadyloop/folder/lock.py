"""Let one process at a time write to a run folder."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import sys
import uuid
from pathlib import Path

from steadyloop.errors import FolderError
from steadyloop.folder.links import require_regular

NAME = ".lock"
_BUSY = (errno.EACCES, errno.EAGAIN, errno.EDEADLK)
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

# A POSIX lock belongs to the process: it would be granted twice, and closing any descriptor of the file drops
# it. So the process keeps a list of what it holds, and never opens those files a second time.
_held: dict[Path, FolderLock] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held.clear)

if sys.platform == "win32":
    import msvcrt

    _OFFSET = 1 << 20  # Windows forbids reading locked bytes, so lock one far beyond the content.

    def _take(descriptor: int) -> None:
        os.lseek(descriptor, _OFFSET, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    _probe = _take
else:

    def _take(descriptor: int) -> None:
        # Not flock: forked data workers would inherit that, and hold the folder after a kill.
        os.lockf(descriptor, os.F_TLOCK, 0)

    def _probe(descriptor: int) -> None:
        os.lockf(descriptor, os.F_TEST, 0)


class FolderLock:
    """A lock that the kernel drops when the process dies, on a file that is never deleted.

    The file names its owner. Where the file system has no locks, that still stops the earlier of two writers
    at its next commit.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / NAME
        self.token = uuid.uuid4().hex
        self.enforced = True
        if self._path in _held:
            raise _in_use(folder, "another Run in this process")
        self._descriptor: int | None = os.open(require_regular(self._path), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._acquire(self._descriptor)
        except BaseException:
            self.release()
            raise
        _held[self._path] = self

    def _acquire(self, descriptor: int) -> None:
        try:
            _take(descriptor)
        except OSError as error:
            if error.errno in _BUSY:
                raise _in_use(self._path.parent, _describe(_read_owner(descriptor))) from None
            if error.errno not in _UNSUPPORTED:
                raise
            self.enforced = False
        owner = json.dumps({"token": self.token, "host": socket.gethostname(), "pid": os.getpid()}).encode()
        os.lseek(descriptor, 0, os.SEEK_SET)
        os.write(descriptor, owner)
        os.ftruncate(descriptor, len(owner))
        os.fsync(descriptor)

    def check(self) -> None:
        """Raise unless the folder is still ours."""
        descriptor = self._descriptor
        with contextlib.suppress(FileNotFoundError):
            if (
                descriptor is not None
                and os.path.samestat(os.fstat(descriptor), self._path.stat())
                and _read_owner(descriptor).get("token") == self.token
            ):
                return
        raise FolderError(
            f"{self._path.parent} was moved, deleted or taken over by another process while this run was using "
            "it, so nothing more is saved there. Make sure that only one job runs, and start it again."
        )

    def release(self) -> None:
        if _held.get(self._path) is self:
            del _held[self._path]
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def is_locked(folder: Path) -> bool:
    """Whether a live process is writing to the folder. Asking never takes the lock from it."""
    path = folder.resolve() / NAME
    if path in _held:
        return True
    try:
        descriptor = os.open(require_regular(path), os.O_RDONLY)
    except (OSError, FolderError):
        return False
    try:
        _probe(descriptor)
    except OSError as error:
        return error.errno in _BUSY
    finally:
        os.close(descriptor)
    return False


def _read_owner(descriptor: int) -> dict[str, object]:
    os.lseek(descriptor, 0, os.SEEK_SET)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(owner := json.loads(os.read(descriptor, 4096)), dict):
            return owner
    return {}


def _describe(owner: dict[str, object]) -> str:
    return f"process {owner['pid']!r} on {owner['host']!r}" if {"pid", "host"} <= set(owner) else "another process"


def _in_use(folder: Path, owner: str) -> FolderError:
    return FolderError(f"{folder} is in use by {owner}. Wait for it, stop it, or give this run another folder.")
