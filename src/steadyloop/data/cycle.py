"""Iterate over a loader without end, at a position that can be saved."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from steadyloop.data import keys
from steadyloop.data.feed import Feed, hand_over
from steadyloop.data.fingerprint import fingerprint
from steadyloop.data.pieces import Deal
from steadyloop.data.plan import Item
from steadyloop.data.settings import LoaderSettings
from steadyloop.data.transfer import transfer_to
from steadyloop.data.workers import unchanged
from steadyloop.errors import ResumeError


class Cycle:
    """An endless iterator over a loader's batches, which `Loader.cycle()` returns.

    Pass it to `run.track`. It then resumes at its position, and yields this rank's slices on the run's device.

    Attributes:
        position: The number of batches yielded so far. Prefetched ones do not count.

    >>> from steadyloop.data.loader import Loader
    >>> batches = Loader(torch.arange(3), batch_size=2).cycle()
    >>> [next(batches).tolist() for _ in range(3)]
    [[0, 1], [2], [0, 1]]
    """

    def __init__(self, loader: LoaderSettings, key: int) -> None:
        self.loader = loader
        self.position = 0
        self.notice: str | None = None
        """A message for the user if the last `load_state_dict` makes a stream replay."""
        # Loaders made side by side have the same seed, and only their data tells them apart.
        self._key = keys.for_dataset(key, fingerprint(loader.source))
        self._attached: tuple[int, torch.device, int, int] | None = None
        self._items: Iterator[Item] | None = None
        self._pieces: int | None = None
        self._transfer: Callable[[Any], Any] = unchanged
        self._deals: deque[Deal] = deque(maxlen=2)  # the latest batches, newest first, if they come in pieces
        self._feed = self._new_feed(self._key, 0, None, None)

    def __iter__(self) -> Cycle:
        return self

    def __next__(self) -> Any:
        if self._items is None:
            self._items = iter(self._feed)
        try:
            batch, _, total = next(self._items)
            if self._pieces is not None:
                self._deals.appendleft(deal := Deal(batch, total, self._transfer))
                batch = deal.batch
            else:
                batch = self._transfer(batch)
        except BaseException:
            # An error ends a generator for good, but a caller may well try again.
            self.close()
            raise
        self.position += 1
        hand_over()
        return batch

    @property
    def indices(self) -> list[Any] | None:
        """The dataset indices of the batch that was last yielded, or None for a stream and before the first."""
        return None if self._items is None else self._feed.indices(self.position - 1)

    def attach(self, key: int, device: torch.device | str, rank: int = 0, world_size: int = 1) -> None:
        """From the current position on, yield share `rank` of `world_size` shares, under `key` and on `device`."""
        attached = (key, torch.device(device), rank, world_size)
        if attached != self._attached:
            self._use(self._new_feed(key, self.position, self._feed.state(self.position), attached))
            self._key, self._attached, self._transfer = key, attached, transfer_to(attached[1])

    def state_dict(self) -> dict[str, Any]:
        """The position, with what `load_state_dict` needs to check it and continue from it."""
        return {
            "key": f"{self._key:x}",
            "position": self.position,
            "signature": dict(self._feed.signature),
            "stream": self._feed.state(self.position),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Seek to a saved position. If that is refused, the cycle stays as it was."""
        if missing := sorted({"key", "position", "signature", "stream"} - set(state)):
            raise ResumeError(f"This is not the state of a cycle: it lacks {missing}. Check the tracked name.")
        key, position = int(state["key"], 16), state["position"]
        feed = self._new_feed(key, position, state["stream"], self._attached)
        was, now = state["signature"], feed.signature
        if was != now:
            changes = ", ".join(
                f"{name} was {was.get(name)!r} and is now {now.get(name)!r}"
                for name in {**was, **now}
                if was.get(name) != now.get(name)
            )
            raise ResumeError(
                f"The cycle cannot continue from batch {position}, because its loader changed: {changes}. "
                "Restore the loader's data and settings, or start afresh."
            )
        self._use(feed)
        self._key, self.position, self.notice = key, position, feed.notice

    def close(self) -> None:
        """Stop the worker processes. The position stays, and asking for another batch starts them again."""
        self._feed.close()
        self._use(self._new_feed(self._key, self.position, self._feed.state(self.position), self._attached))

    def _new_feed(self, key: int, start: int, state: Any, attached: tuple[int, Any, int, int] | None) -> Feed:
        index, count = (0, 1) if attached is None else attached[2:]
        share: dict[str, Any] = {"rank": index, "world_size": count, "pieces": self._pieces}
        return Feed(self.loader, key, start=start, steps=sys.maxsize, state=state, **share)

    def _use(self, feed: Feed) -> None:
        self._feed.close()
        self._feed, self._items = feed, None


def deal_in(cycle: Cycle, pieces: int | None) -> None:
    """From its position on, have a cycle collate this many pieces of each global batch by themselves."""
    if pieces != cycle._pieces:
        cycle._pieces = pieces
        cycle.close()


def deals_of(cycle: Cycle) -> list[Deal]:
    return list(cycle._deals)
