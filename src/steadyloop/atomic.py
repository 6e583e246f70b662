"""Write files so that a kill at any moment leaves the old content or the new, never a mix."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# What Windows, and some network and FUSE file systems, answer when asked to open or sync a directory.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES}


def sync_directory(path: str | os.PathLike[str]) -> None:
    """Make the names in a directory survive a power cut, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if it fails.

    It lies beside the target, since a rename cannot cross file systems. An OSError passes through.
    """
    target = Path(path)
    # Not from `random`, whose state belongs to the training run.
    temporary = target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        yield temporary
        with temporary.open("r+b") as file:  # Windows syncs only what is open for writing.
            os.fsync(file.fileno())
        temporary.replace(target)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    sync_directory(target.parent)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Replace a file with `text` as UTF-8, its line ends unchanged."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))
