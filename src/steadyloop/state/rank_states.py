"""Find by comparing which of a rank's state is not rank 0's, so that only that is copied and saved.

Rank 0 posts a digest of each of its blocks while it copies them. No collective is involved, since a loop may be ending
by an exception on one rank alone. A rank that waits in vain copies all, and compares on its writing thread.
"""

from __future__ import annotations

import base64
import json
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from steadyloop.checkpoint import digests
from steadyloop.checkpoint.blocks import PIECE
from steadyloop.checkpoint.encoding import Encoded, encode
from steadyloop.checkpoint.objects import state_of
from steadyloop.checkpoint.optimizers import PARTIAL
from steadyloop.checkpoint.shards import to_pieces
from steadyloop.checkpoint.snapshot import Snapshot, Snapshotter
from steadyloop.distributed.board import Board
from steadyloop.folder.checkpoints import part_name
from steadyloop.state.movable import DOCUMENT, Movable

SECONDS_AFTER_BREAK = 2.0
_MAX_POSTED = 400_000  # A store takes 8 MB under one key. Blocks past these count as different.

Digests = dict[str, dict[str, bytes]]  # by object and block, and under DOCUMENT that of all but the blocks


def states_to_save(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_pieces(state_of(value)) for name, value in objects.items()}


class RankStates:
    """Takes this rank's snapshots of the tracked objects."""

    def __init__(self, rank: int, world_size: int, board: Board) -> None:
        self._rank, self._world_size, self._board = rank, world_size, board
        self._buffers, self._movable = Snapshotter(), Movable()
        self.prepare = self._buffers.prepare

    def take(
        self, objects: Mapping[str, Any], states: Mapping[str, Any], serial: int, *, in_step: bool
    ) -> tuple[Snapshot, Callable[[], dict[str, str]]]:
        """`in_step` says that rank 0 is known to be saving too.

        The function is for the writing thread. It completes the comparison, and returns an entry of each object
        that is this rank's own and could not be moved to another number of ranks.
        """
        parts = {name: encode(state, name) for name, state in states.items()}
        if self._world_size == 1:
            return self._buffers.copy(parts), dict
        measure = _measuring(parts)
        if self._rank == 0:
            with ThreadPoolExecutor(1, "steadyloop-compare") as pool:
                posted = pool.submit(lambda: self._post(measure(), serial))
                snapshot = self._buffers.copy(parts)
                posted.result()
            return snapshot, dict
        own, parts = measure(), {part_name(name, self._rank): part for name, part in parts.items()}
        if (theirs := self._await(serial, math.inf if in_step else SECONDS_AFTER_BREAK)) is not None:
            bound = self._sift(objects, parts, own, theirs)
            return self._buffers.copy(parts), lambda: bound
        snapshot, objects = self._buffers.copy(parts), dict(objects)
        return snapshot, lambda: snapshot.edit(lambda x: self._sift(objects, x, own, self._await(serial) or set()))

    def _post(self, found: Digests, serial: int) -> None:
        joined = b"".join([digest for part in found.values() for digest in part.values()][:_MAX_POSTED])
        self._board.replace("state", base64.b64encode(joined).decode())
        self._board.replace("state/serial", str(serial))

    def _await(self, serial: int, seconds: float = math.inf) -> set[bytes] | None:
        """Rank 0's digests. It posts no others until this save is done."""
        began = time.monotonic()
        while self._board.read("state/serial") != str(serial):
            if (waited := time.monotonic() - began) > seconds:
                return None
            time.sleep(min(0.1, 0.001 + waited / 50))
        joined = base64.b64decode(self._board.read("state") or "")
        return {joined[start : start + digests.SIZE] for start in range(0, len(joined), digests.SIZE)}

    def _sift(
        self, objects: Mapping[str, Any], parts: dict[str, Encoded], own: Digests, theirs: set[bytes]
    ) -> dict[str, str]:
        bound = {}
        for name, found in own.items():
            part = parts[label := part_name(name, self._rank)]
            differing = [key for key, digest in found.items() if digest not in theirs]
            part.share([key for key, digest in found.items() if digest in theirs and key != DOCUMENT])
            if not differing and not part.blocks:
                del parts[label]
            elif (key := self._movable.first_bound(objects, name, differing)) is not None:
                bound[name] = key
        return bound

    def close(self) -> None:
        self._buffers.clear()


def _measuring(parts: Mapping[str, Encoded]) -> Callable[[], Digests]:
    """Digest the blocks on a device at once, in this thread's stream. The function does the rest, on any thread.

    What is divided among the ranks by design is left out, and so is the document that says how.
    """
    whole = {name: part for name, part in parts.items() if not _is_partial(part)}
    blocks = {(name, key): x for name, part in whole.items() for key, x in part.blocks.items() if PIECE not in key}
    documents = {name: part.document for name, part in whole.items() if not any(PIECE in key for key in part.blocks)}

    def digest(on_host: bool) -> dict[tuple[str, str], bytes]:
        chosen = {place: block for place, block in blocks.items() if digests.is_on_host(block) == on_host}
        return dict(zip(chosen, digests.digests(list(chosen.values())), strict=True))

    def finish() -> Digests:
        found: Digests = {name: {} for name in whole}
        for (name, key), content in (on_devices | digest(on_host=True)).items():
            found[name][key] = digests.hash_of(repr((name, key, whole[name].document["blocks"][key])), content)
        for name, document in documents.items():
            found[name][DOCUMENT] = digests.hash_of(json.dumps([name, document]))
        return found

    on_devices = digest(on_host=False)
    return finish


def _is_partial(part: Encoded) -> bool:
    return isinstance(value := part.document["value"], dict) and PARTIAL in value
