"""Wait for files that another machine wrote, which a network file system may show late."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from steadyloop.errors import FolderError

SECONDS = 90.0  # NFS caches what a folder holds for up to a minute by default.


def wait_until_visible(paths: Iterable[Path]) -> None:
    deadline = time.monotonic() + SECONDS
    for path in paths:
        while not path.exists():
            if time.monotonic() > deadline:
                raise FolderError(
                    f"Another rank wrote {path}, but it did not appear on this machine within {SECONDS:g} s. "
                    "Put the run folder on a file system that all nodes share."
                )
            for parent in path.parents[:3]:
                with contextlib.suppress(OSError):  # Opening a folder makes NFS ask the server again.
                    os.scandir(parent).close()
            time.sleep(0.05)
