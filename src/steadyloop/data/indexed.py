"""Yield the batches of an indexed dataset from any position, reading no sample before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from steadyloop.data.batches import pinned
from steadyloop.data.order import CHUNK, shuffled
from steadyloop.data.plan import Item, Plan, Share
from steadyloop.data.sampler_state import DrawnAhead, own_sources
from steadyloop.data.samplers import draw, layers_of, sampler_length
from steadyloop.data.samples import SampleReader, Task
from steadyloop.data.settings import LoaderSettings, lease_workers, wants_pinning
from steadyloop.data.sizes import BatchSizes, batches_in, cannot_resize
from steadyloop.data.tensors import Table, as_table
from steadyloop.errors import UsageError

_MOST_AHEAD = 20  # batches that a feed's reader may hold before training on them, besides those with the workers


class _InPieces:
    """Has a reader take each piece of a task for a share of its own."""

    def __init__(self, reader: SampleReader, batched: bool, dims: Any) -> None:
        self.dataset, self._reader, self._batched, self._dims = reader.dataset, reader, batched, dims

    def __getitem__(self, task: Task) -> Item:
        return self._read(self._reader.__getitem__, task) if task.share.pieces else self._reader[task]

    def read_here(self, task: Task) -> Item:
        return self._read(self._reader.read_here, task) if task.share.pieces else self._reader.read_here(task)

    def _read(self, read: Callable[[Task], Item], task: Task) -> Item:
        if not self._batched:
            return task.share.of_ready(read(task._replace(share=Share()))[0], self._dims)
        return task.share.read(lambda piece: read(task._replace(share=piece)))


class Indexed:
    """The source of a feed over an indexed dataset."""

    notice = None
    device: torch.device | None = None

    def __init__(
        self, loader: LoaderSettings, plan: Plan, state: Any = None, sources: Mapping[str, Any] | None = None
    ) -> None:
        self._loader, self._plan = loader, plan
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._size = loader.batch_size or 1
        self._samples = loader.samples or 0
        drawn: int | None = self._samples
        sources = own_sources(layers_of(self._sampler)) if sources is None else sources
        self._ahead = DrawnAhead(sources, plan.start, state)
        if self._ahead.saved is not None:  # The sampler is further on now, and may tell another length.
            drawn = self._ahead.saved["length"]
        elif self._sampler is not None:
            drawn = sampler_length(self._sampler, plan.pass_key(0), plan.pass_epoch(0))
        self._length = drawn
        self._sizes = BatchSizes.resumed(self._size, plan.start, state, plan.was)
        if self._sizes.has_changed and sources:
            raise cannot_resize("a sampler with a state", plan.was or self._size)
        self._next_pass = 0  # the number of its first batch, as the sampler draws it
        self.pass_length = None if drawn is None else self._sizes.in_first_pass(drawn, plan.drop_last)
        if self.pass_length == 0 and not plan.uneven:
            raise self._empty(drawn or 0)

    def state(self, done: int) -> dict[str, Any] | None:
        state = self._ahead.state(done)
        return state | {"length": self._length} if state else self._sizes.stored() or None

    def indices(self, number: int) -> list[Any]:
        """This share's indices of the latest batch. They are worked out again, so only asking costs."""
        if self._sampler is not None:
            drawn = self._ahead.indices(number)
        else:
            drawn = next(self._blocks(number, number + 1))[2][0].tolist()
        low, _, size = self._plan.local_share.of(len(drawn)) if self._loader.batched else (0, 1, 1)
        return [x.tolist() if isinstance(x, (np.generic, torch.Tensor)) else x for x in drawn[low : low + size]]

    def items(self) -> Generator[Item, None, None]:
        loader = self._loader
        table = as_table(loader.source) if loader.batched and loader.collate_fn is default_collate else None
        if table is None:
            return self._read()
        self.device = table.device
        items = (
            self._select_drawn(table) if self._sampler is not None or self._plan.share.pieces else self._select(table)
        )
        return (pinned(item) for item in items) if wants_pinning(loader) else items

    def _read(self) -> Generator[Item, None, None]:
        loader = self._loader
        reader = SampleReader(loader.source, loader.collate_fn, loader.batched, loader.seed_each, loader.batch_dim)
        with lease_workers(loader, _InPieces(reader, loader.batched, loader.batch_dim), self._plan.key) as pool:
            for batch, size, total in pool.map(self._tasks()):  # noqa: UP028 (pinning makes lists of tuples)
                yield batch, size, total

    def _select(self, table: Table) -> Generator[Item, None, None]:
        select = table.select
        for _, _, block in self._blocks():
            total = block.shape[1]
            low, high, size = self._plan.share.of(total)
            if high:
                for rows in table.rows(block[:, low:high]).unbind():
                    yield select(rows), size, total
            else:
                yield from [(None, 0, total)] * len(block)

    def _select_drawn(self, table: Table) -> Generator[Item, None, None]:
        def select(indices: list[Any], share: Share) -> Item:
            low, high, size = share.of(len(indices))
            rows = np.array(indices[low:high], dtype=np.int64)
            return table.select(table.rows(rows)) if high else None, size, len(indices)

        for task in self._tasks():
            yield task.share.read(functools.partial(select, task.indices))

    def _tasks(self) -> Iterator[Task]:
        plan = self._plan
        if self._sampler is not None:
            # Passes may differ in length, so the way to a position is to draw the indices before it.
            keep = _MOST_AHEAD + self._loader.num_workers * (self._loader.prefetch_factor or 2)
            batches = self._ahead.batches(self._drawn_pass, self._has_another_pass, keep)
            key_of, share = functools.lru_cache(1)(plan.reading_key), plan.local_share
            for number, position, indices in islice(
                batches, None if plan.steps is None else max(0, plan.steps - plan.start)
            ):
                yield Task(key_of(number), position, indices, share)
            return
        for key, position, block in self._blocks():
            for row, indices in enumerate(block.tolist()):
                yield Task(key, position + row * self._size, indices, plan.share)

    def _blocks(
        self, start: int | None = None, stop: int | None = None
    ) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
        """Our own order as matrices with a batch in each row, each with its pass's key and first position."""
        plan, size, samples, per_pass = self._plan, self._size, self._samples, self.pass_length
        assert per_pass
        done = plan.start if start is None else start
        end = stop or (per_pass if plan.steps is None else plan.steps)
        while done < end:
            number, low = self._sizes.locate(done, samples, plan.drop_last)
            key = plan.pass_key(number)
            batches = min(max(1, CHUNK // size), batches_in(samples - low, size, plan.drop_last), end - done)
            high = min(low + batches * size, samples)
            order = shuffled(key, samples, low, high) if plan.shuffle else np.arange(low, high, dtype=np.int64)
            whole = len(order) // size * size
            if whole:
                yield key, low, order[:whole].reshape(-1, size)
            if whole < len(order):
                yield key, low + whole, order[None, whole:]
            done += batches

    def _has_another_pass(self, batches: int) -> bool:
        if not batches and not self._plan.uneven:
            raise self._empty(0)
        return bool(batches) and self._plan.steps is not None

    def _drawn_pass(self, number: int) -> Iterator[list[list[Any]]]:
        """The indices of each batch, in lists of as many as are drawn at once."""
        plan, size = self._plan, self._size
        key, epoch = plan.pass_key(number), plan.pass_epoch(number)
        if self._loader.batch_sampler is not None:
            yield from (list(filter(None, map(list, chunk))) for chunk in draw(self._sampler, key, epoch, 64))
            return
        if self._sizes.has_changed:
            drawn = chain.from_iterable(draw(self._sampler, key, epoch, CHUNK))
            for batch in self._sizes.cut(drawn, self._next_pass, plan.drop_last):
                self._next_pass += 1
                yield [batch]
            return
        indices: list[Any] = []
        for chunk in draw(self._sampler, key, epoch, CHUNK if self._loader.batched else 64):
            indices += chunk
            whole = len(indices) // size * size
            batches, indices = [indices[low : low + size] for low in range(0, whole, size)], indices[whole:]
            yield batches
        if indices and not plan.drop_last:
            yield [indices]

    def _empty(self, samples: int) -> UsageError:
        if samples:
            return UsageError(
                f"The loader is empty: drop_last=True drops all {samples} samples, since a batch takes "
                f"{self._size}. Lower batch_size, or pass drop_last=False."
            )
        if self._sampler is None:
            return UsageError("The loader is empty: its dataset has no samples. Check its path and filters.")
        return UsageError(
            f"The loader is empty: its {type(self._sampler).__name__} gave no batch. Check the sampler, "
            "and that it can be iterated again for each pass, which a generator cannot."
        )
