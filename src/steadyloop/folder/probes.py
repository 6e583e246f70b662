"""The lines of fingerprints.jsonl. Each begins with its checksum, so that damage never passes for a difference."""

from __future__ import annotations

import contextlib
import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from steadyloop.checkpoint.schema import FINGERPRINT, Each, check, is_count
from steadyloop.errors import FolderError
from steadyloop.folder.checkpoints import FINGERPRINTS
from steadyloop.folder.links import require_regular

if TYPE_CHECKING:
    from steadyloop.checkpoint.fingerprints import Fingerprint

MAX_BYTES = 64 << 20
STEPS_KEPT = 4  # after each checkpoint, for as long as that stays
_HEADER = {"start": is_count, "config": int, "conditions": dict}
_PROBE = (is_count, is_count, {"batch", "state"}, Each(str, FINGERPRINT))


class Probe(NamedTuple):
    """The fingerprints of one rank's batch of a step, or of its state after that step."""

    step: int
    rank: int
    what: str
    prints: dict[str, Fingerprint]


def read_probes(folder: Path, starts: int) -> tuple[dict[str, Any] | None, list[Probe]]:
    """The header and the fingerprints of a run with this many starts. No header means that there are none to go by."""
    with contextlib.suppress(OSError, FolderError, ValueError, TypeError, RecursionError):
        with require_regular(folder / FINGERPRINTS).open("rb") as file:
            *lines, _ = file.read(MAX_BYTES).split(b"\n")  # A kill may have cut the last one short.
        header, *probes = map(_parse, filter(bytes.strip, lines))
        check(header, _HEADER, "it")
        for probe in probes:
            check(tuple(probe), _PROBE, "it")
        if header["start"] in (starts, starts + 1):  # It is written just before its start is recorded.
            return header, [Probe(*probe) for probe in probes]
    return None, []


def render(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return b"[%d,%b]\n" % (zlib.crc32(text), text)


def _parse(line: bytes) -> Any:
    number, _, text = line.strip().removeprefix(b"\xef\xbb\xbf")[1:-1].partition(b",")
    if int(number) != zlib.crc32(text):
        raise ValueError("a line does not match its checksum")
    return json.loads(text)
