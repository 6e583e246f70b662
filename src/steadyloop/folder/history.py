"""Append to, cut back and read metrics.jsonl: strict JSON, one row a line."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from steadyloop.checkpoint.schema import is_count
from steadyloop.errors import FolderError
from steadyloop.folder.links import require_regular
from steadyloop.folder.media import is_media

NAME = "metrics.jsonl"
MAX_LINE_BYTES = 16 * 1024 * 1024
START = {"bytes": 0, "rows": 0, "tail": 0}
POSITION = {"step", "epoch", "time"}
_TAIL_BYTES = 256
_SKIM_BYTES = 1 << 18
_BOM = b"\xef\xbb\xbf"
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class History:
    """The open history file. It has no buffer of its own, which a forked worker could write out again."""

    def __init__(self, folder: Path, mark: Mapping[str, int]) -> None:
        """Open the history and cut it back to a `mark`. `rows` ends up lower if the file has lost some."""
        self.path = folder / NAME
        self._file = self.path.open("a+b", buffering=0)
        try:
            self._bytes, self.rows = mark["bytes"], mark["rows"]
            self._tail = self._read_tail()
            if zlib.crc32(self._tail) != mark["tail"]:  # The file was saved by another program since.
                self._bytes, self.rows = _measure(self.path, mark["rows"])
                self._tail = self._read_tail()
            if self.path.stat().st_size > self._bytes:
                self._file.truncate(self._bytes)
            if self.rows and not self._tail.endswith((b"\n", b"\r")):
                self._write(b"\n")
        except BaseException:
            self.close()
            raise

    def _read_tail(self) -> bytes:
        start = self._file.seek(max(0, self._bytes - _TAIL_BYTES))
        return self._file.read(self._bytes - start)

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            data = _text(rows).encode()
            if len(data) > MAX_LINE_BYTES and max(map(len, data.splitlines(keepends=True))) > MAX_LINE_BYTES:
                raise FolderError(
                    f"A row of {self.path} would be longer than {MAX_LINE_BYTES >> 20} MiB, and could not be read "
                    "back. Log fewer values in one step, or under shorter names."
                )
            self._write(data)
            self.rows += len(rows)

    def append_lines(self, lines: bytes) -> None:
        self._write(lines)
        self.rows += lines.count(b"\n")

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._bytes += len(data)
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def mark(self) -> dict[str, int]:
        """The file's present end, for a checkpoint to record."""
        return {"bytes": self._bytes, "rows": self.rows, "tail": zlib.crc32(self._tail)}

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _text(rows: Sequence[Mapping[str, Any]]) -> str:
    """A line for each row. Encoding them as one list takes half the time, which shows on a tiny model's step."""
    with contextlib.suppress(ValueError):
        # A quote within a name is escaped, so this matches between two objects only.
        text = _encode(list(rows))[1:-1].replace('},{"step":', '}\n{"step":') + "\n"
        if text.count("\n") == len(rows):
            return text
    return "".join(map(line_of, rows))


def line_of(row: Mapping[str, Any]) -> str:
    try:
        return _encode(row) + "\n"
    except ValueError:
        spelled = {name: json.dumps(x) for name, x in row.items() if type(x) is float and not math.isfinite(x)}
        return _encode({**row, **spelled}) + "\n"


def _lines(path: Path, offset: int = 0, number: int = 0) -> Iterator[tuple[int, int, bytes]]:
    """The number, end offset and content of each line that is not blank. `number` lines precede `offset`."""
    # One character a byte, and any kind of line end.
    with require_regular(path).open(encoding="latin-1", newline="") as file:
        file.seek(offset)
        while line := file.readline(MAX_LINE_BYTES + 1).encode("latin-1"):
            number, offset = number + 1, offset + len(line)
            if len(line) > MAX_LINE_BYTES:
                raise FolderError(f"Line {number} of {path} is longer than {MAX_LINE_BYTES >> 20} MiB. Remove it.")
            if (line := line.removeprefix(_BOM)).strip():
                yield number, offset, line


def _measure(path: Path, rows: int) -> tuple[int, int]:
    """Where the first `rows` whole rows end, and how many of them there are."""
    end = found = 0
    for _, offset, line in _lines(path):
        if found == rows or not line.rstrip().endswith(b"}"):
            break
        end, found = offset, found + 1
    return end, found


