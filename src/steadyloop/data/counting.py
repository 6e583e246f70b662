"""Count and slice the samples of a batch, by what the user or the loader knows and not by its first dimension alone.

`dims` is the user's `batch_dim`: a dimension, "list" for a list with an item for each sample, None for what all
samples share, or a tuple or dict of these in the shape of the batch. `expected` is the loader's count.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from steadyloop.data.batches import SCALARS, batch_size, check_depth, fields_of, is_column, map_leaves, rebuild
from steadyloop.errors import UsageError

AUTO = "auto"
HOW_TO_SAY = (
    "Say where its samples are with batch_dim=: 1 for time-first tensors, 'list' for a list with an item for each "
    "sample, None for what all share, or a tuple or dict of these in the shape of the batch."
)
_ARRAYS = (Tensor, np.ndarray)


class Count(int):
    """A batch's size, with what else was found out as it was read."""

    planned: int | None = None  # the number that the collator was given, if it has kept fewer
    doubt: str | None = None  # "some" for a guess, and "much" for one that is not worth using
    is_time_first = False  # whether the collator has put the samples in the second dimension
    has_lists = False  # whether it holds the samples' own tensors, unstacked
    changed_reader = False  # whether reading it changed a worker's copy of the dataset or the collator

    @classmethod
    def of(cls, size: int, **facts: Any) -> Count:
        count = cls(size)
        vars(count).update(getattr(size, "__dict__", {}) | facts)
        return count


def planned(size: int) -> int:
    return getattr(size, "planned", None) or int(size)


class _Handed(threading.local):
    size = 0


handed = _Handed()  # the size of the batch that a loader last gave this thread, or 0


def check_dims(dims: Any, depth: int = 0) -> Any:
    check_depth(depth)
    if isinstance(dims, (tuple, list, Mapping)):
        for inner in dims.values() if isinstance(dims, Mapping) else dims:
            check_dims(inner, depth + 1)
    elif not (type(dims) is int or dims in ("list", None if depth else AUTO)):
        raise UsageError(f"batch_dim holds {dims!r}. {HOW_TO_SAY}")
    return dims


def count_of(batch: Any, dims: Any = AUTO, expected: int = 0) -> int | None:
    """None if the batch has nothing to count. A `Count` with a `doubt` if its parts leave the number open."""
    columns = _columns(batch, dims, expected)
    lengths = list(dict.fromkeys(length_of(*column) for column in columns))
    if dims != AUTO:
        if len(lengths) != 1:
            raise UsageError(f"By batch_dim={dims!r}, the parts of this batch have {lengths} samples. {HOW_TO_SAY}")
        return lengths[0]
    if not columns:
        return None
    if certain := [length_of(value, 0) for value, _ in columns if knows_count(value)]:
        return certain[0]
    if expected in lengths or _is_time_first(columns, expected):
        return int(expected)
    if _may_be_samples(batch):
        return Count.of(lengths[0], doubt="much")
    if len(lengths) == 1:
        return lengths[0]
    common = set.intersection(*(set(getattr(value, "shape", [len(value)])[:2]) for value, _ in columns))
    if expected and any(expected in getattr(value, "shape", ())[:2] for value, _ in columns):
        return expected
    return common.pop() if len(common) == 1 else Count.of(lengths[0], doubt="some")


def trusted(size: int, use: str) -> int:
    """The size, for a `use` such as weighting, in which a wrong one would give a wrong result."""
    if (doubt := getattr(size, "doubt", None)) == "much":
        raise UsageError(f"Cannot {use}: this batch holds a list that may be of samples or of fields. {HOW_TO_SAY}")
    if doubt:
        warnings.warn(
            f"The shapes in a batch leave open how many samples it has, so that is guessed, to {use}. {HOW_TO_SAY}",
            stacklevel=2,
        )
    return int(size)


def can_slice(batch: Any, dims: Any = AUTO, expected: int = 0, *, whole_objects: bool = False) -> bool:
    """Whether it is clear how to cut the batch. With `whole_objects`, packed sequences and graphs can be."""
    if dims != AUTO:
        return True
    others: list[Any] = []
    columns = _columns(batch, dims, expected, others)
    if len(lengths := {length_of(*column) for column in columns}) != 1:
        return False
    if any(knows_count(value) and not (whole_objects and _is_cut_whole(value)) for value, _ in columns):
        return False
    is_square = any(getattr(value, "shape", ())[:2] == (expected, expected) for value, _ in columns)
    if is_square and getattr(expected, "is_time_first", False):
        return False
    is_plain = all(value is None or isinstance(value, (*SCALARS, *_ARRAYS)) for value in others)
    return is_plain and (expected in lengths or not (_is_time_first(columns, expected) or _may_be_samples(batch)))


