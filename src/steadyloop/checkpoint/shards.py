"""Store each rank's piece of a sharded tensor by itself, and cut the pieces anew for any process count.

A piece is an ordinary dict, so the checkpoint format needs no pickle for it. The offsets come from the protocol
that torch.distributed.checkpoint uses.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from steadyloop.checkpoint.blocks import PIECE, SPAN_ALLOWANCE
from steadyloop.checkpoint.decoding import MAX_DEPTH
from steadyloop.checkpoint.packing import MIN_ITEMS
from steadyloop.checkpoint.schema import check, is_count
from steadyloop.distributed.parallel import is_sharded
from steadyloop.errors import DamagedCheckpointError

KeyPath = tuple[Any, ...]
# Gives the live tensor whose sharding the saved tensor at a path must get.
Layout = Callable[[KeyPath], Any]


class MalformedPiecesError(DamagedCheckpointError):
    """Its message does not say yet which checkpoint it is about."""


def _is_piece(value: Any) -> bool:
    return type(value) is dict and PIECE in value


def local(value: Any) -> Any:
    """The tensor that this rank holds of a sharded tensor or a stored piece. Anything else as it is."""
    return value.to_local() if is_sharded(value) else value[PIECE] if _is_piece(value) else value


def _offsets(tensor: Any) -> list[int]:
    return list(tensor.__create_chunk_list__()[0].offsets)


def _map(value: Any, change: Callable[[Any, KeyPath], Any], path: KeyPath = ()) -> Any:
    """Apply `change` to each tensor and piece. Only the containers above a changed one are copied."""
    if isinstance(value, torch.Tensor) or _is_piece(value):
        return change(value, path)
    if not (isinstance(value, (dict, list)) or type(value) is tuple) or len(path) > MAX_DEPTH:
        return value
    if type(value) is list and len(value) >= MIN_ITEMS and _is_record(value[0]) and not _has_shards(value[0]):
        return value  # A replay buffer. A sharded tensor further on in it is refused by the encoder.
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {key: new for key, item in items if (new := _map(item, change, (*path, key))) is not item}
    if not changed:
        return value
    result: Any = list(value) if type(value) is tuple else copy.copy(value)
    for key, item in changed.items():
        result[key] = item
    return tuple(result) if type(value) is tuple else result


def _is_record(value: Any) -> bool:
    return isinstance(value, (tuple, list, dict, np.ndarray)) or dataclasses.is_dataclass(value)


def _has_shards(value: Any) -> bool:
    return _map(value, lambda x, _: None if is_sharded(x) or _is_piece(x) else x, (0,) * (MAX_DEPTH - 8)) is not value


def layout_like(live: Any) -> Layout:
    """The layout of a state of the same structure."""
    return tensors_by_path(live).get


def tensors_by_path(state: Any) -> dict[KeyPath, Any]:
    tensors: dict[KeyPath, Any] = {}
    _map(state, lambda tensor, path: tensors.setdefault(path, tensor))
    return tensors


def tensor_places(state: Any) -> set[int]:
    """Where the dense tensors and pieces of a state lie in memory."""
    found: dict[int, Any] = {}
    _map(state, lambda x, _: found.setdefault(id(x), x))
    return {local(x).data_ptr() for x in found.values() if local(x).layout == torch.strided}


def to_pieces(state: Any) -> Any:
    """The state with this rank's piece in place of each sharded tensor. The same object if it has none."""

    def piece(tensor: Any, _: KeyPath) -> Any:
        if not is_sharded(tensor):
            return tensor
        return {PIECE: tensor.detach().to_local(), "offsets": _offsets(tensor), "shape": list(tensor.shape)}

    return _map(state, piece)


