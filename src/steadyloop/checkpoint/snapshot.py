"""Copy state to host memory in one short pause, so that it can be written while training goes on."""

from __future__ import annotations

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch

from steadyloop.checkpoint import blocks, checksums, tensorfile
from steadyloop.checkpoint.buffers import LARGE_BYTES, Shape, allocate, shape_for, touch
from steadyloop.checkpoint.decoding import decode
from steadyloop.checkpoint.encoding import Encoded, check_readable, encode
from steadyloop.checkpoint.json_text import json_tokens
from steadyloop.checkpoint.manifest import JSON, TENSORS, combine_digests
from steadyloop.errors import UsageError

T = TypeVar("T")

_Buffers = list[tuple[Shape, torch.Tensor]]


class Snapshotter:
    """Takes snapshots, reusing the buffers of released ones.

    >>> weights = torch.zeros(2)
    >>> snapshot = Snapshotter().take({"model": {"w": weights}})
    >>> _ = weights.add_(1)
    >>> snapshot.value("model")
    {'w': tensor([0., 0.])}
    """

    def __init__(self) -> None:
        self._free: dict[Shape, list[torch.Tensor]] = {}
        self._lock = threading.Lock()  # Snapshots are released on the writing thread.
        self._preparing: threading.Thread | None = None
        self._missing: deque[Shape] = deque()  # what that thread has yet to prepare
        self._may_prepare = True

    def prepare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before the first snapshot, get buffers ready for these of its tensors, on another thread.

        A later call adds what is missing. Pinned buffers are left out: making one can break a CUDA graph's capture.
        """
        if not self._may_prepare or (self._preparing is not None and self._preparing.is_alive()):
            return
        wanted = Counter(shape_for(x) for x in tensors if x.is_cpu and x.nbytes >= LARGE_BYTES)
        self._free = {shape: self._free.get(shape, [])[:count] for shape, count in wanted.items()}
        self._missing = deque(shape for shape, count in wanted.items() for _ in range(count - len(self._free[shape])))
        if self._missing:
            thread = threading.Thread(target=self._fill, name="steadyloop-buffers", daemon=True)
            thread.start()
            self._preparing = thread

    def _fill(self) -> None:
        # It ends when none is left, or when memory is short, which the save will say.
        with torch.inference_mode(False), suppress(IndexError, OSError, RuntimeError):
            while True:
                touch(buffer := allocate(shape := self._missing.popleft()))
                self._free[shape].append(buffer)

    def _finish_preparing(self) -> None:
        """A save that comes early shares the rest of the work with the other thread."""
        self._may_prepare = False
        self._fill()
        self._missing.clear()
        if self._preparing is not None:
            self._preparing.join()

    def take(self, parts: Mapping[str, object]) -> Snapshot:
        """Copy every part. When this returns, the originals may change."""
        return self.copy({name: encode(value, name) for name, value in parts.items()})

    def copy(self, encoded: dict[str, Encoded]) -> Snapshot:
        """`take` for parts that are encoded already. The copies replace their blocks."""
        slots = [(part.blocks, key) for part in encoded.values() for key in part.blocks if key not in part.copies]
        shapes = [shape_for(owner[key]) for owner, key in slots]
        reused = self._claim(shapes)
        buffers: _Buffers = []
        devices = set()
        with torch.inference_mode(False):  # A buffer made in inference mode could not be refilled outside.
            for (owner, key), shape, spare in zip(slots, shapes, reused, strict=True):
                block, buffer = owner[key], allocate(shape) if spare is None else spare
                buffers.append((shape, buffer))
                if isinstance(block, np.ndarray):
                    strides = blocks.dense_strides(block.shape, block.strides, block.itemsize)
                    owner[key] = blocks.restride_array(block, strides, buffer.numpy())
                    continue
                # torch resolves a lazy conjugate or negation on the host, so that copy has to wait.
                lazy = block.is_conj() or block.is_neg()
                owner[key] = buffer.copy_(block, non_blocking=shape.pinned and not lazy)
                if shape.pinned:
                    devices.add(block.device)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return Snapshot(encoded, buffers, self)

    def clear(self) -> None:
        """Free the buffers that are waiting for reuse."""
        self._missing.clear()
        self._finish_preparing()
        with self._lock:
            self._free = {}

    def _claim(self, shapes: list[Shape]) -> list[torch.Tensor | None]:
        self._finish_preparing()
        with self._lock:
            found = [spare.pop() if (spare := self._free.get(shape)) else None for shape in shapes]
            # Before allocating, drop what did not fit, so that state of changing shape never piles up.
            if any(spare is None for spare in found):
                self._free = {}
        return found

    def _give_back(self, buffers: _Buffers) -> None:
        with self._lock:
            # Replacing, not adding: one spare copy is enough, however many snapshots were alive at once.
            returned: dict[Shape, list[torch.Tensor]] = {}
            for shape, buffer in buffers:
                returned.setdefault(shape, []).append(buffer)
            for shape, group in returned.items():
                if len(group) > len(self._free.get(shape, ())):
                    self._free[shape] = group


class Snapshot:
    """State as it was at one moment. It may be handed to another thread."""

    def __init__(self, parts: dict[str, Encoded], buffers: _Buffers, owner: Snapshotter) -> None:
        self._encoded = parts
        self._buffers = buffers
        self._owner = owner
        self._hashes: dict[tuple[str, str], str] = {}
        self.edit(lambda _: None)

    def edit(self, change: Callable[[dict[str, Encoded]], T]) -> T:
        """Let a function drop parts or blocks, before any is written."""
        result = change(self._encoded)
        self.parts = tuple(self._encoded)
        self._suffixes = {name: (JSON, TENSORS) if part.blocks else (JSON,) for name, part in self._encoded.items()}
        return result

    def blocks(self, part: str) -> Mapping[str, Any]:
        """The part's tensors and arrays by their dotted paths, until `release`."""
        return self._part(part).blocks

    def value(self, part: str) -> Any:
        """The part, over this snapshot's own buffers: only read it, and only until `release`."""
        encoded = self._part(part)
        return decode(encoded.document, lambda key, *_: encoded.blocks[key], mode="view")

    def check_readable(self, part: str) -> None:
        """Raise UnstorableError if a reader would refuse the part."""
        if "shared" not in self._part(part).document:  # Its blocks are in part rank 0's, which checks its own.
            check_readable(self._part(part), part)

    def digest(self, part: str) -> str:
        """A hash of the part's values, types and layout. It is free once the part has been written."""
        for suffix in self.suffixes(part):
            if (part, suffix) not in self._hashes:
                for _ in self.stream(part, suffix):
                    pass
        return combine_digests(self.checksum(part, suffix) for suffix in self.suffixes(part))

    def suffixes(self, part: str) -> tuple[str, ...]:
        if part not in self._suffixes:
            raise UsageError(f"This snapshot has no part {part!r}, only {list(self.parts)}.")
        return self._suffixes[part]

    def stream(self, part: str, suffix: str) -> Iterator[bytes | memoryview]:
        """Yield one file's content in pieces, hashing it on the way."""
        encoded = self._part(part)
        pieces = _json(encoded.document) if suffix == JSON else tensorfile.serialise(encoded.blocks, encoded.aliases)
        if (part, suffix) in self._hashes:
            yield from pieces
            return
        checksum = checksums.new()
        for piece in pieces:
            checksum.update(piece)
            yield piece
        self._hashes[part, suffix] = checksum.hexdigest()

    def checksum(self, part: str, suffix: str) -> str:
        """The checksum of a file that has been streamed."""
        return self._hashes[part, suffix]

    def release(self) -> None:
        """Hand the buffers back for the next snapshot. Calling it again does nothing."""
        buffers, self._buffers, self._encoded = self._buffers, [], {}
        self._owner._give_back(buffers)

    def _part(self, part: str) -> Encoded:
        self.suffixes(part)
        if part not in self._encoded:
            raise UsageError(f"Cannot use {part!r}: its snapshot was released. Take a new one.")
        return self._encoded[part]


def _json(document: Any) -> Iterator[bytes]:
    # json.dumps is one C call that holds the GIL throughout; tokens let the training thread in.
    tokens = json_tokens(document, separators=(",", ":"))
    while text := "".join(itertools.islice(tokens, 4096)):
        yield text.encode()
