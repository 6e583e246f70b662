"""Follow which sample each row of a tensor belongs to, through views, micro-batches and operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_REORDERING = frozenset({"index", "index_select", "gather", "take", "flip", "roll", "sort", "topk"})
_MIXED = -1  # owns the rows of a tensor whose samples were reordered, and of all that is computed from it


class _Layout(NamedTuple):
    """The element at `offset` of a storage belongs to `owners[(offset - start) // stride % len(owners)]`."""

    start: int
    stride: int
    owners: Any


def memory_of(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Owners:
    """Kept for each storage, so that views need no work. Where it is in doubt, a tensor has no owners."""

    def __init__(self) -> None:
        self._layouts: dict[int, _Layout] = {}

    def declare(self, x: torch.Tensor, dim: int | None, owners: Sequence[int]) -> None:
        """Two parts of a batch may be views of one tensor, as a text and its targets are. The first one counts."""
        known, start = self._layouts.get(memory_of(x)), int(x.storage_offset())
        if (dim is None or x.stride(dim)) and (known is None or start < known.start):
            self._layouts[memory_of(x)] = _Layout(start, 1 if dim is None else x.stride(dim), np.array(owners))

    def forget(self, x: torch.Tensor) -> None:
        self._layouts.pop(memory_of(x), None)

    def of(self, x: torch.Tensor) -> tuple[int | None, Any] | None:
        """The dimension of the samples and the owner at each place in it, or no dimension and the only owner."""
        if (layout := self._layouts.get(memory_of(x))) is None:
            return None
        start, count = int(x.storage_offset()) - layout.start, len(layout.owners)
        first = layout.owners[start // layout.stride % count]
        along = [
            layout.owners[(start + np.arange(size) * stride) // layout.stride % count]
            for size, stride in zip(x.shape, x.stride(), strict=True)
        ]
        varying = [(dim, owners) for dim, owners in enumerate(along) if (owners != first).any()]
        return varying[0] if len(varying) == 1 else None if varying else (None, np.array([first]))

    def is_mixed(self, x: torch.Tensor) -> bool:
        return (found := self.of(x)) is not None and _MIXED in found[1]

    def pass_on(self, name: str, is_pointwise: bool, inputs: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """Give the new tensors of an operation the owners of its inputs."""
        sources = [(x, *found) for x in inputs if (found := self.of(x)) is not None]
        if name in _REORDERING and sources and sources[0][0] is inputs[0]:
            sources = sources[1:] or [(inputs[0], None, np.array([_MIXED]))]
        for y in made:
            self.forget(y)
            fitting = [
                (dim if dim is None else place, owners)
                for x, dim, owners in sources
                if dim is None or (place := _place(x, dim, y, is_pointwise)) is not None
            ]
            if fitting:
                dim, owners = fitting[0]
                agree = all(other == dim and np.array_equal(owners, others) for other, others in fitting)
                self.declare(y, *((dim, owners) if agree else (None, [_MIXED])))

    def owning(self, x: torch.Tensor, marked: torch.Tensor) -> list[int]:
        """The owners of the marked elements."""
        if (found := self.of(x)) is None:
            return []
        dim, owners = found
        if dim is not None:
            owners = owners[np.array(marked.movedim(dim, 0).reshape(x.shape[dim], -1).any(1).tolist())]
        return sorted(set(owners.tolist()) - {_MIXED})


def _place(x: torch.Tensor, dim: int, y: torch.Tensor, is_pointwise: bool) -> int | None:
    """Where a dimension of an input is in the output. Broadcasting counts from the end, and the rest from the start."""
    from_end = dim + y.ndim - x.ndim
    places = [from_end] if is_pointwise else [dim, from_end]
    return next((place for place in places if 0 <= place < y.ndim and y.shape[place] == x.shape[dim]), None)