def parse_row(line: bytes) -> dict[str, Any]:
    """Raises ValueError unless the line is an object of numbers and media, with a step."""
    return _checked(json.loads(line))


def _checked(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict) or "step" not in row:
        raise ValueError("it has no step")
    for name, value in row.items():
        if type(value) is not float and not (type(value) is int and value.bit_length() < 1000) and not is_media(value):
            try:
                row[name] = float(value)  # JSON has no NaN or infinity, so those are text.
            except (TypeError, ValueError, OverflowError):
                raise ValueError(f"{name!r} is not a number") from None
    for name in ("step", "epoch"):
        if type(value := row.get(name, 0)) is float and value.is_integer():  # A table of floats has written it.
            value = row[name] = int(value)
        if not is_count(value):
            raise ValueError(f"its {name} is not a whole number")
    if type(row.get("time")) is dict:
        raise ValueError("'time' is not a number")
    return row


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(map(line_of, rows))


def _offset(path: Path, mark: Mapping[str, int]) -> int:
    """Where a mark is now. Another program may have saved the file since."""
    return mark["bytes"] if has_mark(path.parent, mark) else _measure(path, mark["rows"])[0]


def has_mark(folder: Path, mark: Mapping[str, int]) -> bool:
    """Whether the history still has the bytes that it had before a mark."""
    return _mark_at(folder / NAME, mark["bytes"], 0)["tail"] == mark["tail"]


def _mark_at(path: Path, offset: int, rows: int) -> dict[str, int]:
    with require_regular(path).open("rb") as file:
        start = file.seek(max(0, offset - _TAIL_BYTES))
        return {"bytes": offset, "rows": rows, "tail": zlib.crc32(file.read(offset - start))}


def lines_after(folder: Path, mark: Mapping[str, int]) -> bytes:
    """The whole lines that a resume from a `mark` would cut off."""
    if not (path := folder / NAME).exists():
        return b""
    with require_regular(path).open("rb") as file:
        file.seek(_offset(path, mark))
        data = file.read()
    return data[: data.rfind(b"\n") + 1]


