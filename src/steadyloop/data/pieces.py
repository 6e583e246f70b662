"""Show the script a rank's separately collated pieces as one batch, and cut what it passes on into the same pieces."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from steadyloop.data.batches import (
    SCALARS,
    batch_size,
    check_depth,
    fields_of,
    is_column,
    map_leaves,
    rebuild,
    to_device,
)
from steadyloop.data.counting import AUTO, Count, holds_samples, knows_count, length_of, part_of, visit
from steadyloop.data.plan import Collated
from steadyloop.data.reach import attributes_of
from steadyloop.errors import UsageError

_MOVE_IT = "Pass it to the stepper as it is, and move what you do with it into the loss function."
_serials = itertools.count()


class Unjoined:
    """Stands for a part of a batch whose pieces do not fit together, such as tensors padded to different lengths."""

    def __init__(self, parts: Sequence[Any], deal: Deal) -> None:
        self.parts, self._samples, self.sizes = list(parts), deal.rows, deal.sizes

    def __len__(self) -> int:
        return self._samples

    def __repr__(self) -> str:
        return f"<{len(self.parts)} pieces of a batch>"

    def to(self, device: Any, **_: Any) -> Unjoined:
        """The loop has moved the batch already, but scripts do it again."""
        if not isinstance(device, (torch.device, str, int)):
            self._refuse()
        self.parts = to_device(self.parts, torch.device(device))
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _NotJoinedError(
            f"With Stepper(pieces=), each piece of a batch is collated by itself, and here they differ in shape or "
            f"kind, so they cannot be used as one. {_MOVE_IT}"
        )

    __getattr__ = __getitem__ = __iter__ = __float__ = __add__ = __sub__ = __mul__ = __truediv__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __lt__ = __gt__ = __neg__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls._refuse(None)  # type: ignore[arg-type]


class _NotJoinedError(UsageError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers."""


class Deal:
    """One rank's pieces of one global batch, and `batch`, which joins them for the script."""

    def __init__(self, collated: Collated, total: int, move: Callable[[Any], Any]) -> None:
        self.as_read, self.total, collated = collated, total, move(collated)
        self.sizes = {number: size for number, size in zip(collated.numbers, collated.sizes, strict=True) if size}
        parts = [x for x, size in zip(collated.batches, collated.sizes, strict=True) if size]
        sizes = list(self.sizes.values())
        if not parts and collated.stand_in is not None:
            parts, sizes = [collated.stand_in], [1]
        self.rows = Count.of(sum(sizes), has_lists=any(getattr(size, "has_lists", False) for size in sizes))
        self._leaves: dict[int, tuple[Any, int | None]] = {}  # each with the dimension along which it was joined
        self.batch = self._join(parts, sizes, 0) if parts else self._note(None, None)
        self.serial = next(_serials)

    def _note(self, leaf: Any, dim: int | None) -> Any:
        self._leaves[id(leaf)] = leaf, dim
        return leaf

    def _join(self, parts: list[Any], sizes: list[int], depth: int) -> Any:
        check_depth(depth)
        first = parts[0]
        if all(type(part) is type(first) for part in parts):
            parts = [part.contiguous() if _is_dense(part) else part for part in parts]
            for dim in (0, 1):
                if all(map(_has_samples, parts, sizes, itertools.repeat(dim))) and _fit(parts, dim):
                    return self._note(_concatenated(parts, dim), dim)
            fields = [None if is_column(part) or knows_count(part) else fields_of(part) for part in parts]
            if fields[0] and all(x is not None and x.keys() == fields[0].keys() for x in fields):
                joined = {key: self._join([(x or {})[key] for x in fields], sizes, depth + 1) for key in fields[0]}
                return rebuild(first, joined)
            if len(parts) == 1 or (isinstance(first, (str, int, type(None))) and parts.count(first) == len(parts)):
                return self._note(parts[0], None)
        return Unjoined(parts, self)

    def has_made(self, leaf: Any) -> bool:
        return id(leaf) in self._leaves

    def dim_of(self, made: Any) -> int:
        """Where the samples are in what the script has made from this batch."""
        is_time_first = any(dim == 1 for _, dim in self._leaves.values())
        return int(is_time_first and getattr(made, "shape", ())[1:2] == (self.rows,))

    def parts_of(self, leaf: Any, dim: int | None) -> list[Any]:
        """`dim` counts only for what the script has made."""
        if self.has_made(leaf):
            dim = self._leaves[id(leaf)][1]
        bounds = np.cumsum([0, *self.sizes.values()]).tolist()
        return [leaf if dim is None else part_of(leaf, dim, *bounds[i : i + 2]) for i in range(len(self.sizes))]


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _has_samples(value: Any, size: int, dim: int) -> bool:
    if _is_dense(value) or isinstance(value, np.ndarray):
        is_other = dim == 0 and value.ndim > 1 and getattr(size, "is_time_first", False)
        return bool(value.shape[dim : dim + 1] == (size,)) and not is_other
    is_listed = not dim and type(value) in (list, tuple) and len(value) == size
    return is_listed and (is_column(value) or (getattr(size, "has_lists", False) and _lists_samples(value, size)))