def sliced(batch: Any, low: int, high: int, dims: Any = AUTO, expected: int = 0) -> Any:
    """Samples `low` to `high` of a batch for which `can_slice` holds."""
    return visit(batch, dims, expected, lambda value, dim: value if dim is None else part_of(value, dim, low, high))


def count_collated(batch: Any, samples: Any, dims: Any, given: int) -> int:
    """How many of the `given` samples a collator of the user's has put in the batch."""
    if batch is None:
        return Count.of(0, planned=given)
    facts: dict[str, Any] = {}
    if dims != AUTO:
        found = count_of(batch, dims) or 0
    elif type(samples) is list:
        found, facts = _judge(batch, samples, given - sum(x is None for x in samples))
    else:
        found = given
    if found != given:
        facts["planned"] = given
    return Count.of(found, **facts) if facts else given


def _judge(batch: Any, samples: list[Any], readable: int) -> tuple[int, dict[str, Any]]:
    """The count, and what else the samples tell about the batch."""
    if (listed := _count_listed(batch, samples)) is not None:
        return listed, {"has_lists": True}
    expected = Count.of(readable, is_time_first=True)
    found, columns = count_of(batch, AUTO, expected), _columns(batch, AUTO, readable)
    if found is None or found > readable or getattr(found, "doubt", None):  # More rows are tokens or crops.
        return readable, {}
    if found < readable:  # Fewer rows may be fewer samples, or the same ones packed end to end.
        if any(not isinstance(x, _ARRAYS) or x.ndim < 2 for x, _ in columns) or _is_one_of(batch, samples):
            return found, {}
        return readable, {"doubt": "some"} if found > 1 else {}
    fits_second = _is_time_first(columns, expected)
    if readable > 1 and (fits_second or len(columns) > 1):
        is_other = fits_second and all(len(x) != readable for x, _ in columns)
        if is_other or _is_transposed(batch, samples):
            return found, {"is_time_first": True}
    return found, {}


def _count_listed(batch: Any, samples: list[Any]) -> int | None:
    """The length of a list that holds the samples' own tensors, unstacked, one of each sample."""
    parts = (batch, *(fields_of(batch) or {}).values())
    lists = [x for x in parts if type(x) in (list, tuple) and x and all(isinstance(item, _ARRAYS) for item in x)]
    if not lists or (len(samples) > 4 and all(x.shape[:1] == (len(samples),) for x in lists[0])):
        return None  # The usual batch of stacked fields is spared the search.
    owners = {id(x): number for number, sample in enumerate(samples) for x, _ in _columns(sample, AUTO, 0)}
    found = ([owners.get(id(item)) for item in items] for items in lists)
    return next((len(numbers) for numbers in found if None not in numbers and len(set(numbers)) == len(numbers)), None)


def _is_transposed(batch: Any, samples: list[Any]) -> bool:
    """Where the shape cannot tell: whether the first sample is the batch's first column, and not its first row."""
    square = [x for x, _ in _columns(batch, AUTO, 0) if type(x) is Tensor and x.shape[:2] == (len(samples),) * 2]
    parts = [x for x, _ in _columns(samples[0], AUTO, 0) if type(x) is Tensor] if square else []
    return any(
        torch.equal(x[: len(part), 0], part) and not torch.equal(x[0, : len(part)], part)
        for x in square
        for part in parts
        if x.layout == part.layout == torch.strided and (x.dtype, x.device) == (part.dtype, part.device)
    )


def _is_one_of(batch: Any, samples: list[Any]) -> bool:
    rows = {x.shape[1:] for x, _ in _columns(batch, AUTO, 0) if isinstance(x, _ARRAYS)}
    shapes = (x.shape for sample in samples for x, _ in _columns(sample, AUTO, 0) if isinstance(x, _ARRAYS))
    return not rows.isdisjoint(shapes)


def _columns(batch: Any, dims: Any, expected: int, others: list[Any] | None = None) -> list[tuple[Any, int]]:
    """The parts that have something for each sample, and along which dimension. The rest is added to `others`."""
    found: list[tuple[Any, int]] = []

    def note(value: Any, dim: int | None) -> Any:
        if dim is not None:
            found.append((value, dim))
        elif others is not None:
            others.append(value)
        return value

    visit(batch, dims, expected, note)
    return found


