"""The batches of the loop that is running, for this rank."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from steadyloop.checks.data_changes import READER_CHANGED, DataChanges
from steadyloop.checks.dataset_lengths import DatasetLengths
from steadyloop.data.adapt import as_loader, slicing_notice
from steadyloop.data.counting import handed, planned
from steadyloop.data.feed import Feed
from steadyloop.data.lockstep import Lockstep
from steadyloop.data.native import NativeFeed, is_native
from steadyloop.data.pieces import Deal
from steadyloop.data.plan import Item
from steadyloop.data.prepared import announced, is_prepared
from steadyloop.data.reach import Reach
from steadyloop.data.settings import reading_parts
from steadyloop.data.transfer import transfer_to
from steadyloop.distributed.group import Group
from steadyloop.distributed.parallel import RankWeight, is_tensor_parallel
from steadyloop.run.cursor import Cursor, Loop
from steadyloop.run.pieces import Pieces
from steadyloop.run.seeds import Seeds
from steadyloop.run.topology import Topology
from steadyloop.state.data_objects import read_by, readers_among, sampler_sources
from steadyloop.state.registry import Registry
from steadyloop.trackers.messages import Messages

_DROPPED = (
    "The collate_fn leaves samples out. A Stepper weights the ranks by the samples that remain. A loop of your own "
    "weights them by those that were read, since no rank knows what the others have left out."
)


def feed_of(source: Any, steps: int | None, topology: Topology, reseed: bool) -> Feed | NativeFeed:
    """From the beginning, to ask for its length and its signature."""
    if not reseed and is_native(source):
        return NativeFeed(source, steps=steps, shares=topology.shares)
    return Feed(as_loader(source), 0, steps=steps, rank=topology.share, world_size=topology.shares)


class BatchSource:
    """Owns the open feed, and the weight that this rank's slice of the current batch has."""

    def __init__(
        self,
        topology: Topology,
        group: Group,
        seeds: Seeds,
        cursor: Cursor,
        messages: Messages,
        tracked: Registry,
        state: dict[Any, Any],
        pieces: Pieces,
    ) -> None:
        self._tracked, self._state, self._pieces = tracked, state, pieces
        self._changes: DataChanges | None = None
        self._readers: list[Any] = []  # the tracked dataset and collator, which reading may change
        self._unread: tuple[int, list[Any]] = (-1, [])  # a step, and their states before its batch was read
        self.weight = RankWeight()
        self._topology, self._group, self._seeds = topology, group, seeds
        self._cursor, self._messages = cursor, messages
        self._feed: Feed | Lockstep | NativeFeed | None = None
        self._lengths: DatasetLengths | None = None

    def begin_stage(self, loop: Loop, config_changed: bool) -> None:
        """Refuse to go on with epochs whose datasets have changed their lengths."""
        self._lengths, goal = None, self._cursor.goal
        if loop.kind == "epochs":
            if config_changed:  # An allowed change may well be one of the data.
                loop.datasets = []
            # A position inside a batch loop has a closer check of its own.
            compared = goal is not None and goal.inner is not None and loop.record is None
            self._lengths = DatasetLengths(expected=[] if compared else loop.datasets)

    def signature(self, given: Any, steps: int | None) -> dict[str, Any]:
        return feed_of(given, steps, self._topology, self._seeds.reseeds).signature

    def open(self, loop: Loop, given: Any, state: Any) -> tuple[Iterator[Item], int]:
        """The loop's remaining items, and how many it is sure to have in all. `given` is the script's own loader."""
        is_inner = len(loop.path) > 1
        if self._lengths is not None and is_inner:
            self._lengths.note_use(
                given.base_dataloader if is_prepared(given) else given, self._cursor.stages[-1].datasets
            )
        state, objects = state if loop.done else None, self._tracked.objects
        loader: Any = given if (is_own := not self._seeds.reseeds and is_native(given)) else as_loader(given)
        sources: dict[str, Any] = {}
        if not is_own or isinstance(loader, DataLoader):
            sources = sampler_sources(loader, objects, self._state)
            parts = [loader.dataset if is_own else loader.source, loader.sampler, loader.batch_sampler]
            self._tracked.read_by_data.update(read_by(Reach(parts), objects))
        if is_own:  # A loader that counts its own passes goes back to the beginning of this one too.
            sources |= {f"@loader{number}": x for number, x in enumerate(readers_among([loader], objects, whole=False))}
        position: dict[str, Any] = {
            "start": loop.done,
            "steps": loop.bound,
            "state": state,
            "sources": sources,
            "was": loop.was,
        }
        if loop.was is not None:
            self._messages.say(
                f"The batch size was {loop.was} and is now {loop.shape['batch_size']}, from the same sample on."
            )
        if is_own:
            return self._open_native(NativeFeed(loader, shares=self._topology.shares, **position), loader)
        # A sampler's set_epoch needs a number that also grows when the epochs are written with range().
        position["epoch"] = epoch = self._cursor.epoch if is_inner else loop.path[0]
        position |= {"rank": self._topology.share, "world_size": self._topology.shares, "pieces": self._pieces.count}
        feed = self._feed = Feed(loader, self._seeds.data(loop.path), **position)
        if feed.notice:
            self._messages.say(feed.notice)
        if notice := slicing_notice(given, loader, self._topology.shares):
            self._messages.say_once(notice)
        if feed.uneven:
            self._feed = Lockstep(feed, loop.done, self._group, self._messages.warn, self._topology.stride)
        items = iter(self._feed)
        if self._pieces.count is not None:
            items = self._joined(items)
            if isinstance(given, DataLoader) and (given.batch_size or loader.batch_size) != loader.batch_size:
                self._messages.say_once(
                    f"With its DistributedSampler, this DataLoader's global batch is {loader.batch_size} samples. For "
                    "the same bits on another process count that must stay so, as it does with a Loader."
                )
        if is_prepared(given):
            items = announced(given, items, epoch, loop.done, loop.bound, feed.length, self._messages.warn_once)
        self._readers = readers_among([] if loader.num_workers else reading_parts(loader), objects)
        if loader.num_workers or feed.uneven:
            self._changes, items = DataChanges(loader, sources, self._messages.warn_once), self._heeding_workers(items)
        return items if self._topology.shares == 1 else self._weighted(items), self._feed.length or 0

    def _open_native(self, feed: NativeFeed, loader: Any) -> tuple[Iterator[Item], int]:
        """As in the plain script, each rank's gradients count alike."""
        parts = [loader.dataset, loader.collate_fn] if isinstance(loader, DataLoader) and not loader.num_workers else []
        self._feed, self._readers = feed, [feed, *readers_among(parts, self._tracked.objects)]
        if feed.notice:
            self._messages.say(feed.notice)
        return iter(feed), feed.length or 0

    def _joined(self, items: Iterator[Item]) -> Iterator[Item]:
        move = transfer_to(self._topology.device)
        for collated, size, total in items:
            self._pieces.deal = deal = Deal(collated, total, move)
            self._pieces.begin_step()
            yield deal.batch, size, total

    def steps(self, indices: Iterable[int]) -> Iterator[Item]:
        for index in indices:
            self._pieces.begin_step()
            yield index, 0, 0

    def _heeding_workers(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            if getattr(item[1], "changed_reader", False):
                self._messages.warn_once(READER_CHANGED)
            yield item

    def before_reading_ahead(self) -> None:
        """A checkpoint may be taken once the next batch has turned out to exist."""
        self._unread = self._cursor.step, [reader.state_dict() for reader in self._readers]

    @contextlib.contextmanager
    def as_before_reading(self) -> Iterator[None]:
        step, states = self._unread
        now = [reader.state_dict() for reader in self._readers] if step == self._cursor.step else []
        for reader, state in zip(self._readers if now else (), states, strict=False):
            reader.load_state_dict(state)
        yield
        for reader, state in zip(self._readers, now, strict=False):
            reader.load_state_dict(state)

    def look_for_changes(self) -> None:
        if self._changes is not None:
            self._changes.look()
        if isinstance(self._feed, NativeFeed) and self._feed.trouble:
            self._messages.warn_once(self._feed.trouble)

    def warn_of_tensor_parallelism(self) -> None:
        if self._topology.stride == 1 < self._topology.shares and is_tensor_parallel(self._tracked.modules().values()):
            self._messages.warn_once(
                "A tracked model has tensor-parallel weights. The ranks that share a layer must get the same samples "
                "and draw the same random numbers, but each rank gets its own, so the results will be wrong. Pass "
                "Run(..., tensor_parallel=n), where each n ranks in a row hold one model."
            )

    def _weighted(self, items: Iterator[Item]) -> Iterator[Item]:
        weight, shares = self.weight, self._topology.shares
        for item in items:
            _, size, total = item
            if type(size) is not int and planned(size) != size:
                warnings.warn(_DROPPED, stacklevel=2)
            if (value := planned(size) * shares / total) != weight.value:
                weight.set(value)
            yield item

    @property
    def is_on_device(self) -> bool:
        feed = self._feed
        return isinstance(feed, Feed) and (self._pieces.count is not None or feed.is_on(self._topology.device))

    def indices(self) -> list[Any] | None:
        loop = self._cursor.inner or self._cursor.outer
        return (
            self._feed.indices(loop.done) if self._feed and loop and loop.kind == "batches" and loop.running else None
        )

    def state(self, loop: Loop) -> Any:
        return None if self._feed is None else self._feed.state(loop.done)

    def close(self) -> None:
        feed, self._feed, self._changes, handed.size = self._feed, None, None, 0
        self._readers, self._unread, self._pieces.deal = [], (-1, []), None
        self.weight.set(1.0)
        if feed is not None:
            feed.close()
