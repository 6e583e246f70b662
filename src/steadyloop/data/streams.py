"""Yield the batches of an IterableDataset, and continue it through its state or by replay.

Each worker reads its own copy of the stream, here called a lane, and the lanes take turns as in torch.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

from steadyloop import activity
from steadyloop.data import huggingface, keys
from steadyloop.data.counting import AUTO
from steadyloop.data.plan import Item, Plan, Share
from steadyloop.data.samples import counted, noting_changes
from steadyloop.data.settings import LoaderSettings, lease_workers
from steadyloop.data.workers import InProcess, Pool, set_worker_info
from steadyloop.errors import ResumeError, UsageError
from steadyloop.randomness import forked, lent, seed_cpu


class Lane(NamedTuple):
    batches: int = 0
    ended: bool = False
    state: Any = None
    state_at: int = 0
    """After how many batches `state` was taken. Those beyond it are read again on a resume."""


class StreamPosition(NamedTuple):
    """Where a stream stands after `done` batches: in which pass, whose turn it is, and each lane."""

    done: int
    number: int
    turn: int
    lanes: tuple[Lane, ...]


class Opening(NamedTuple):
    """A lane's first task in a pass. Later ones only say whether to read."""

    key: int
    epoch: int
    size: int | None
    drop_last: bool
    share: Share
    stateful: bool
    lane: Lane


