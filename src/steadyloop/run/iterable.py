"""What `epochs`, `batches` and `steps` return."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeVar

from steadyloop.run.cursor import Loop

T = TypeVar("T")


class _Start(NamedTuple):
    loop: Loop
    done: int
    length: float | None


_latest: ContextVar[_Start | None] = ContextVar("latest", default=None)


def note_start(loop: Loop, length: float) -> None:
    """A loop is about to yield its first item in this process. A `length` of 0 or infinity is not known."""
    _latest.set(_Start(loop, loop.done, length if 0 < length < math.inf else None))


def numbered(items: Iterable[T], length: int | None) -> Iterator[tuple[int, T]]:
    """Like `enumerate`, but from the place where a resumed loop goes on, if the items are that loop's.

    They are taken to be, whatever wraps the loop, if it has made one iteration for the first and is as long.
    """
    before, offset = _latest.get(), 0
    for index, item in enumerate(items):
        if not index and (start := _latest.get()) and start is not before:
            is_as_long = length is None or start.length in (None, length)
            offset = start.done if is_as_long and start.loop.done == start.done else 0
        yield offset + index, item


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