def _lists_samples(value: Any, count: int) -> bool:
    """As many fields as samples, each with an item for every sample, are still fields."""
    return holds_samples(value, count) and not all(type(x) in (list, tuple) and len(x) == count for x in value)


def _fit(parts: list[Any], dim: int) -> bool:
    arrays = () if isinstance(parts[0], (list, tuple)) else parts
    return len({(x.shape[:dim], x.shape[dim + 1 :], x.dtype) for x in arrays}) <= 1


def _concatenated(parts: list[Any], dim: int) -> Any:
    if isinstance(first := parts[0], (list, tuple)):
        return type(first)(item for part in parts for item in part)
    join: Any = torch.cat if isinstance(first, Tensor) else np.concatenate
    return first if len(parts) == 1 else join(parts, dim)


def require_shared(value: Any) -> Any:
    """Refuse to give every piece an object that may hold the samples of all."""
    held = {} if isinstance(value, (Tensor, torch.nn.Module, type)) else attributes_of(value) or {}
    if any(type(x) is Unjoined or batch_size(x) is not None for x in held.values()):
        raise UsageError(
            f"Cannot cut a {type(value).__name__} into pieces. Pass the stepper tensors in tuples, dicts or "
            "dataclasses, and build that object in the loss function or the collator."
        )
    return value


class _Slot:
    """The place of a leaf in a batch, and that leaf in each piece."""

    def __init__(self, numbers: Any, parts: list[Any]) -> None:
        self.parts = dict(zip(numbers, parts, strict=False))


def cut(batch: Any, deals: Sequence[Deal], dims: Any) -> list[tuple[int, Any, int]] | None:
    """The number, batch and size of each piece that is not empty, or None if the batch has nothing of these deals.

    The script may have changed the batch, or combined several, so long as each sample has kept its place.
    """
    used: list[dict[int, int]] = []

    def is_known(value: Any) -> bool:
        is_shared = isinstance(value, (*SCALARS, type(None))) and value is not batch
        return type(value) is Unjoined or (not is_shared and any(deal.has_made(value) for deal in deals))

    def is_leaf(value: Any) -> bool:
        if is_known(value) or is_column(value) or knows_count(value):
            return True
        is_listed = any(_lists_samples(value, deal.rows) for deal in deals)
        return is_listed and not any(map(is_known, value))

    def slot(value: Any, dim: int | None) -> Any:
        if type(value) is Unjoined:
            used.append(value.sizes)
            return _Slot(value.sizes, value.parts)
        if is_known(value):
            deal = next(deal for deal in deals if deal.has_made(value))
        elif dim is None:
            return require_shared(value) if dims == AUTO else value
        elif dims == AUTO and (found := next((deal for deal in deals if deal.dim_of(value)), None)) is not None:
            deal, dim = found, 1
        elif (found := next((deal for deal in deals if deal.rows == length_of(value, dim)), None)) is not None:
            deal = found
        else:
            raise UsageError(
                f"Cannot cut this batch into its pieces: a {type(value).__name__} in it has {length_of(value, dim)} "
                "entries, which is not one for each sample that run.batches or a tracked cycle gave this rank. "
                "Make it inside the loss function, or say with batch_dim= where its samples are, or that all share it."
            )
        used.append(deal.sizes)
        return _Slot(deal.sizes, deal.parts_of(value, dim))

    if dims == AUTO or is_known(batch):
        form = map_leaves(batch, lambda value: slot(value, 0 if is_leaf(value) else None), is_leaf)
    else:
        form = visit(batch, dims, 0, slot)
        form = map_leaves(form, lambda value: slot(value, None), is_known)
    if not used:
        return None
    if any(sizes.keys() != used[0].keys() for sizes in used):
        warnings.warn(
            "The stepper has got batches of two loaders, and one is too short to fill every piece. The other's samples "
            "in those pieces are left out. Pass drop_last=True to the loaders.",
            stacklevel=2,
        )

    def piece(number: int) -> Any:
        return map_leaves(form, lambda x: x.parts[number] if type(x) is _Slot else x, lambda x: type(x) is _Slot)

    return [(number, piece(number), size) for number, size in used[0].items() if all(number in x for x in used)]


def own_copy(batch: Any) -> Any:
    """Some kernels round by a tensor's address and strides, so a piece must not show what it was cut from."""

    def copied(value: Any) -> Any:
        if not _is_dense(value):
            return value
        return value.clone(memory_format=torch.contiguous_format if value.is_contiguous() else torch.preserve_format)

    return map_leaves(batch, copied, lambda value: is_column(value) or knows_count(value))


def without_stand_ins(batch: Any) -> Any:
    """With a list of its pieces in place of whatever could not be joined."""
    return map_leaves(batch, lambda x: x.parts if type(x) is Unjoined else x, lambda x: type(x) is Unjoined)
