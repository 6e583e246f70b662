"""Describe what a feed was asked for, and cut a global batch down to one share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from steadyloop.data import keys
from steadyloop.data.counting import AUTO, Count, can_slice, count_of, planned, sliced
from steadyloop.distributed.tree import owned

Item = tuple[Any, int, int]
"""A batch, the samples in it that count, and the samples in the global batch."""


class Collated(NamedTuple):
    """In place of a batch: a share's pieces, each collated by itself."""

    numbers: range
    batches: list[Any]
    sizes: list[int]
    stand_in: Any = None  # if all are empty


@dataclass(frozen=True)
class Share:
    """Which of `count` slices of each global batch a process takes. With `pieces`, a slice is made of whole ones."""

    index: int = 0
    count: int = 1
    stand_in: bool = True
    pieces: int | None = None

    def of(self, total: int) -> tuple[int, int, int]:
        """The bounds of the samples to read, and how many of them count. The first shares take the remainder.

        An empty share still reads one sample as a `stand_in`, since DDP needs all ranks to step.

        >>> [Share(index, 3).of(5) for index in range(3)]
        [(0, 2, 2), (2, 4, 2), (4, 5, 1)]
        """
        each, extra = divmod(total, self.pieces or self.count)
        own = owned(self.pieces or self.count, self.index, self.count)
        low, high = own.start * each + min(own.start, extra), own.stop * each + min(own.stop, extra)
        return (low, high, high - low) if high > low else (0, int(self.stand_in), 0)

    def read(self, read: Callable[[Share], Item]) -> Item:
        """This share's item, from a function that knows nothing of pieces."""
        if self.pieces is None:
            return read(self)
        numbers = owned(self.pieces, self.index, self.count)
        batches, sizes, totals = map(list, zip(*(read(Share(i, self.pieces, False)) for i in numbers), strict=True))
        given = sum(map(planned, sizes))
        stand_in = read(Share(numbers[0], self.pieces))[0] if self.stand_in and not given else None
        facts = {name: value for size in sizes for name, value in getattr(size, "__dict__", {}).items()}
        return (
            Collated(numbers, batches, sizes, stand_in),
            Count.of(sum(sizes), **facts | {"planned": given}),
            totals[0],
        )

    def of_ready(self, batch: Any, dims: Any = AUTO) -> Item:
        """This share of a batch that came ready-made. One that cannot be sliced counts in the first share alone."""
        if self.pieces is not None:
            return self.read(lambda piece: piece.of_ready(batch, dims))
        total = count_of(batch, dims) or 1
        if self.count == 1:
            return batch, total, total
        if not can_slice(batch, dims):
            size = 0 if self.index else total
            return batch if size or self.stand_in else None, size, total
        low, high, size = self.of(total)
        return sliced(batch, low, high, dims) if high else None, size, total


@dataclass(frozen=True)
class Plan:
    """A feed's arguments, with `shuffle` and `drop_last` as they apply to it."""

    key: int
    epoch: int
    start: int
    steps: int | None
    share: Share
    shuffle: bool
    drop_last: bool
    uneven: bool
    """Whether each of several shares has a sampler or stream of its own, whose batches are not sliced."""
    was: int | None = None
    """The batch size before `start`, if that was another."""

    @property
    def local_share(self) -> Share:
        return Share(stand_in=self.share.stand_in) if self.uneven else self.share

    def pass_key(self, number: int) -> int:
        return keys.for_nth(self.key, number)

    def reading_key(self, number: int) -> int:
        """The key for augmentation. Shares with their own sources count the same positions."""
        key = self.pass_key(number)
        return keys.for_share(key, self.share.index) if self.uneven else key

    def pass_epoch(self, number: int) -> int:
        """What `set_epoch` gets. It stays below 2**31, since samplers add it to 32-bit seeds."""
        return self.epoch if self.steps is None else (self.epoch * 10_000 + number) % 2**31
