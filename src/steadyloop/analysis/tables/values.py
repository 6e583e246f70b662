"""Find a run's values at one step or at its last, parsing only the lines of its history that may hold them."""

from __future__ import annotations

import bisect
import contextlib
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from steadyloop.errors import FolderError
from steadyloop.folder import history
from steadyloop.folder.links import require_regular

BLOCK = 16 * 1024
_STEP = re.compile(rb'\{"step":(\d{1,18}),')
Row = dict[str, Any]


class Value(NamedTuple):
    number: float
    step: int


class Watch(NamedTuple):
    name: str
    maximize: bool

    def __str__(self) -> str:
        return f"{'highest' if self.maximize else 'lowest'} {self.name}"


def value_in(row: Row, name: str) -> Value | None:
    return Value(float(row[name]), row["step"]) if isinstance(row.get(name), (int, float)) else None


def first_value(rows: Iterable[Row], name: str) -> Value | None:
    return next(filter(None, (value_in(row, name) for row in rows)), None)


@functools.lru_cache
def _key(name: str) -> re.Pattern[bytes]:
    """A pattern for a name as a key of a row, also after another program has saved the file."""
    spellings = {json.dumps(name, ensure_ascii=plain)[1:] for plain in (True, False)}
    options = (re.escape(text.encode(errors="replace")).replace(b"/", rb"\\?/") for text in spellings)
    return re.compile(rb'"(?:%s)\s*:' % b"|".join(options))


class Logged:
    """An open history."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._size = file.seek(0, io.SEEK_END)

    def newest_first(self, name: str) -> Iterator[Value]:
        key = _key(name)
        for block in filter(key.search, self._blocks_before(self._size)):
            rows = self._rows(filter(key.search, reversed(block.splitlines())))
            yield from filter(None, (value_in(row, name) for row in rows))

    def rows_with(self, name: str, value: Value) -> list[Row]:
        """The first row that has this value, and then the other rows of its step, nearest first."""
        offset = bisect.bisect_left(range(self._size), float(value.step), key=self._step_after)
        rows = list(itertools.takewhile(lambda row: row["step"] == value.step, self._rows_after(offset)))
        at = next((index for index, row in enumerate(rows) if value_in(row, name) == value), None)
        if at is None:
            raise self._damage()

        def belongs(row: Row) -> bool:
            # A script that counts only epochs has all its rows at step 0.
            return name not in row and (value.step > 0 or row.get("epoch") == rows[at].get("epoch"))

        sides = (itertools.takewhile(belongs, side) for side in (reversed(rows[:at]), rows[at + 1 :]))
        return [rows[at], *filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sides)))]

    def _lines_after(self, offset: int) -> Iterator[bytes]:
        """Those that begin at or after an offset."""
        self._file.seek(max(0, offset - 1))
        lines = iter(functools.partial(self._file.readline, history.MAX_LINE_BYTES), b"")
        return filter(bytes.strip, itertools.islice(lines, 1 if offset else 0, None))

    def _rows_after(self, offset: int) -> Iterator[Row]:
        return self._rows(self._lines_after(offset))

    def _step_after(self, offset: int) -> float:
        if (line := next(self._lines_after(offset), None)) is None:
            return math.inf
        return int(match[1]) if (match := _STEP.match(line)) else int(next(self._rows([line]))["step"])

    def _blocks_before(self, offset: int) -> Iterator[bytes]:
        size = BLOCK
        while offset:
            start = self._file.seek(max(0, offset - size))
            block = self._file.read(offset - start)
            cut = block.find(b"\n", 0, -1) + 1 if start else 0
            if cut or not start:
                yield block[cut:]
                offset = start + cut
            elif (size := 2 * size) > 2 * history.MAX_LINE_BYTES:
                raise self._damage()

    def _rows(self, lines: Iterable[bytes]) -> Iterator[Row]:
        for line in filter(bytes.strip, lines):
            if (row := next(history.rows_in(line), None)) is None:
                raise self._damage()
            yield row

    def _damage(self) -> FolderError:
        return FolderError(f"{self._path} has a damaged line, or steps out of order. `steadyloop check` finds them.")


@contextlib.contextmanager
def open_history(folder: Path) -> Iterator[Logged]:
    path = folder / history.NAME
    try:
        with require_regular(path).open("rb") if path.exists() else io.BytesIO() as file:
            yield Logged(file, path)
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def last_value(logged: Logged, attached: Sequence[Row], name: str) -> Value | None:
    """That of the latest step. There, what was attached last wins."""
    found = [*(value_in(row, name) for row in reversed(attached)), next(logged.newest_first(name), None)]
    return max(filter(None, found), key=lambda value: value.step, default=None)


def only_at_end(logged: Logged, attached: Sequence[Row], name: str, end: int) -> Value | None:
    """The value of a name that was given just once, at the run's last step."""
    earlier = list(itertools.islice(logged.newest_first(name), 2))
    found = [*filter(None, (value_in(row, name) for row in reversed(attached))), *earlier]
    return found[0] if found and len(earlier) < 2 and all(value.step == end for value in found) else None