class StreamReader:
    """A `Reader` for one lane. A result is an item or None, and the fields of the `Lane` after it."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], dims: Any = AUTO) -> None:
        self._dims = dims
        self.dataset = dataset
        self._collate = collate
        self._batches = 0
        self._ended = False

    def read_here(self, task: tuple[Opening | None, bool]) -> Any:
        opening = task[0] or self._opening
        with lent(keys.for_device(opening.key, None if task[0] else self._batches)):
            return self[task]

    def __getitem__(self, task: tuple[Opening | None, bool]) -> Any:
        opening, read = task
        if opening is not None:
            self._open(opening)
        if not read:
            return None
        samples = self._take()
        # A state from after the end is ambiguous: some streams have rewound by then, and some have not.
        if self._opening.stateful and not self._ended:
            self._saved = copy.deepcopy(self.dataset.state_dict()), self._batches
        watched = [self._collate] if self._batches <= 2 else []
        item = noting_changes(watched, lambda: self._collated(samples)) if samples else None
        return item, self._batches, self._ended, *self._saved

    def _open(self, opening: Opening) -> None:
        self._opening, lane = opening, opening.lane
        self._saved = lane.state, lane.state_at
        self._batches, self._ended, self._loaded = lane.state_at, False, lane.state is not None
        set_worker_info(seed=opening.key >> 1)
        seed_cpu(opening.key)
        _set_epoch(self.dataset, opening.epoch)
        if self._loaded:
            self.dataset.load_state_dict(copy.deepcopy(lane.state))
        self._source = iter(self.dataset)
        while self._batches < lane.batches:
            activity.note()
            if not self._take():
                raise ResumeError(
                    f"The stream ended after {self._batches} batches, but {lane.batches} had been read "
                    "from it before. Restore the data that the run started with, or start afresh."
                )
        if lane.ended:
            # Let the stream meet its end again, where it may prepare its next pass.
            self._take()
            self._ended = True

    def _take(self) -> list[Any]:
        if self._ended:
            return []
        opening = self._opening
        seed_cpu(keys.for_nth(opening.key, self._batches))
        samples = list(islice(self._source, opening.size or 1))
        if self._loaded:
            huggingface.forget_loaded_state(self.dataset)
            self._loaded = False
        self._ended = len(samples) < (opening.size or 1)
        if not samples or (self._ended and opening.drop_last):
            return []
        self._batches += 1
        return samples

    def _collated(self, samples: list[Any]) -> Item:
        opening = self._opening
        if opening.size is None:
            seed_cpu(keys.for_collate(opening.key, self._batches))
            return opening.share.of_ready(self._collate(samples[0]), self._dims)
        return opening.share.read(lambda share: self._share_of(samples, share))

    def _share_of(self, samples: list[Any], share: Share) -> Item:
        low, high, size = share.of(len(samples))
        seed_cpu(keys.for_collate(self._opening.key, self._batches, low))
        ours = samples[low:high]
        batch = self._collate(ours) if high else None
        return batch, counted(batch, ours, self._collate, self._dims, size), len(samples)


class Streamed:
    """The source of a feed over a stream."""

    pass_length = None

    def __init__(self, loader: LoaderSettings, plan: Plan, state: Any) -> None:
        self._loader, self._plan = loader, plan
        self._size = loader.batch_size
        if plan.uneven and self._size is not None and not loader.per_process:
            self._size //= plan.share.count
            if not self._size:
                raise UsageError(
                    f"batch_size={loader.batch_size} is global, and cannot be shared by "
                    f"{plan.share.count} ranks that each read their own stream. Raise it."
                )
        obstacle = _why_replay(loader.dataset)
        self._stateful = obstacle is None
        self._fresh = (Lane(),) * max(1, loader.num_workers)
        self._first = self._restored(state) if state and plan.start else StreamPosition(0, 0, 0, self._fresh)
        self._recent = [self._first]
        self.notice = None
        if plan.start and (obstacle or state is None):
            self.notice = (
                f"Reading {type(loader.dataset).__name__} again up to batch {plan.start} to continue it, "
                f"because {obstacle or 'no state was saved for it'}."
            )

    def state(self, done: int) -> dict[str, Any] | None:
        for place in self._recent:
            if place.done == done:
                lanes = [lane._asdict() for lane in place.lanes]
                return {**place._asdict(), "lanes": lanes, "workers": self._loader.num_workers}
        if done == self._plan.start:
            return None
        raise UsageError(
            f"The stream has given {self._recent[-1].done} batches and cannot tell its state after {done}. "
            "Ask for the last batch or the one before."
        )

    def items(self) -> Generator[Item, None, None]:
        loader, plan, place = self._loader, self._plan, self._first
        self._recent = [place]
        if plan.steps is not None and plan.start >= plan.steps:
            return
        with lease_workers(loader, StreamReader(loader.dataset, loader.collate_fn, loader.batch_dim), plan.key) as pool:
            while True:
                for item, place in self._pass(pool, place):  # noqa: B020 (the next pass starts from the last)
                    self._recent = [self._recent[-1], place]
                    if place.done > plan.start:
                        yield item
                    if place.done == plan.steps:
                        return
                if not any(lane.batches for lane in place.lanes):
                    if plan.uneven:
                        return
                    raise self._empty(place.number)
                if plan.steps is None:
                    return
                place = StreamPosition(place.done, place.number + 1, 0, self._fresh)

    def _pass(self, pool: Pool | InProcess, place: StreamPosition) -> Iterator[tuple[Item, StreamPosition]]:
        plan, lanes, done = self._plan, list(place.lanes), place.done
        key, epoch = plan.reading_key(place.number), plan.pass_epoch(place.number)
        common = (epoch, self._size, plan.drop_last, plan.local_share, self._stateful)
        # Tasks always start at worker 0, so the lanes before the one whose turn it is sit out a round.
        openings = [(Opening(keys.for_nth(key, i), *common, lane), i >= place.turn) for i, lane in enumerate(lanes)]
        for turn, result in enumerate(pool.map(self._tasks(openings))):
            if result is not None:
                item, *fields = result
                lanes[turn % len(lanes)] = Lane(*fields)
                if item is not None:
                    done += 1
                    yield tuple(item), StreamPosition(done, place.number, (turn + 1) % len(lanes), tuple(lanes))
            if all(lane.ended for lane in lanes):
                return

    def _tasks(self, openings: list[tuple[Opening, bool]]) -> Iterator[tuple[Opening | None, bool]]:
        if self._loader.num_workers:
            # Hugging Face keeps the epoch in shared memory and sets it by adding a difference. Workers
            # would race to do so, unless the difference is already zero.
            first = openings[0][0]
            with forked(first.key):
                _set_epoch(self._loader.dataset, first.epoch)
        yield from openings
        yield from repeat((None, True))

    def _restored(self, state: dict[str, Any]) -> StreamPosition:
        workers = self._loader.num_workers
        if state["workers"] != workers:
            raise ResumeError(
                f"This stream was saved with num_workers={state['workers']} and cannot continue with "
                f"num_workers={workers}: each worker reads its own part of a stream, so another count "
                f"gives other batches. Resume with num_workers={state['workers']}."
            )
        if state["done"] != self._plan.start:
            raise UsageError(
                f"The state is that after {state['done']} batches, but start={self._plan.start}. "
                "Pass the two that were saved together."
            )
        lanes = tuple(Lane(**lane) for lane in state["lanes"])
        if not self._stateful:
            lanes = tuple(lane._replace(state=None, state_at=0) for lane in lanes)
        return StreamPosition(state["done"], state["number"], state["turn"], lanes)

    def _empty(self, number: int) -> UsageError:
        name = type(self._loader.dataset).__name__
        if number:
            remedy = "Make its __iter__ start again each time it is called."
        elif self._plan.drop_last:
            remedy = f"If it has fewer than {self._size} items, lower batch_size or pass drop_last=False."
        else:
            remedy = "Check its path and filters, and that its __iter__ starts again each time."
        return UsageError(f"The loader is empty: {name} gave no batch in pass {number}. {remedy}")


def _set_epoch(dataset: Any, epoch: int) -> None:
    if callable(getattr(dataset, "set_epoch", None)):
        dataset.set_epoch(epoch)


def _why_replay(dataset: Any) -> str | None:
    if not all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict")):
        return "it has no state_dict and load_state_dict"
    if huggingface.has_shuffle_buffer(dataset):
        return "its state_dict leaves out the shuffle buffer"
    return None
