"""Yield a loader's batches in the script's own order, for `Run(reseed=False)`, and get back to a place in them.

A position cannot be computed here. So a resume puts the generators back to what they were as the pass began, goes
through the pass again, and then gives them their values of the checkpoint.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from steadyloop import activity, randomness
from steadyloop.data.counting import count_of
from steadyloop.data.generators import Generators
from steadyloop.data.plan import Item
from steadyloop.data.sampler_state import Stateful
from steadyloop.data.settings import LoaderSettings
from steadyloop.data.sizes import BatchSizes, cannot_resize
from steadyloop.data.torch_passes import TorchPasses, is_persistent, is_plain, passes_of
from steadyloop.errors import ResumeError, UsageError

PARTS = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")  # of a DataLoader, which may have generators
MAX_DRAWS = 10_000  # of a pass, at a few kilobytes each
# These draw from the global generators only as a pass begins.
_DRAW_AT_ONCE = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, list, tuple, range),
)


def is_native(source: Any) -> bool:
    """Whether its order is the script's or torch's to decide. A `Loader` has ours."""
    return isinstance(source, Iterable) and not isinstance(
        source, (LoaderSettings, Iterator, data.Dataset, torch.Tensor, Mapping, str)
    )


def persistent_workers_of(loader: Any) -> TorchPasses | None:
    """If it has some whose state can be saved. It may be a wrapper around a DataLoader, such as a progress bar."""
    candidates = [loader, *getattr(loader, "__dict__", {}).values()]
    inner = next((x for x in candidates if issubclass(type(x), DataLoader)), None)
    return passes_of(inner) if inner is not None and is_persistent(inner) and is_plain(inner) else None


class Draws:
    """Lets a sampler or a stream draw again what it drew from the global generators, between the script's own draws.

    A generator's state is kept where the iterator has used it, and somebody else had since its last use.
    """

    def __init__(self, saved: Iterable[tuple[int, dict[str, Any]]] = ()) -> None:
        self.states, self.is_again, self.is_full = dict(saved), False, False
        self._count = 0
        self._left: dict[str, Any] = {}

    def over(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            number, self._count = self._count, self._count + 1
            before = randomness.get_state()
            if self.is_again:
                randomness.set_state(before | self.states.get(number, {}))
            item = next(items, self)
            if not self.is_again:
                self._note(number, before)
            if item is self:
                return
            yield item

    def _note(self, number: int, before: dict[str, Any]) -> None:
        self.states.pop(number, None)
        after = randomness.get_state()
        for name in before:
            if (was := _mark(before[name])) != (now := _mark(after[name])):
                if was != self._left.get(name) and not self.is_full:
                    self.states.setdefault(number, {})[name] = before[name]
                self._left[name], self.is_full = now, len(self.states) >= MAX_DRAWS


def _mark(value: Any) -> Any:
    if isinstance(value, dict):
        return [_mark(item) for item in value.values()]
    value = value.numpy() if isinstance(value, torch.Tensor) else value
    return value.tobytes() if hasattr(value, "tobytes") else value


class NativeFeed:
    """Like `Feed`, but each rank iterates its loader as it is. `was` is the batch size before `start`, if another."""

    uneven = False

    def __init__(
        self,
        loader: Any,
        *,
        start: int = 0,
        steps: int | None = None,
        state: Any = None,
        shares: int = 1,
        sources: Mapping[str, Any] | None = None,
        was: int | None = None,
    ) -> None:
        self._loader, self._start, self._steps, self._shares = loader, start, steps, shares
        self._saved = state if isinstance(state, Mapping) and "opening" in state else None
        self._sources, self._is_plain = sources or {}, is_plain(loader)
        is_loader, is_list = isinstance(loader, DataLoader), isinstance(loader, (list, tuple, range))
        self._generators = Generators(
            *([getattr(loader, x) for x in PARTS] if is_loader else [] if is_list else [loader])
        )
        self._is_stream = is_loader and isinstance(loader.dataset, IterableDataset)
        self._has_workers = is_loader and loader.num_workers > 0
        self._reads_again = not is_list and (not self._is_plain or self._has_workers or self._is_stream)
        self._batcher = batcher = (
            loader.batch_sampler if is_loader and type(loader.batch_sampler) is BatchSampler else None
        )
        position, size = self._saved["position"] if self._saved else 0, getattr(batcher, "batch_size", None)
        self._sizes = BatchSizes.resumed(size or 1, position, self._saved, was)
        if self._sizes.has_changed and not self._is_plain:
            raise cannot_resize(f"a {type(loader).__name__}", was or 1)
        self._first, self._opening, self._draws = start, dict[str, Any](), Draws()  # of the pass
        self._passes: TorchPasses | None = None
        self._running: weakref.ref[Generator[Item, None, None]] | None = None
        with self._generators.forked():  # A length may depend on chance.
            samples = _length(loader.dataset if is_loader else loader)
            batches = None if self._is_stream else _length(loader)
            self.signature: dict[str, Any] = {"samples": samples, "batch_size": size, "sampler": "the script's"}
            self.signature |= {"batches": batches} if shares == 1 else {"world_size": shares}
            if batches and batcher is not None and self._sizes.has_changed:
                batches = self._sizes.in_first_pass(_length(batcher.sampler) or 0, batcher.drop_last)
        self.length = batches if steps is None else steps
        self.notice = None
        if position and self._reads_again:
            self.notice = f"Reading the first {position:,} batches of this pass again, to get back to their place."

    def __iter__(self) -> Iterator[Item]:
        self.close()
        items = self._items()
        self._running = weakref.ref(items)  # Dropping the iterator, as `break` does, ends the workers at once.
        return items

    def _items(self) -> Generator[Item, None, None]:
        done, saved, shares = self._start, self._saved, self._shares
        while self._steps is None or done < self._steps:
            self._passes = passes = passes_of(self._loader) if self._is_plain else None
            try:
                batches, saved = self._continue(saved) if saved else self._begin(done), None
                for batch in batches if self._steps is None else islice(batches, self._steps - done):
                    size = passes.size if passes is not None else count_of(batch) or 1
                    done += 1
                    yield batch, size, size * shares
            finally:
                if passes is not None:
                    passes.end()
            if self._steps is None:
                return
            if done == self._first:
                raise UsageError("The loader is empty: a pass over it gave no batch. Check its data and drop_last.")

    def _begin(self, first: int) -> Iterator[Any]:
        self._first, self._draws = first, Draws()
        self._sizes = BatchSizes(((0, self._sizes.changes[-1][1]),))
        self._opening = self._now(self._sources)
        if (workers := persistent_workers_of(self._loader)) is not None:
            self._opening["workers"] = workers.state_dict()
        return self._open()

    def _open(self) -> Iterator[Any]:
        if (passes := self._passes) is None:
            items = iter(self._loader)
            return self._draws.over(items) if self._reads_again else items
        passes.begin(self._order)
        passes.is_watched = True
        return self._draws.over(passes) if self._is_stream and not self._has_workers else passes

    def _order(self, sampler: Iterable[Any]) -> Iterator[Any]:
        batcher = self._batcher
        if batcher is not None and self._sizes.has_changed:
            order: Iterator[Any] = self._sizes.cut(batcher.sampler, 0, batcher.drop_last)
        else:
            order = iter(sampler)
        is_known = self._is_stream or type(sampler if batcher is None else batcher.sampler) in _DRAW_AT_ONCE
        return order if is_known else self._draws.over(order)

    def _continue(self, saved: Mapping[str, Any]) -> Iterator[Any]:
        position, self._opening = saved["position"], saved["opening"]
        self._first, self._draws = self._start - position, Draws(saved["draws"])
        now = self._now(self._sources)
        now |= {"stored": saved["stored"], "sources": now["sources"] | saved["sources"]}
        self._put(self._opening)
        if "workers" in self._opening and (workers := persistent_workers_of(self._loader)) is not None:
            workers.load_state_dict(self._opening["workers"])
        self._draws.is_again = True
        batches = self._open()
        if self._passes is not None and not self._reads_again:
            self._passes.skip(position)
        elif (found := _pass_over(batches, position)) < position:
            raise ResumeError(
                f"The loader ended after {found} batches, but {position} had been read from it before. Restore the "
                "data that the run started with, or start afresh."
            )
        self._draws.is_again = False
        self._put(now)
        return batches

    def _now(self, sources: Mapping[str, Any]) -> dict[str, Any]:
        states = {name: copy.deepcopy(source.state_dict()) for name, source in sources.items()}
        return {"random": randomness.get_state(), "stored": self._generators.stored_state(), "sources": states}

    def _put(self, state: Mapping[str, Any]) -> None:
        for name in [name for name in self._sources if name in state["sources"]]:
            self._sources[name].load_state_dict(copy.deepcopy(state["sources"][name]))
        with contextlib.suppress(ValueError):  # The loader has other generators now, as the resume's check will say.
            self._generators.set_stored_state(state["stored"])
        randomness.set_state(state["random"])

    def state_dict(self) -> dict[str, Any]:
        """What reading a batch may change."""
        return self._now({})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._put(state)

    def state(self, done: int) -> Any:
        if not self._opening:
            return self._saved
        own = {name: x for name, x in self._sources.items() if type(x) is Stateful and not x.is_tracked}
        now = self._now(own)
        place = {"position": done - self._first, "opening": self._opening, "draws": list(self._draws.states.items())}
        return place | {"stored": now["stored"], "sources": now["sources"], **self._sizes.stored()}

    @property
    def trouble(self) -> str | None:
        """Why a resume in this pass may not be exact."""
        if self._draws.is_full:
            return (
                f"The sampler or the stream has drawn from the global generators over {MAX_DRAWS:,} times in one pass, "
                "between the script's own draws, so a resume later in it is not exact. Give it a generator of its own."
            )
        if is_persistent(self._loader) and persistent_workers_of(self._loader) is None:
            return (
                "The state of this loader's persistent workers cannot be saved, so if they draw random numbers, a "
                "resume is not exact. Iterate it only from the run's first loop on, or drop persistent_workers."
            )
        return None

    def indices(self, number: int) -> list[Any] | None:
        if self._passes is None or self._is_stream:
            return None
        drawn = self._passes.indices if self._loader.batch_sampler is not None else [self._passes.indices]
        return [x.tolist() if hasattr(x, "tolist") else x for x in drawn]

    def close(self) -> None:
        if self._running is not None and (items := self._running()) is not None:
            items.close()


def _pass_over(batches: Iterator[Any], count: int) -> int:
    found = 0
    for _ in islice(batches, count):
        activity.note()
        found += 1
    return found


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