def from_pieces(
    state: Any, others: Iterable[Any] = (), layout: Layout = lambda path: None, stored_bytes: int = 0
) -> Any:
    """A saved state with each tensor sharded as `layout` asks, or else whole.

    `others` are the other ranks' saved states. They are read one at a time, and only while something is lacking.
    `stored_bytes` is the size of them all, which bounds the whole tensors that the pieces can make up.
    """
    lacking: dict[KeyPath, _Region] = {}
    wholes: dict[tuple[int, ...], _Region] = {}  # Tied tensors stay one.
    room = stored_bytes + SPAN_ALLOWANCE

    def begin(saved: Any, path: KeyPath) -> Any:
        nonlocal room
        like = layout(path)
        shape = list(_checked(saved, path)["shape"] if _is_piece(saved) else saved.shape)
        like = like if is_sharded(like) and list(like.shape) == shape else None
        if is_sharded(saved) or (like is None and not _is_piece(saved)):
            return saved
        data = local(saved)
        if like is not None:
            region = _Region(data.dtype, shape, like)
        elif (identity := (id(data), *shape)) in wholes:
            region = wholes[identity]
        elif (room := room - math.prod(max(n, 1) for n in shape) * data.itemsize) < 0:
            raise MalformedPiecesError(f"the saved pieces of {path} claim a tensor far larger than their files")
        else:
            region = wholes[identity] = _Region(data.dtype, shape, None)
        lacking[path] = region
        region.fill(saved if _is_piece(saved) else {PIECE: saved, "offsets": [0] * len(shape)})
        return region.result

    def add(saved: Any, path: KeyPath) -> Any:
        if _is_piece(saved) and path in lacking:
            whole = lacking[path].result
            if (list(_checked(saved, path)["shape"]), saved[PIECE].dtype) != (list(whole.shape), whole.dtype):
                raise MalformedPiecesError(f"the saved pieces of {path} disagree on its shape or dtype")
            lacking[path].fill(saved)
        return saved

    result = _map(state, begin)
    remaining: Iterator[Any] = iter(others)
    while unfilled := [path for path, region in lacking.items() if not region.is_full]:
        if (other := next(remaining, None)) is None:
            raise MalformedPiecesError(f"the saved pieces of {unfilled[0]} do not make up the whole tensor")
        _map(other, add)
    return result


def _checked(piece: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    try:
        check(piece, {PIECE: torch.Tensor, "offsets": [is_count], "shape": [is_count]}, "a piece")
    except ValueError as error:
        raise MalformedPiecesError(f"the saved pieces of {path} are malformed ({error})") from None
    data, offsets, shape = piece[PIECE], piece["offsets"], piece["shape"]
    if data.layout != torch.strided or data.is_quantized or not data.ndim == len(offsets) == len(shape):
        raise MalformedPiecesError(f"the saved pieces of {path} are not those of a dense tensor of its shape")
    if data.numel() and any(start + n > size for start, n, size in zip(offsets, data.shape, shape, strict=True)):
        raise MalformedPiecesError(f"the saved pieces of {path} reach beyond the tensor")
    return piece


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
        self._empty = self._data.numel()
        self._spans: list[set[tuple[int, int]]] = [set() for _ in shape]

    @property
    def is_full(self) -> bool:
        # Pieces lie on a grid. Any that overlap could add up to the size and still leave a gap.
        pairs = (pair for spans in self._spans for pair in itertools.pairwise(sorted(spans)))
        return self._empty == 0 and all(one[1] <= other[0] for one, other in pairs)

    def fill(self, piece: dict[str, Any]) -> None:
        source, target, corner = piece[PIECE], self._data, tuple(piece["offsets"])
        if not source.numel() or corner in self._seen:  # Replicas repeat a piece.
            return
        self._seen.add(corner)
        for dim, (theirs, ours) in enumerate(zip(corner, self._offsets, strict=True)):
            start, end = max(theirs, ours), min(theirs + source.shape[dim], ours + target.shape[dim])
            if start >= end:
                return
            self._spans[dim].add((start, end))
            source = source.narrow(dim, start - theirs, end - start)
            target = target.narrow(dim, start - ours, end - start)
        target.copy_(source.detach())
        self._empty -= target.numel()