def visit(batch: Any, dims: Any, expected: int, change: Callable[[Any, int | None], Any]) -> Any:
    if dims is None:
        return batch
    if isinstance(dims, (tuple, list, Mapping)):
        fields, own = fields_of(batch) or {}, fields_of(dims) or {}
        if fields.keys() != own.keys():
            found = f"the entries {list(fields)[:8]}" if fields else "no entries"
            raise UsageError(f"batch_dim has {dims!r} for a {type(batch).__name__} with {found}. Give one for each.")
        changed = {key: visit(item, own[key], 0, change) for key, item in fields.items()}
        return batch if all(changed[key] is item for key, item in fields.items()) else rebuild(batch, changed)
    if dims == "list":
        if not hasattr(batch, "__len__"):
            raise UsageError(f"batch_dim has 'list' for a {type(batch).__name__}, which has no length. {HOW_TO_SAY}")
        return change(batch, 0)

    def is_leaf(value: Any) -> bool:
        return is_column(value) or knows_count(value) or (dims == AUTO and holds_samples(value, expected))

    def dim_of(value: Any) -> int | None:
        if dims != AUTO and isinstance(value, _ARRAYS) and value.ndim > 1:
            if not -value.ndim <= dims < value.ndim:
                raise UsageError(f"batch_dim is {dims} for a tensor of shape {tuple(value.shape)}. {HOW_TO_SAY}")
            return int(dims % value.ndim)
        return 0 if is_leaf(value) else None

    return map_leaves(batch, lambda value: change(value, dim_of(value)), is_leaf)


def knows_count(value: Any) -> bool:
    if isinstance(value, _ARRAYS):
        return False
    return isinstance(value, PackedSequence) or (fields_of(value) is None and batch_size(value) is not None)


def _is_cut_whole(value: Any) -> bool:
    return isinstance(value, PackedSequence) or hasattr(type(value), "from_data_list")


def length_of(value: Any, dim: int) -> int:
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    return int(
        value.shape[dim] if isinstance(value, _ARRAYS) else value.num_graphs if knows_count(value) else len(value)
    )


def part_of(value: Any, dim: int, low: int, high: int) -> Any:
    if isinstance(value, PackedSequence):
        return pack_sequence(unpack_sequence(value)[low:high], enforce_sorted=value.sorted_indices is None)
    if _is_cut_whole(value):  # PyTorch Geometric's Batch
        return type(value).from_data_list(value[low:high])
    return value[(*[slice(None)] * dim, slice(low, high))] if dim else value[low:high]


def _is_time_first(columns: list[tuple[Any, int]], count: int) -> bool:
    """Unless the loader has seen it so, a multiple of the count is taken for rows that the script has added."""
    if not count or not all(getattr(value, "shape", ())[1:2] == (count,) for value, _ in columns):
        return False
    return getattr(count, "is_time_first", False) or any(len(value) % count for value, _ in columns)


def _is_uniform(items: Any) -> bool:
    first = items[0]
    if any(type(item) is not type(first) for item in items):
        return False
    if isinstance(first, _ARRAYS):
        return all((item.dtype, item.ndim) == (first.dtype, first.ndim) for item in items)
    return not isinstance(first, Mapping) or all(item.keys() == first.keys() for item in items)


def holds_samples(value: Any, count: int) -> bool:
    """Whether it is a list with an item for each of `count` samples, and not that many fields."""
    if type(value) not in (list, tuple) or len(value) != count or not count or not _is_uniform(value):
        return False
    if isinstance(value[0], (list, tuple)) and count <= 2:
        return False
    parts = [column for item in value for column in _columns(item, AUTO, 0)]
    are_fields = {length_of(*part) for part in parts} == {count} or (
        bool(parts) and _is_time_first(parts, Count.of(count, is_time_first=True))
    )
    return not are_fields or getattr(count, "has_lists", False)


def _looks_like_samples(items: Any) -> bool:
    """By itself, [a, b, c] may be three fields or three samples. These are the lists that are seldom fields."""
    if type(items) not in (list, tuple) or len(items) < 2 or not isinstance(items[0], _ARRAYS):
        return False
    if not items[0].ndim or not _is_uniform(items):
        return False
    first, is_ragged = items[0], len({item.shape for item in items}) > 1
    if len({len(item) for item in items}) > 1:
        return len(items) > (2 if type(items) is list else 8)
    if not (first.dtype in (torch.uint8, np.uint8) or "float" in str(first.dtype)):
        return False
    if first.ndim == 3 and len(first) in (1, 3, 4):
        are_photos = min(first.shape[1:]) >= 32 or len({item.shape for item in items}) > 2
        return len(items) > 4 or (type(items) is list and len(first) == 3 and are_photos)
    return first.ndim in (2, 3) and is_ragged and len(items) > 8


def _may_be_samples(batch: Any) -> bool:
    if _looks_like_samples(batch):
        return True
    return not is_column(batch) and any(map(_may_be_samples, (fields_of(batch) or {}).values()))
