"""The batch sizes of a loop whose resumes have changed it, so that it can go on from the same sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from steadyloop.errors import ResumeError

KEY = "batch_sizes"  # in a feed's state


@dataclass(frozen=True)
class BatchSizes:
    """Each size, with the number of its first batch.

    >>> sizes = BatchSizes.resumed(2, start=2, state=None, was=4)
    >>> list(sizes.cut(range(13), 0, drop_last=False)), sizes.locate(6, 13, drop_last=False)
    ([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [10, 11], [12]], (1, 2))
    """

    changes: tuple[tuple[int, int], ...]

    @classmethod
    def resumed(cls, size: int, start: int, state: Any, was: int | None) -> BatchSizes:
        """`was` is the size before batch `start`, if that may have been another."""
        stored = state.get(KEY) if isinstance(state, Mapping) else None
        earlier = [(first, x) for first, x in stored or [(0, was or size)] if first < start]
        return cls(
            tuple(earlier if earlier and earlier[-1][1] == size else [*earlier, (start if earlier else 0, size)])
        )

    @property
    def has_changed(self) -> bool:
        return len(self.changes) > 1

    def stored(self) -> dict[str, Any]:
        return {KEY: list(self.changes)} if self.has_changed else {}

    def cut(self, indices: Iterable[Any], first: int, drop_last: bool) -> Iterator[list[Any]]:
        """The batches of a pass that begins with batch number `first`."""
        remaining = iter(indices)
        for number in count(first):
            size = next(size for begin, size in reversed(self.changes) if begin <= number)
            if len(batch := list(islice(remaining, size))) < (size if drop_last else 1):
                return
            yield batch

    def locate(self, number: int, samples: int, drop_last: bool) -> tuple[int, int]:
        """The pass of a batch from the last change on, and its first sample's position in that."""
        passes = low = 0
        ends = [*(first for first, _ in self.changes[1:]), number + 1]
        for (first, size), end in zip(self.changes, ends, strict=True):
            if (beyond := end - first - batches_in(samples - low, size, drop_last)) > 0:
                whole, last = divmod(beyond - 1, batches_in(samples, size, drop_last))
                passes, low = passes + whole + 1, (last + 1) * size
            else:
                low += (end - first) * size
        return passes, low - self.changes[-1][1]

    def in_first_pass(self, samples: int, drop_last: bool) -> int:
        first, size = self.changes[-1]
        if not batches_in(samples, size, drop_last):
            return 0
        passes, low = self.locate(first, samples, drop_last)
        return first + (0 if passes else batches_in(samples - low, size, drop_last))


def batches_in(samples: int, size: int, drop_last: bool) -> int:
    return max(0, samples // size if drop_last else -(-samples // size))


def cannot_resize(what: str, was: int) -> ResumeError:
    return ResumeError(
        f"Cannot resume in mid-pass with another batch size, since {what} can only be continued by whole batches. Keep "
        f"batch_size={was} and save memory with Stepper(micro_batch=), or rewind the run to the end of a pass."
    )
