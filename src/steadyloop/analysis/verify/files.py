"""Compare the files that a script itself writes in its run folder."""

from __future__ import annotations

import contextlib
import filecmp
import json
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from steadyloop.analysis.differences import tensor_differences

_OURS = re.compile(
    r"run\.json|(metrics|fingerprints|repeated)\.jsonl|log\.txt|code(-\d+)?\.patch|media|trackers|checkpoints|\..*"
    r"|attached|metrics\.digest\.json"
)
_LOG = re.compile(r"(?<![a-z])logs?(?![a-z])|\.(out|err)$|tfevents", re.IGNORECASE)
_WHOLE = ""  # in place of a key, for a file that is compared as bytes


class FileFindings(NamedTuple):
    """Files by their path within the run folder."""

    changed: dict[str, str]  # by the resume, and how
    logs: list[str]  # changed too, as is to be expected: a log also tells of the steps that a kill loses
    varying: list[str]  # between the unbroken runs, in whole or in part


def compare_files(first: Path, second: Path, resumed: Path) -> FileFindings:
    """What the resumed run's folder has otherwise than the first, leaving out what differs in the second too."""
    a, b, c = map(_files, (first, second, resumed))
    found = FileFindings({}, [], sorted(a - b))
    renaming = {Path(name).parent for name in a ^ b}  # Names in these folders hold a time or a process id.
    for name in sorted((a & b) | (c - a - b)):
        if name not in a:
            how = None if any(map(Path(name).is_relative_to, renaming)) else "only the resumed run has it"
        elif name not in c:
            how = "the resumed run lacks it"
        else:
            if noise := _differences(first / name, second / name):
                found.varying.append(name)
            changes = {} if _WHOLE in noise else _differences(first / name, resumed / name)
            how = next((text for key, text in changes.items() if key not in noise), None)
        if how and _LOG.search(name) and not zipfile.is_zipfile(first / name):
            found.logs.append(name)
        elif how:
            found.changed[name] = how
    return found


def _files(folder: Path) -> set[str]:
    tops = [path for path in folder.glob("*") if not _OURS.fullmatch(path.name)]
    return {str(x.relative_to(folder)) for top in tops for x in (top, *top.rglob("*")) if x.is_file()}


def _differences(a: Path, b: Path) -> dict[str, str]:
    """By key, where the format has keys. Equal objects need not pickle to equal bytes."""
    filecmp.clear_cache()  # It trusts sizes and times.
    if filecmp.cmp(a, b, shallow=False):
        return {}
    for read in (_read_torch, _read_archive, _read_json):
        with contextlib.suppress(Exception):  # It is not of this format.
            found = tensor_differences({"": read(a)}, {"": read(b)})
            return {
                item.path or ".": re.sub(r" in A\b(.*) in B\b", r" unbroken\1 resumed", str(item).lstrip(".: "))
                for item in found
            }
    return {_WHOLE: "the contents differ"}


def _read_torch(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _read_archive(path: Path) -> Any:
    """The members' checksums, without their dates. Of a torch file that cannot be loaded safely, only the tensors."""
    with zipfile.ZipFile(path) as archive:
        members = {item.filename: item.CRC for item in archive.infolist()}
    if any(name.endswith("/data.pkl") for name in members):
        return {"the checksum of its tensors": hash(tuple(sorted(x for n, x in members.items() if "/data/" in n)))}
    return members


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(1) not in b"[{":
            raise ValueError("not JSON")
    return json.loads(path.read_bytes())
