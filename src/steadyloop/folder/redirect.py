"""Under `verify` and in a replay, lead a script from its run folders to scratch ones."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

VARIABLE = "STEADYLOOP_VERIFY"
ORDERS = "orders.json"  # what is wanted of this start
EVENTS = "events.jsonl"  # what the start reports
_opened: Counter[Path] = Counter()
_prepared: dict[Path, Path] = {}


def scratch() -> Path | None:
    """The folder that this process was given, or None in a normal run."""
    value = os.environ.get(VARIABLE)
    return Path(value) if value else None


def read_orders(root: Path) -> dict[str, Any]:
    return dict(json.loads((root / ORDERS).read_text()))


def report(root: Path, event: dict[str, Any]) -> None:
    # One write to the end of the file, so that the ranks' lines do not mix.
    with (root / EVENTS).open("ab", buffering=0) as file:
        file.write(json.dumps({**event, "time": time.time()}).encode() + b"\n")


def claim(root: Path, folder: Path, fresh: bool) -> Path:
    """Where a Run on `folder` goes. It is the same at each start, and new if `fresh` replaces an earlier Run."""
    folder = folder.resolve()
    if folder.is_relative_to(root):
        return folder
    if fresh or not _opened[folder]:
        _opened[folder] += 1
    return _stand_in(root, folder)


def claim_prepared(folder: Path, prepared: Path) -> bool:
    """Lead a Run on `folder` to the one that a replay has laid out, unless another folder has gone there already."""
    if not _prepared:
        _prepared[folder.resolve()] = prepared
    return folder.resolve() in (*_prepared, prepared)


def follow(path: Path) -> Path:
    """The scratch counterpart of a run folder, or of something within one, if there is such. Else `path`."""
    if (root := scratch()) is not None:
        resolved = path.resolve()
        for folder in (resolved, *resolved.parents):
            if (moved := _stand_in(root, folder) / resolved.relative_to(folder)).exists():
                return moved
    return path


def first_stand_in(folder: Path) -> str:
    """Where, below verify's folder, the first Run on `folder` goes."""
    return str(_stand_in(Path(), folder.resolve()))


def _stand_in(root: Path, folder: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    return _prepared.get(folder) or root / f"{digest}-{_opened[folder] or 1}" / folder.name
