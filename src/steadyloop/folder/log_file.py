"""Write the run's messages to log.txt, and make way if the script keeps a file of that name too."""

from __future__ import annotations

import contextlib
import zlib
from pathlib import Path

from steadyloop.folder.links import require_regular

NAME = "log.txt"
OTHER_NAME = "steadyloop.log"  # ours, once log.txt is the script's
_NOTE = ".log.tmp"  # while a run is open: how long log.txt is as we left it, and how it begins
_HEAD_BYTES = 24


def log_path(folder: Path) -> Path:
    return folder / (OTHER_NAME if (folder / OTHER_NAME).exists() else NAME)


def make_way(folder: Path) -> None:
    """log.txt is the script's from now on."""
    require_regular(folder / OTHER_NAME).touch()


def append(folder: Path, text: str) -> None:
    data, path = text.encode("utf-8", "backslashreplace"), log_path(folder)
    if path.name == NAME:
        with require_regular(path).open("a+b") as file:
            size = file.tell()
            file.seek(0)
            head = file.read(_HEAD_BYTES)
            if (ours := _our_part(folder, size, head)) == size:
                # Noted first, so that after a kill the file is never longer than we think.
                mark = f"{size + len(data)} {zlib.crc32((head + data)[:_HEAD_BYTES])}"
                require_regular(folder / _NOTE).write_text(mark)
                file.write(data)
                return
            file.seek(0)
            earlier, theirs = file.read(ours), file.read()
            require_regular(folder / OTHER_NAME).write_bytes(earlier)
            if ours:  # In place, since the script may hold the file open.
                file.truncate(0)
                file.write(theirs)
    with require_regular(folder / OTHER_NAME).open("ab") as file:
        file.write(data)


def _our_part(folder: Path, size: int, head: bytes) -> int:
    with contextlib.suppress(OSError, ValueError):
        expected, checksum = map(int, require_regular(folder / _NOTE).read_text().split())
        return min(size, expected) if zlib.crc32(head) == checksum else 0
    return size


def forget(folder: Path) -> None:
    """The run is over, or has been moved aside. After a kill the note stays, for the next start."""
    (folder / _NOTE).unlink(missing_ok=True)
