"""The results that were attached to a run: a file for each call, so that no two writers ever share one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadyloop.atomic import sync_directory, write_text
from steadyloop.errors import FolderError, UsageError
from steadyloop.folder import history
from steadyloop.folder.links import require_inside, require_regular
from steadyloop.folder.media import is_media

NAME = "attached"
FILE_PATTERN = r"[0-9]{6,18}-[0-9a-f]{12}\.json"
MAX_BYTES = 1 << 20
_FILE = re.compile(FILE_PATTERN)


def _serial(name: str) -> int:
    return int(name.partition("-")[0])


def files_of(folder: Path) -> list[Path]:
    """In the order of attaching. That goes by a count, since the clocks of two machines may differ."""
    path = require_inside(folder, NAME)
    try:
        names = list(filter(_FILE.fullmatch, os.listdir(path)))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise FolderError(f"Cannot list {path}: {error.strerror}. Check its permissions.") from error
    return [path / name for name in sorted(names, key=lambda name: (_serial(name), name))]


def read_row(path: Path) -> dict[str, Any]:
    try:
        with require_regular(path).open("rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        row = history.parse_row(data)
        if "time" not in row or any(map(is_media, row.values())):
            raise ValueError("it needs a time, and numbers only")
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise FolderError(f"{path} is not an attached result ({error}). Mend or remove it.") from None
    return row


def read_attached(folder: Path) -> list[dict[str, Any]]:
    """By step, and within a step in the order of attaching."""
    return sorted(map(read_row, files_of(folder)), key=lambda row: row["step"])


def write_row(folder: Path, step: int, values: Mapping[str, float]) -> Path | None:
    """Returns the new file, or None if that step has these very values already."""
    files = files_of(folder)
    present: dict[str, Any] = {}
    for row in (row for row in map(read_row, files) if row["step"] == step):
        present |= row
    if all(repr(present.get(name)) == repr(value) for name, value in values.items()):
        return None
    text = history.line_of({"step": step, "time": round(time.time(), 3), **values})
    if len(text) > MAX_BYTES:
        raise UsageError(f"These values take more than {MAX_BYTES >> 20} MiB. Attach fewer in one call.")
    serial = _serial(files[-1].name) + 1 if files else 1
    try:
        (folder / NAME).mkdir(exist_ok=True)
        sync_directory(folder)
        write_text(path := folder / NAME / f"{serial:06d}-{os.urandom(6).hex()}.json", text)
    except OSError as error:
        raise FolderError(
            f"Cannot attach to {folder}: {error.strerror or error}. Check that {folder / NAME} can be written, as a "
            "folder, and that the disk has room."
        ) from error
    return path
