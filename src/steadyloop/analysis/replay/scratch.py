"""The temporary folder that a replay runs in."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from steadyloop.errors import UsageError
from steadyloop.folder import lock

_SECONDS_TO_LOCK = 60


@contextlib.contextmanager
def scratch_folder(run: Path, given: str | os.PathLike[str] | None) -> Iterator[Path]:
    """By default beside the run, where its checkpoints can be linked and all machines of a job can reach it."""
    run = run.resolve()
    beside = run.parent if os.access(run.parent, os.W_OK) else Path(tempfile.gettempdir())
    parent = (beside if given is None else Path(given).expanduser()).resolve()
    if parent.is_relative_to(run):
        raise UsageError(f"The scratch folder lies within {run}, which a replay does not change. Choose another.")
    prefix = f".{run.name[:100]}.replay-"
    for left in parent.glob(f"{glob.escape(prefix)}*.tmp"):  # by a replay that was killed
        with contextlib.suppress(OSError):
            has_begun = (left / lock.NAME).exists() or time.time() - left.stat().st_mtime > _SECONDS_TO_LOCK
            if has_begun and not lock.is_locked(left):
                shutil.rmtree(left)
    try:
        root = Path(tempfile.mkdtemp(".tmp", prefix, parent))
        held = lock.FolderLock(root)
    except OSError as error:
        raise UsageError(f"Cannot make a folder in {parent}: {error.strerror}. Choose another as scratch.") from None
    try:
        yield root
    finally:
        held.release()
        shutil.rmtree(root, ignore_errors=True)
