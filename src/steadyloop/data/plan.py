"""Describe what a feed was asked for, and cut a global batch down to one rank's part."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from steadyloop.data.batches import batch_size, can_slice, sliced
from steadyloop.data.order import share
from steadyloop.randomness import derive

Item = tuple[Any, int, int]
"""A batch, the samples in it that count, and the samples in the global batch."""


@dataclass(frozen=True)
class Part:
    """Which part of each global batch a process takes."""

    rank: int = 0
    world_size: int = 1
    stand_in: bool = True

    def of(self, total: int) -> tuple[int, int, int]:
        """The bounds of the samples to read, and how many of them count.

        A rank with no share still reads one sample as a `stand_in`, since DDP needs all ranks to step.
        """
        low, high = share(total, self.rank, self.world_size)
        if low == high:
            return 0, int(self.stand_in), 0
        return low, high, high - low

    def of_ready(self, batch: Any) -> Item:
        """This part of a batch that came ready-made. One that cannot be sliced counts on rank 0 alone."""
        total = batch_size(batch) or 1
        if self.world_size == 1:
            return batch, total, total
        if not can_slice(batch):
            size = 0 if self.rank else total
            return batch if size or self.stand_in else None, size, total
        low, high, size = self.of(total)
        return sliced(batch, low, high) if high else None, size, total


@dataclass(frozen=True)
class Plan:
    """A feed's arguments, with `shuffle` and `drop_last` as they apply to it."""

    key: int
    epoch: int
    start: int
    steps: int | None
    part: Part
    shuffle: bool
    drop_last: bool
    uneven: bool
    """Whether each of several ranks has a source of its own, which it does not slice."""

    @property
    def local_part(self) -> Part:
        return Part(stand_in=self.part.stand_in) if self.uneven else self.part

    def pass_key(self, number: int) -> int:
        return derive(self.key, number)

    def reading_key(self, number: int) -> int:
        """The key for augmentation. Ranks with their own sources count the same positions."""
        key = self.pass_key(number)
        return derive(key, "rank", self.part.rank) if self.uneven else key

    def pass_epoch(self, number: int) -> int:
        """What `set_epoch` gets. It stays below 2**31, since samplers add it to 32-bit seeds."""
        return self.epoch if self.steps is None else (self.epoch * 10_000 + number) % 2**31
