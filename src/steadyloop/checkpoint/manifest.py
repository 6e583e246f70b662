"""The manifest, which names a checkpoint's files and guards them and itself with checksums."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from steadyloop.checkpoint import checksums
from steadyloop.checkpoint.json_text import CANONICAL, json_tokens
from steadyloop.checkpoint.schema import is_count
from steadyloop.errors import DamagedCheckpointError, FolderError, UnstorableError

FORMAT = 3
NAME = "manifest.json"
MAX_BYTES = 64 << 20
JSON, TENSORS = ".json", ".safetensors"

_RESERVED = re.compile(r"manifest|con|prn|aux|nul|(com|lpt)\d")  # All but the first are Windows devices.


def file_stem(part: str) -> str:
    """A file name for a part that no other part shares, even where case is ignored."""
    raw = part.encode("utf-8", "surrogatepass")
    stem = re.sub(rb"[^a-z0-9_@-]", lambda match: b"%%%02x" % match[0][0], raw).decode()
    if not stem or _RESERVED.fullmatch(stem):
        return f"{stem}%"
    return stem if len(stem) <= 100 else f"{stem[:60]}~{hashlib.sha256(raw).hexdigest()[:32]}"


def combine_digests(of_files: Iterable[str]) -> str:
    """A part's digest, from the checksums of its JSON file and then its tensor file."""
    return hashlib.sha256("".join(of_files).encode()).hexdigest()


def parse_json(data: bytes) -> Any:
    """Parse strict JSON, with or without a byte-order mark."""
    try:
        return json.loads(data.decode("utf-8-sig"), parse_constant=_reject)
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"it is not valid JSON ({error})") from error


def _reject(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not allowed")


def _checksum(canonical: str) -> str:
    return hashlib.sha256(canonical.encode()).hexdigest()


def _with_text_keys(value: Any) -> Any:
    """The value with the keys that a reader will see, since the checksum covers them in sorted order."""
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else json.dumps(key): _with_text_keys(x) for key, x in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, (list, tuple)) else value


def render(entries: Mapping[str, Any], meta: Mapping[str, Any]) -> bytes:
    try:
        content = _with_text_keys({"format": FORMAT, "meta": meta, "parts": entries})
        content["checksum"] = _checksum("".join(json_tokens(content, **CANONICAL)))
    except (TypeError, ValueError, RecursionError) as error:
        raise UnstorableError(f"A checkpoint's meta must be plain JSON ({error}). Store it as a part.") from error
    data = "".join(json_tokens(content, indent=1)).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise UnstorableError(f"A manifest of {len(data)} bytes is over {MAX_BYTES}. Store meta as a part.")
    return data


def parse(data: bytes, folder: Path) -> dict[str, Any]:
    content = parse_json(data)
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise DamagedCheckpointError("it has no format version")
    checksum = content.pop("checksum", None)
    try:
        versions = (
            n for n in range(FORMAT, 0, -1) if checksum == _checksum(json.dumps(content | {"format": n}, **CANONICAL))
        )
        intact = next(versions, None)  # the version under which it was written
    except RecursionError as error:
        raise DamagedCheckpointError("it is nested too deeply") from error
    # A later format may guard itself in another way. But if only the version differs, that is damage.
    if content["format"] > FORMAT and not intact:
        raise FolderError(
            f"The checkpoint {folder} has format version {content['format']}, and this steadyloop "
            f"reads up to {FORMAT}. Upgrade steadyloop."
        )
    if content["format"] != intact:
        raise DamagedCheckpointError("it does not match its own checksum")
    if not isinstance(content.get("meta"), dict) or not isinstance(content.get("parts"), dict):
        raise DamagedCheckpointError("it lacks its meta or its parts")
    for part, entry in content["parts"].items():
        if not _is_entry(file_stem(part), entry):
            raise DamagedCheckpointError(f"its entry for {part!r} is malformed")
    return content


def _is_entry(stem: str, entry: Any) -> bool:
    files = entry.get("files") if isinstance(entry, dict) else None
    # File names follow from the part's name, so a manifest cannot point outside its folder.
    if not isinstance(files, dict) or set(files) - {stem + TENSORS} != {stem + JSON}:
        return False
    return all(
        isinstance(file, dict) and is_count(file.get("size")) and checksums.has_one(file) for file in files.values()
    )
