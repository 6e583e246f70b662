"""Choose the logged images, text and histograms that fit in a page, and read them."""

from __future__ import annotations

import base64
import json
import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from steadyloop.analysis.report.curves import Logged
from steadyloop.analysis.report.page import encode
from steadyloop.errors import FolderError
from steadyloop.folder.media import media_path

MAX_FRAMES = 50  # steps at which one logged name of one run is shown
MAX_TEXT_BYTES = 20_000
_PNG = b"\x89PNG\r\n\x1a\n"


class MediaSeries:
    """The media that one run logged under one name."""

    def __init__(self, folder: Path, logged: Logged) -> None:
        self.folder = folder
        self.waiting = [logged[index] for index in islice(_spread(len(logged)), MAX_FRAMES)]  # the most wanted first
        # What the page gets. Those of the chosen that are neither frames nor unreadable were too large for it.
        self.shown: dict[str, Any] = {"count": len(logged), "chosen": len(self.waiting), "unreadable": 0, "frames": []}


def fill(all_series: Sequence[MediaSeries], room: int) -> None:
    """Add up to `room` bytes of frames. The series take turns, so each has its last frame before any has two."""
    for turn in range(MAX_FRAMES):
        for series in all_series:
            for step, value in series.waiting[turn : turn + 1]:
                try:
                    content = _content(series.folder, value, room)
                except (FolderError, OSError, ValueError, TypeError, LookupError, RuntimeError, OverflowError):
                    series.shown["unreadable"] += 1  # A live run may cut its media back at any moment.
                    continue
                if content is not None:
                    frame = {"step": step, "caption": value.get("caption", ""), **content}
                    if (size := len(encode(frame)) + 1) <= room:
                        room -= size
                        series.shown["frames"].append(frame)
    for series in all_series:
        series.shown["frames"].sort(key=lambda frame: frame["step"])


def _spread(count: int) -> Iterator[int]:
    """The last index, the first, and then ever finer between them, so that any prefix covers the whole run."""
    yield from dict.fromkeys([count - 1, 0])
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def _content(folder: Path, value: dict[str, str], room: int) -> dict[str, Any] | None:
    """None if the file is too large."""
    path = media_path(folder, value)
    if not path.is_file():
        raise FileNotFoundError(path)
    if value["media"] == "text":
        with path.open("rb") as file:
            return {"text": file.read(MAX_TEXT_BYTES).decode(errors="replace") + ("…" if file.read(1) else "")}
    if value["media"] not in ("image", "histogram"):
        return {"text": f"A file, in the run's folder at {value['path']}"}
    if path.stat().st_size > room:
        return None
    data = path.read_bytes()
    if value["media"] == "image":
        if not data.startswith(_PNG):
            raise ValueError("not a PNG")
        return {"png": base64.b64encode(data).decode()}
    stored = json.loads(data)
    edges, counts = ([float(number) for number in stored[key]] for key in ("edges", "counts"))
    if len(edges) != len(counts) + 1 or not all(map(math.isfinite, edges + counts)):
        raise ValueError("not a histogram")
    return {"edges": edges, "counts": counts}
