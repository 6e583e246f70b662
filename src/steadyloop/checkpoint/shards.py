"""Store each rank's piece of a sharded tensor by itself, and cut the pieces anew for any process count.

A piece is an ordinary dict, so the checkpoint format needs no pickle for it. The offsets come from the protocol
that torch.distributed.checkpoint uses.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from steadyloop.distributed.parallel import is_sharded
from steadyloop.errors import DamagedCheckpointError

PIECE = "@piece"
Path = tuple[Any, ...]
# Gives the live tensor whose sharding the saved tensor at a path must get.
Layout = Callable[[Path], Any]


def _is_piece(value: Any) -> bool:
    return type(value) is dict and PIECE in value


def local(value: Any) -> Any:
    """The tensor that this rank holds of a sharded tensor or a stored piece. Anything else as it is."""
    return value.to_local() if is_sharded(value) else value[PIECE] if _is_piece(value) else value


def _offsets(tensor: Any) -> list[int]:
    return list(tensor.__create_chunk_list__()[0].offsets)


def _map(value: Any, change: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    """Apply `change` to each tensor and piece. Only the containers above a changed one are copied."""
    if isinstance(value, torch.Tensor) or _is_piece(value):
        return change(value, path)
    if not (isinstance(value, (dict, list)) or type(value) is tuple) or len(path) > 64:
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {key: new for key, item in items if (new := _map(item, change, (*path, key))) is not item}
    if not changed:
        return value
    result: Any = list(value) if type(value) is tuple else copy.copy(value)
    for key, item in changed.items():
        result[key] = item
    return tuple(result) if type(value) is tuple else result


def layout_like(live: Any) -> Layout:
    """The layout of a state of the same structure."""
    tensors: dict[Path, Any] = {}
    _map(live, lambda tensor, path: tensors.setdefault(path, tensor))
    return tensors.get


def to_pieces(state: Any) -> Any:
    """The state with this rank's piece in place of each sharded tensor. The same object if it has none."""

    def piece(tensor: Any, _: Path) -> Any:
        if not is_sharded(tensor):
            return tensor
        return {PIECE: tensor.detach().to_local(), "offsets": _offsets(tensor), "shape": list(tensor.shape)}

    return _map(state, piece)


def from_pieces(state: Any, others: Iterable[Any] = (), layout: Layout = lambda path: None) -> Any:
    """A saved state with each tensor sharded as `layout` asks, or else whole.

    `others` are the other ranks' saved states. They are read one at a time, and only while something is lacking.
    """
    lacking: dict[Path, _Region] = {}

    def begin(saved: Any, path: Path) -> Any:
        like = layout(path)
        shape = list(saved["shape"] if _is_piece(saved) else saved.shape)
        like = like if is_sharded(like) and list(like.shape) == shape else None
        if is_sharded(saved) or (like is None and not _is_piece(saved)):
            return saved
        region = lacking[path] = _Region(local(saved).dtype, shape, like)
        region.fill(saved if _is_piece(saved) else {PIECE: saved, "offsets": [0] * len(shape)})
        return region.result

    def add(saved: Any, path: Path) -> Any:
        if _is_piece(saved) and path in lacking:
            lacking[path].fill(saved)
        return saved

    result = _map(state, begin)
    remaining: Iterator[Any] = iter(others)
    while unfilled := [path for path, region in lacking.items() if region.empty]:
        if (other := next(remaining, None)) is None:
            raise DamagedCheckpointError(f"The saved pieces of {unfilled[0]} do not make up the whole tensor.")
        _map(other, add)
    return result


class _Region:
    """The part of a tensor that this rank needs, while it is being filled."""

    def __init__(self, dtype: torch.dtype, shape: list[int], like: Any) -> None:
        self._seen: set[tuple[int, ...]] = set()
        if like is None:
            self.result = self._data = torch.empty(shape, dtype=dtype)
            self._offsets = [0] * len(shape)
        else:
            self.result = torch.empty_like(like, dtype=dtype, requires_grad=False)
            self._data, self._offsets = local(self.result), _offsets(like)
        self.empty = self._data.numel()

    def fill(self, piece: dict[str, Any]) -> None:
        source, target, corner = piece[PIECE], self._data, tuple(piece["offsets"])
        if not source.numel() or corner in self._seen:  # Replicas repeat a piece.
            return
        self._seen.add(corner)
        for dim, (theirs, ours) in enumerate(zip(corner, self._offsets, strict=True)):
            start, end = max(theirs, ours), min(theirs + source.shape[dim], ours + target.shape[dim])
            if start >= end:
                return
            source, target = (
                source.narrow(dim, start - theirs, end - start),
                target.narrow(dim, start - ours, end - start),
            )
        target.copy_(source)
        self.empty -= target.numel()
