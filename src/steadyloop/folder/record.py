"""Read and write run.json: the format version, status, config, seed and one entry per start."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyloop.atomic import write_text
from steadyloop.checkpoint.schema import check, check_json, is_count
from steadyloop.errors import FolderError
from steadyloop.folder.links import require_regular

NAME = "run.json"
FORMAT = 3
MAX_BYTES = 64 * 1024 * 1024
STATUSES = ("running", "stopped", "failed", "finished")
# What a start holds is only ever shown, so its readers take it as it comes.
_SCHEMA = {
    "id?": str,
    "folder?": str,
    "status": set(STATUSES),
    "config": dict,
    "seed": int,
    "reseed?": bool,
    "skip_steps?": [(is_count, is_count)],
    "lineage?": [{"how": {"fork", "rewind", "copy"}, "id": str, "folder": str, "step": is_count}],
    "starts": [dict],
}


def identity_of(record: Mapping[str, Any]) -> str:
    """Its id, or for a record that has lost that, one that stays the same."""
    return record.get("id") or hashlib.sha256(json.dumps(record["starts"][:1]).encode()).hexdigest()[:32]


@contextlib.contextmanager
def reading_json(path: Path, kind: str) -> Iterator[Any]:
    """The content of the file that makes its folder a `kind`. A ValueError in the block counts as damage too."""
    try:
        if require_regular(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        yield json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise FolderError(f"{path.parent} is not a {kind}: it has no {path.name}. Check the path.") from None
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise FolderError(
            f"{path} is damaged or not steadyloop's: {error}. Restore it from a copy, or use another folder."
        ) from error


def read_record(folder: Path) -> dict[str, Any]:
    with reading_json(folder / NAME, "run folder") as record:
        if not isinstance(record, dict) or type(record.get("format")) is not int:
            raise ValueError("it has no format version")
        if record["format"] > FORMAT:
            raise FolderError(
                f"{folder} was written in format {record['format']}, and this steadyloop reads formats up to "
                f"{FORMAT}. Upgrade steadyloop, or use another folder."
            )
        check_json(record)
        check(record, _SCHEMA, "the record")
        return record


def write_record(folder: Path, record: dict[str, Any]) -> None:
    text = json.dumps(record, indent=2, allow_nan=False) + "\n"
    if len(text) > MAX_BYTES:
        raise FolderError(
            f"{folder / NAME} would be larger than {MAX_BYTES >> 20} MiB, and could not be read back. Keep data out of "
            "the config: pass its path."
        )
    write_text(folder / NAME, text)
