"""Keep logged media as files that history rows point to, and cut them back with the history."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyloop.atomic import sync_directory
from steadyloop.folder.links import require_inside, require_regular

if TYPE_CHECKING:
    from steadyloop.metrics.media import Media

NAME = "media"
# STEP/ROW-COLUMN-NAME.SUFFIX. The row's number tells whether the file comes after a checkpoint.
_FILE = re.compile(r"([0-9]{1,18})-[0-9]+-[A-Za-z0-9_.-]*")
_PATH = re.compile(rf"{NAME}/[0-9]{{1,18}}/{_FILE.pattern}")


class MediaFiles:
    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._unsynced: list[Path] = []

    def store(self, media: Media, name: str, step: int, row: int, column: int) -> dict[str, str]:
        """Write a file, and return what stands for it in the history."""
        relative = f"{NAME}/{step}/{row}-{column}-{re.sub('[^A-Za-z0-9_-]+', '_', name)[:80]}{media.suffix}"
        path = require_regular(require_inside(self._run_folder, relative))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # A fork may share that file.
        path.write_bytes(media.data)
        self._unsynced.append(path)
        return {"media": media.kind, "path": relative} | ({} if media.caption is None else {"caption": media.caption})

    def sync(self) -> None:
        """Runs on the saving thread, before a checkpoint counts on the files so far."""
        paths = [self._unsynced.pop() for _ in range(len(self._unsynced))]
        for path in filter(Path.exists, paths):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for parent in filter(Path.exists, {parent for path in paths for parent in path.parents[:2]}):
            sync_directory(parent)

    def cut_back(self, step: int, rows: int) -> None:
        for folder in (self._run_folder / NAME).glob("[0-9]*"):
            if folder.name.isdecimal() and int(folder.name) >= step and folder.is_dir() and not folder.is_symlink():
                for path in list(folder.iterdir()):
                    if (match := _FILE.fullmatch(path.name)) and (int(folder.name) > step or int(match[1]) >= rows):
                        path.unlink()
                if not any(folder.iterdir()):
                    folder.rmdir()


def is_media(value: Any) -> bool:
    """Whether a value of a row stands for a file, with a path that stays in the folder."""
    if type(value) is not dict or not all(isinstance(item, str) for item in value.values()):
        return False
    return "media" in value and bool(_PATH.fullmatch(value.get("path", "")))


def media_path(run_folder: Path, value: dict[str, str]) -> Path:
    """The file of a row's value. A link is refused, since it could make a report or a tracker send any file."""
    return require_inside(run_folder, value["path"])
