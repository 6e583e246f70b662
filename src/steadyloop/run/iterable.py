"""What `epochs`, `batches` and `steps` return."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class LoopIterable(Generic[T]):
    """Opens a new loop for each `for` over it.

    It does not hold on to that loop's generator, so a `break` closes the loop at once, even while a progress
    bar keeps this object alive.
    """

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start
        self._started: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        started, self._started = self._started, None
        return started or self._start()

    def __next__(self) -> T:
        self._started = self._started or self._start()
        return next(self._started)


class SizedLoopIterable(LoopIterable[T]):
    """One whose length is known. That is the whole loop's, also when a resume yields only the rest."""

    def __init__(self, start: Callable[[], Iterator[T]], length: int) -> None:
        super().__init__(start)
        self._length = length

    def __len__(self) -> int:
        return self._length


def loop_iterable(start: Callable[[], Iterator[T]], length: int | None) -> LoopIterable[T]:
    return LoopIterable(start) if length is None else SizedLoopIterable(start, length)
