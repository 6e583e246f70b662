"""The checksums of a checkpoint's files. A manifest gives each file's under the name of its kind."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import xxhash

SHA256 = "sha256"  # in formats 1 and 2
CURRENT = "xxh3_128"  # as fast as memory is read, also on a CPU with no instructions for SHA

_KINDS: dict[str, Callable[[], Any]] = {SHA256: hashlib.sha256, CURRENT: xxhash.xxh3_128}


def new(kind: str = CURRENT) -> Any:
    """An object with `update` and `hexdigest`."""
    return _KINDS[kind]()


def is_checksum(text: Any, kind: str) -> bool:
    return isinstance(text, str) and len(text) == 2 * new(kind).digest_size and not re.search("[^0-9a-f]", text)


def has_one(entry: Mapping[str, Any]) -> bool:
    """Whether a file's entry has exactly one checksum, and that is well formed."""
    return [is_checksum(entry[kind], kind) for kind in _KINDS if kind in entry] == [True]


class Check:
    """Takes a file in pieces, to compare it with its entry in a manifest."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        [kind] = entry.keys() & _KINDS.keys()
        self._expected, self._found = entry[kind], new(kind)

    def update(self, piece: bytes) -> None:
        self._found.update(piece)

    @property
    def matches(self) -> bool:
        return bool(self._found.hexdigest() == self._expected)