def rows_after(folder: Path, mark: Mapping[str, int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows after a `mark`, each with the offset of its end."""
    if (path := folder / NAME).exists():
        for _, offset, line in _lines(path, _offset(path, mark)):
            yield from ((offset, row) for row in rows_in(line))


def copy_until(folder: Path, mark: Mapping[str, int], target: Path) -> None:
    """Give another folder the rows before a `mark`."""
    with (target / NAME).open("wb") as copy:
        if (path := folder / NAME).exists():
            with require_regular(path).open("rb") as file:
                left = _offset(path, mark)
                while left and (piece := file.read(min(left, 1 << 20))):
                    left -= copy.write(piece)


def matching_mark(folder: Path, since: Mapping[str, int], replay: Path, meta: Mapping[str, Any]) -> Mapping[str, int]:
    """Where in this history a checkpoint belongs that a replay has taken, which began at the mark `since`.

    The rows need not be as many, since a script may log by the clock. Those of the checkpoint's step go by their names.
    """
    replayed = islice(rows_after(replay, since), max(0, meta["history"]["rows"] - since["rows"]))
    names = Counter(name for _, row in replayed if row["step"] == meta["step"] for name in row.keys() - POSITION)
    found = None
    for count, (offset, row) in enumerate(rows_after(folder, since), since["rows"] + 1):
        if row["step"] > meta["step"]:
            break
        if row["step"] < meta["step"] or any(names[name] > 0 for name in row):
            found = offset, count
        names.subtract(row.keys() if row["step"] == meta["step"] else ())
    return _mark_at(folder / NAME, *found) if found else since


def rows_in(lines: bytes) -> Iterator[dict[str, Any]]:
    """Those of the lines that are rows."""
    for line in io.BytesIO(lines):
        with contextlib.suppress(ValueError, RecursionError):
            yield parse_row(line.removeprefix(_BOM))


def _parse_lines(lines: bytes) -> list[Any]:
    """The JSON value on each of some whole lines, in one call. Raises ValueError unless each has exactly one."""
    # No text or object can reach across this, so none is taken for whole that spans two lines.
    text = b"[%s0]" % lines.replace(b"\n", b",0,\n")
    if len(lines) > _SKIM_BYTES // 2:
        from pydantic_core import from_json  # Three times as fast, which for this much makes up for its import.

        values: list[Any] = from_json(text)
    else:
        values = json.loads(text)
    count = (len(text) - len(lines) - 3) // 3
    if len(values) != 2 * count + 1 or (b"\r" in lines and lines.count(b"\r") != lines.count(b"\r\n")):
        raise ValueError("a line has several values, or another kind of end")
    return values[:-1:2]


def skim_lines(data: bytes) -> list[dict[str, Any]]:
    """The rows among some lines, fast: their values are unchecked, and NaN and the infinities stay text."""
    try:
        rows = _parse_lines(data)
    except (ValueError, RecursionError):
        rows = []
        for line in data.removeprefix(_BOM).splitlines():
            with contextlib.suppress(ValueError, RecursionError):
                rows.append(json.loads(line))
    rows = [row for row in rows if type(row) is dict]
    return rows if {type(row.get("step")) for row in rows} <= {int} else list(rows_in(data))


def skim(folder: Path, offset: int = 0) -> Iterator[tuple[list[dict[str, Any]], dict[str, int]]]:
    """The rows from an offset to the present end, in batches, each with a mark, less `rows`, after whole lines."""
    path = folder / NAME
    try:
        with require_regular(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            tail, rest = file.read(offset - file.seek(max(0, offset - _TAIL_BYTES))), b""
            while offset < size and (piece := file.read(min(_SKIM_BYTES, size - offset))):
                data, offset = rest + piece, offset + len(piece)
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                end = end if len(data) - end <= MAX_LINE_BYTES else len(data)
                tail, rest = (tail + data[max(0, end - _TAIL_BYTES) : end])[-_TAIL_BYTES:], data[end:]
                mark = {"bytes": offset - len(rest), "tail": zlib.crc32(tail)}
                yield skim_lines(data[:end] if offset < size else data), mark
    except FileNotFoundError:
        return
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


class Batch(NamedTuple):
    """Consecutive rows of a history."""

    rows: list[dict[str, Any]]
    is_plain: bool  # if so, none has media


def _is_plain(rows: list[Any], lines: bytes) -> bool:
    """Whether it is certain that `_checked` would take all these rows as they are. It asks C functions alone."""
    try:
        # The first takes only whole numbers from 0, and the second only numbers. Both take a bool.
        counts = array("Q", [*map(itemgetter("step"), rows), *map(dict.get, rows, repeat("epoch"), repeat(0))])
        bound = math.hypot(*chain.from_iterable(map(dict.values, rows)))
    except (TypeError, KeyError, OverflowError):
        return False
    is_small = bound < 2**52 or (bound < 1e300 and is_count(max(counts)))
    return is_small and b"true" not in lines and b"false" not in lines


def read_history(folder: Path) -> Iterator[dict[str, Any]]:
    """The rows of a history, without a last line that is still being written or was cut by a kill."""
    for batch in read_batches(folder):
        yield from batch.rows


def read_batches(folder: Path) -> Iterator[Batch]:
    """`read_history`, for readers that can take many rows at once. All before a damaged line come before its error."""
    path, offset, before = folder / NAME, 0, 0
    try:
        with require_regular(path).open("rb") as file, contextlib.suppress(ValueError, RecursionError):
            while end := (data := file.read(_SKIM_BYTES)).rfind(b"\n") + 1:
                rows = _parse_lines(lines := data[:end])
                yield Batch(rows, True) if _is_plain(rows, lines) else Batch(list(map(_checked, rows)), False)
                offset, before = file.seek(offset + end), before + len(rows)
        # From the first block that is not as a run writes it, line by line.
        for number, _, line in _lines(path, offset, before):
            try:
                yield Batch([parse_row(line)], False)
            except (ValueError, RecursionError) as error:
                if not line.endswith((b"\n", b"\r")):
                    return
                raise FolderError(f"Line {number} of {path} is not a row ({error}). Mend or remove it.") from None
    except FileNotFoundError:
        return
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
