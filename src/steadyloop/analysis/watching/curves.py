"""Sample a few names from a growing history, at a cost that does not grow with its length."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from steadyloop.folder import history
from steadyloop.folder.digest import number
from steadyloop.folder.links import require_regular

SPANS = 256  # A history is cut into at most this many, and each gives a name one point.
BLOCK_BYTES = 256 * 1024  # how much of a span is searched for a name
_SEAL_BYTES = 256


class Curves:
    """The points of some names. `update` reads only what has been appended, unless the history was cut back."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.names, self._path = list(names), folder / history.NAME
        self._forget()

    def _forget(self) -> None:
        self._points: dict[str, dict[int, tuple[int, float]]] = {name: {} for name in self.names}  # by span
        self._offset, self._span, self._seal = 0, 16, b""

    def points(self, name: str) -> list[tuple[int, float]]:
        """Steps and values, in the history's order."""
        return list(self._points[name].values())

    def update(self) -> None:
        try:
            with require_regular(self._path).open("rb", buffering=0) as file:
                if self._seal_of(file) != self._seal:
                    self._forget()
                size = os.fstat(file.fileno()).st_size
                while size > self._span * SPANS:
                    self._span *= 2
                    self._points = {name: {at // 2: x for at, x in old.items()} for name, old in self._points.items()}
                self._read(file, size)
                self._seal = self._seal_of(file)
        except FileNotFoundError:
            self._forget()

    def _seal_of(self, file: BinaryIO) -> bytes:
        """The last bytes that were read, by which a file that was cut and has grown again is noticed."""
        return file.read(self._offset - file.seek(max(0, self._offset - _SEAL_BYTES)))

    def _read(self, file: BinaryIO, size: int) -> None:
        while (start := self._offset) < size:
            file.seek(start)
            block = file.read(min(BLOCK_BYTES, size - start))
            end = block.rfind(b"\n") + 1
            for name in self.names:
                self._search(name, block, end)
            if len(block) < BLOCK_BYTES:
                self._offset += end
                return
            self._offset = min(size, max(start + (end or len(block)), (start // self._span + 1) * self._span))

    def _search(self, name: str, block: bytes, end: int) -> None:
        key, at = json.dumps(name).encode(), 0
        while (at := block.find(key, at, end)) >= 0:
            span, line_end = (self._offset + at) // self._span, block.index(b"\n", at)
            rows = history.skim_lines(block[block.rfind(b"\n", 0, at) + 1 : line_end])
            at = line_end
            if rows and (value := number(rows[0].get(name))) is not None:
                self._points[name][span] = rows[0]["step"], value
                at = max(at, (span + 1) * self._span - self._offset)
