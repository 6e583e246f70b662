"""Read and collate the samples of an indexed dataset, each under the key of its position."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from torch.nn import Module
from torch.utils.data import Subset, default_collate, default_convert, get_worker_info

from steadyloop import lazy_numpy
from steadyloop.data import keys
from steadyloop.data.counting import AUTO, Count, count_collated
from steadyloop.data.generators import Generators
from steadyloop.data.plan import Item, Share
from steadyloop.data.reach import Reach, has_state
from steadyloop.data.workers import unchanged
from steadyloop.randomness import seed_accelerator

_DRAW_NOTHING = (default_collate, default_convert, unchanged)


class Task(NamedTuple):
    key: int
    position: int
    """Of the global batch's first sample within the pass."""
    indices: list[Any]
    """Of the whole global batch."""
    share: Share


class SampleReader:
    """A `Reader` for indexed datasets. Unless `batched`, each index gives a ready-made batch."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, seed_each: str, dims: Any = AUTO
    ) -> None:
        self._dims, self._reads_to_watch = dims, 2
        self.dataset = dataset
        self._collate = collate
        self._batched = batched
        self._by_batch = _reads_batches(dataset)
        self._inert = type(dataset) in (list, tuple, range) and collate in _DRAW_NOTHING
        self._seed_once = not self._inert and (self._by_batch or seed_each == "batch")

    @cached_property
    def _generators(self) -> Generators:
        # Not before the first read, so that those made by worker_init_fn are found.
        return Generators(self.dataset, self._collate)

    def read_here(self, task: Task) -> Item:
        if self._inert:
            return self._watched(task)
        with self._generators.borrowed():
            seed_accelerator(keys.for_device(task.key, task.position, task.share.index))
            return self._watched(task)

    def __getitem__(self, task: Task) -> Item:
        with lazy_numpy.lent():
            return self._watched(task)

    def _watched(self, task: Task) -> Item:
        try:
            if not self._reads_to_watch:
                return self._read(*task)
            self._reads_to_watch -= 1
            return noting_changes([self.dataset, self._collate], lambda: self._read(*task))
        except StopIteration as error:
            raise RuntimeError(
                f"The dataset or collate_fn raised StopIteration for one of the indices {task.indices}, "
                "which would pass for the end of the data."
            ) from error

    def _read(self, key: int, position: int, indices: list[Any], share: Share) -> Item:
        if not self._batched:
            (ready,) = self._samples(key, position, indices[:1])
            return share.of_ready(self._collated(ready, key, position), self._dims)
        low, high, size = share.of(len(indices))
        if not high:
            return None, 0, len(indices)
        if self._seed_once:
            self._generators.seed(keys.for_batch(key, position + low))
            dataset, ours = self.dataset, indices[low:high]
            samples = dataset.__getitems__(ours) if self._by_batch else [dataset[index] for index in ours]
        else:
            samples = self._samples(key, position + low, indices[low:high])
        batch = self._collated(samples, key, position + low)
        return batch, counted(batch, samples, self._collate, self._dims, size), len(indices)

    def _samples(self, key: int, position: int, indices: list[Any]) -> list[Any]:
        dataset = self.dataset
        if self._inert:
            return [dataset[index] for index in indices]
        seed, samples = self._generators.seed, []
        for own, index in zip(keys.for_each(key, range(position, position + len(indices))), indices, strict=True):
            seed(own)
            samples.append(dataset[index])
        return samples

    def _collated(self, samples: Any, key: int, position: int) -> Any:
        if self._collate not in _DRAW_NOTHING:
            self._generators.seed(keys.for_collate(key, position))
        return self._collate(samples)


def counted(batch: Any, samples: Any, collate: Any, dims: Any, size: int) -> int:
    """A collator may leave samples out, as it does with unreadable ones."""
    return count_collated(batch, samples, dims, size) if size and collate not in _DRAW_NOTHING else size


def noting_changes(owners: list[Any], read: Callable[[], Item]) -> Item:
    """In a worker, mark the item if reading it has changed the state dict of one of these."""
    found = Reach(owners).values if get_worker_info() else []
    stateful = [x for x in found if has_state(x) and not isinstance(x, Module)]
    before = _states(stateful)
    batch, size, total = read()
    return batch, Count.of(size, changed_reader=True) if _states(stateful) != before else size, total


def _states(stateful: list[Any]) -> list[bytes]:
    states = []
    for value in stateful:
        with contextlib.suppress(Exception):  # Nobody may have meant it to be called here.
            states.append(ascii(value.state_dict()).encode())
    return states


def _reads_batches(dataset: Any) -> bool:
    # Every Subset has __getitems__, but only forwards it.
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            return False
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
