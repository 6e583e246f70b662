"""Make ranks that each read a stream of their own end the pass together."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from steadyloop.data.counting import planned
from steadyloop.data.feed import Feed
from steadyloop.data.plan import Item
from steadyloop.distributed.group import Group

# A rank cannot start a step unless all have a batch for it. So each reads this many batches ahead, and they
# compare notes once for that many steps.
AHEAD = 16


class Lockstep:
    """A feed that ends when the first rank's does, with the true size of each global batch."""

    length = None

    def __init__(self, feed: Feed, start: int, group: Group, warn: Callable[[str], None], stride: int = 1) -> None:
        """Each `stride` ranks in a row read the same share."""
        self._stride = stride
        self._feed, self._start, self._group, self._warn = feed, start, group, warn
        self._states = {start: feed.state(start)}
        self.close, self.indices = feed.close, feed.indices

    def state(self, done: int) -> Any:
        return self._states[done]

    def __iter__(self) -> Iterator[Item]:
        items, done = iter(self._feed), self._start
        ready: deque[Item] = deque()

        def read_ahead() -> None:
            while len(ready) < AHEAD and (item := next(items, None)) is not None:
                ready.append(item)
                self._states[done + len(ready)] = self._feed.state(done + len(ready))

        while True:
            read_ahead()
            sizes = self._group.exchange([planned(size) for _, size, _ in ready], f"reading ahead from batch {done}")
            for column in zip(*sizes[:: self._stride], strict=False):
                batch, size, _ = ready.popleft()
                self._states.pop(done - 1, None)
                done += 1
                yield batch, size, sum(column)
                read_ahead()
            if (shared := min(map(len, sizes))) < AHEAD:
                break
        if unused := {rank: len(own) - shared for rank, own in enumerate(sizes) if len(own) > shared}:
            counts = ", ".join(f"{count} on rank {rank}" for rank, count in list(unused.items())[:8])
            self._warn(
                f"The pass ended after {done} batches, when the first rank ran out of data. At least this many "
                f"batches were left unused: {counts}. Give the ranks equal shares to use all of it."
            )
