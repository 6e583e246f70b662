"""Read the IDX files in which MNIST and its relatives are published."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from steadyloop.datasets.arrays import MOST_BYTES, number_classes
from steadyloop.datasets.splits import Array, Parts, listed
from steadyloop.errors import DataError

_NAME = re.compile(
    r"(?!\.)(?P<family>.*?)(?:(?P<part>train|t10k|test|valid|val)[-_.])?(?P<role>images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)
_PARTS = {"": "train", "t10k": "test", "val": "valid"}
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find_idx(path: Path) -> dict[tuple[str, str], Path]:
    """The files of the set that `path` holds or belongs to, by part and role. Empty if it is no IDX data."""
    named = _NAME.fullmatch(path.name) if path.is_file() else None
    folders = [path.parent] if named else [path, path / "raw"] if path.is_dir() else []
    for folder in filter(Path.is_dir, folders):
        families: dict[str, dict[tuple[str, str], Path]] = {}
        for file in sorted(folder.iterdir()):
            if (match := _NAME.fullmatch(file.name)) and file.is_file():
                families.setdefault(match["family"], {}).setdefault(_part_and_role(match), file)
        if named:
            return families[named["family"]] | {_part_and_role(named): path}
        if len(families) > 1:
            raise DataError(
                f"{folder} holds several sets of IDX files ({listed(list(families))}). Give the path of one file "
                "of the set that you want."
            )
        if families:
            return families.popitem()[1]
    return {}


def _part_and_role(name: re.Match[str]) -> tuple[str, str]:
    part = (name["part"] or "").lower()
    return _PARTS.get(part, part), name["role"].lower()


def read_idx(files: dict[tuple[str, str], Path]) -> tuple[Parts, tuple[str, ...]]:
    """The images and labels of each part, and the names of the classes."""
    folder = next(iter(files.values())).parent
    names = sorted({"train"} | {part for part, _ in files})
    for part in names:
        for role, rank in (("images", 3), ("labels", 1)):
            if (part, role) not in files:
                raise DataError(
                    f"{folder} has {listed([file.name for file in files.values()])}, but no {part} {role}. "
                    f"Put {'t10k' if part == 'test' else part}-{role}-idx{rank}-ubyte beside them, gzipped or not."
                )
    parts = {part: (_read(files[part, "images"]), _read(files[part, "labels"])) for part in names}
    return number_classes(parts, None, folder)


def _read(path: Path) -> Array:
    try:
        # Browsers unpack a download and keep its .gz ending, so the content decides.
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _TYPES or not 1 <= rank <= 4:
                raise ValueError("it does not start as one")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape) * np.dtype(_TYPES[code]).itemsize
            if not 0 < size <= MOST_BYTES // 2:
                raise ValueError(f"its shape {shape} is empty or takes more than {MOST_BYTES // 2**31} GiB")
            content = file.read(size + 1)
        if len(content) != size:
            raise ValueError(f"it is {'shorter' if len(content) < size else 'longer'} than its shape {shape} says")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DataError(f"Cannot read {path} as an IDX file: {error}. Copy or download it again.") from error
    return np.frombuffer(content, _TYPES[code]).reshape(shape)
