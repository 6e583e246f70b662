"""The layout of a mirror: numbered copies of a run, each with an index that is written last and names its files."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass
from typing import Any

from steadyloop.checkpoint.checksums import SHA256, is_checksum
from steadyloop.errors import DamagedCheckpointError, FolderError
from steadyloop.folder import attached, checkpoints, history, log_file, record
from steadyloop.folder.mirror.remote import Remote

NAME = "index.json"
FORMAT = 1
MAX_BYTES = 2 * record.MAX_BYTES
CHUNKS = "chunks"
CHUNK_BYTES = 4 << 20
# These are kept in chunks, so that only their ends are sent again.
GROWING = (history.NAME, log_file.NAME, log_file.OTHER_NAME, checkpoints.FINGERPRINTS)
_COPY = re.compile(r"run-([0-9]{4,9})-[0-9a-f]{8}")
_CHECKPOINT = re.compile(rf"{checkpoints.FOLDER_PATTERN}(/{checkpoints.ENDING})?")
_PLAIN = re.compile(rf"code(-[0-9]+)?\.patch|{attached.NAME}/{attached.FILE_PATTERN}|media(/(?!\.\.?(/|$))[^/\x00]+)+")


@dataclass
class Index:
    """One consistent state of a run."""

    record: dict[str, Any]
    step: int  # of the newest checkpoint to resume from, or -1
    checkpoints: dict[str, str]  # the checksum of each one's manifest, by its path in the checkpoints folder
    chunks: dict[str, list[str]]  # the checksums of each growing file's pieces

    def render(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @classmethod
    def parse(cls, data: bytes, where: str) -> Index:
        try:
            content = json.loads(data)
            if content.pop("format") > FORMAT:
                raise FolderError(f"{where} was written by a newer steadyloop. Upgrade, or use another mirror.")
            index = cls(**content)
            checksums = [*index.checkpoints.values(), *(chunk for file in index.chunks.values() for chunk in file)]
            if not (
                type(index.step) is int
                and {"config", "seed", "status"} <= set(index.record)
                and index.starts
                and set(index.chunks) <= set(GROWING)
                and all(map(_CHECKPOINT.fullmatch, index.checkpoints))
                and all(is_checksum(text, SHA256) for text in checksums)
            ):
                raise ValueError("it has an entry that steadyloop never writes")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedCheckpointError(
                f"{where} is damaged ({error}). Restore it from a copy, or pass fresh=True to start over."
            ) from None
        return index

    @property
    def starts(self) -> list[tuple[Any, Any]]:
        """What tells this run from any other, also from one that branched off it."""
        return [(start["time"], start.get("host")) for start in self.record["starts"]]


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_plain(name: str) -> bool:
    """Whether a file is mirrored under its own name. No such name leads out of the run folder."""
    if os.name == "nt" and ("\\" in name or ":" in name):
        return False
    return _PLAIN.fullmatch(name) is not None and not name.endswith(".tmp")


def checkpoint_folder(name: str, manifest_checksum: str) -> str:
    """A resume can give an old name to new content, which must not replace the old before it is whole."""
    return f"{checkpoints.NAME}/{name.replace('/', '-')}.{manifest_checksum[:12]}"


def next_copy(previous: str | None, index: Index) -> str:
    number = 1 if previous is None else _number(previous) + 1
    return f"run-{number:04d}-{checksum(repr(index.starts[0]).encode())[:8]}"


def _number(copy: str) -> int:
    return int(copy.split("-")[1])


def current_copy(remote: Remote) -> tuple[str | None, bytes]:
    """The newest copy that has an index, and the text of that."""
    for copy in sorted(filter(_COPY.fullmatch, remote.children()), key=lambda name: (_number(name), name))[::-1]:
        with contextlib.suppress(FileNotFoundError):
            return copy, remote.read(f"{copy}/{NAME}", MAX_BYTES)
    return None, b""
