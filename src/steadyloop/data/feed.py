"""Yield one share of a loader's batches, for a key and from a position."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch

from steadyloop import activity
from steadyloop.data.indexed import Indexed
from steadyloop.data.plan import Item, Plan, Share
from steadyloop.data.settings import LoaderSettings
from steadyloop.data.sizes import cannot_resize
from steadyloop.data.streams import Streamed
from steadyloop.errors import UsageError, whole_number
from steadyloop.randomness import reset_rnn_dropout


def hand_over() -> None:
    """Call this as a batch goes to the user's code."""
    activity.note()
    reset_rnn_dropout()


class Feed:
    """Yields `(batch, size, total)` from batch number `start`: one pass, or up to batch number `steps`.

    Each global batch is cut into `world_size` shares, and `rank` picks one: both count shares of the data, not
    processes. `total` counts the samples of the global batch and `size` those of this share. An empty share
    has size 0, with a stand-in batch of one sample when training or asked for, else None.
    When not training, `drop_last` is ignored. `ordered` ignores `shuffle`. `sources` are the tracked values that a
    sampler reads, each with `state_dict` and `load_state_dict`. `was` is the batch size before `start`, if another.
    With `pieces`, a share is made of whole ones, and each batch is a `Collated`.

    Attributes:
        length: The number of batches from 0, or None if it is unknown.
        signature: What must be equal for a position to mean the same batches.
        uneven: Whether each share has a source of its own. They may then end at different times, and
            `total` is just `size`.
        notice: A message for the user if reaching `start` takes a replay, else None.

    >>> from steadyloop.data.loader import Loader
    >>> list(Feed(Loader(range(7), batch_size=4), key=0, rank=1, world_size=2))
    [(tensor([2, 3]), 2, 4), (tensor([6]), 1, 3)]
    """

    def __init__(
        self,
        loader: LoaderSettings,
        key: int,
        *,
        epoch: int = 0,
        start: int = 0,
        steps: int | None = None,
        state: Any = None,
        rank: int = 0,
        world_size: int = 1,
        training: bool = True,
        ordered: bool = False,
        stand_in: bool = False,
        sources: Mapping[str, Any] | None = None,
        was: int | None = None,
        pieces: int | None = None,
    ) -> None:
        start = whole_number("start", start, 0)
        steps = None if steps is None else whole_number("steps", steps, 0)
        if not 0 <= rank < world_size:
            raise UsageError(f"rank={rank} does not exist with world_size={world_size}. Ranks count from 0.")
        if pieces is not None and loader.sharded:
            raise UsageError(
                "With Stepper(pieces=), every process count must see the same batches, and this loader reads another "
                "part of the data on each rank. Pass Loader(data, batch_size) a dataset, stream or sampler that does "
                "not split by rank, without sharded=True."
            )
        share = Share(rank, world_size, training or stand_in, pieces)
        self.uneven = loader.sharded and share.count > 1
        shuffle, drop_last = loader.shuffle and not ordered, loader.drop_last and training
        plan = Plan(key, epoch, start, steps, share, shuffle, drop_last, self.uneven, was)
        if was is not None and loader.is_stream:
            raise cannot_resize("a stream", was)
        self._source = Streamed(loader, plan, state) if loader.is_stream else Indexed(loader, plan, state, sources)
        self._running: weakref.ref[Generator[Item, None, None]] | None = None
        self.length: int | None = self._source.pass_length if steps is None else steps
        self.notice: str | None = self._source.notice
        self.signature: dict[str, Any] = {
            "samples": loader.samples,
            "batch_size": loader.batch_size,
            "shuffle": shuffle,
            "drop_last": drop_last,
        }
        if loader.is_stream:
            self.signature["stream"] = True
        if loader.seed_each != "sample":
            self.signature["seed_each"] = loader.seed_each
        for name in ("sampler", "batch_sampler"):
            if (sampler := getattr(loader, name)) is not None:
                self.signature[name] = type(sampler).__name__
                if not self.uneven:
                    self.signature["batches"] = self._source.pass_length
        if self.uneven:
            self.signature["world_size"] = share.count

    def __iter__(self) -> Iterator[Item]:
        self.close()
        items = self._source.items()
        # Held weakly, so that dropping the iterator, as `break` does, ends the workers at once.
        self._running = weakref.ref(items)
        return items

    def is_on(self, device: torch.device) -> bool:
        """Whether the batches of the current iteration are sure to be on this device already."""
        return isinstance(self._source, Indexed) and self._source.device == device

    def indices(self, number: int) -> list[Any] | None:
        """This share's dataset indices of the batch that was last taken, by its number. A stream has none."""
        return self._source.indices(number) if isinstance(self._source, Indexed) else None

    def state(self, done: int) -> Any:
        """What to pass as `state`, with `start=done`, to continue. One batch more may have been taken."""
        return self._source.state(done)

    def close(self) -> None:
        """End the iteration, and the workers unless they are persistent."""
        if self._running is not None and (items := self._running()) is not None:
            items.close()
