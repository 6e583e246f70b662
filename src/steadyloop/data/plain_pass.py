"""An evaluation's pass under `reseed=False`: it draws as a plain loop would, and still counts each sample once."""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from steadyloop.data.counting import AUTO, can_slice, sliced
from steadyloop.data.native import NativeFeed
from steadyloop.data.plan import Item
from steadyloop.data.prepared import is_prepared
from steadyloop.data.samplers import layers_of, splits_by_rank


class PlainPass:
    """Yields what a `Feed` does. Where every rank turns out to read the same samples, they count on the first."""

    def __init__(self, loader: Any, rank: int, shares: int, is_alike: Callable[[Any], bool]) -> None:
        """`is_alike` asks all ranks whether they have this same batch."""
        self._loader, self._feed = loader, NativeFeed(loader)
        is_loader = isinstance(loader, DataLoader)
        order = (loader.sampler if loader.batch_sampler is None else loader.batch_sampler) if is_loader else None
        sampler = [None, *layers_of(order)][-1]
        is_split = shares > 1 and splits_by_rank(order)
        is_stream = is_loader and isinstance(loader.dataset, IterableDataset)
        self.is_ordered = not is_split and (not is_loader or is_stream or type(sampler) is SequentialSampler)
        self.can_count = shares == 1 or not is_prepared(loader)  # Accelerate pads in a way of its own.
        self._is_alike = is_alike if shares > 1 and not is_split else None
        self._rank, self._wanted = rank, math.inf
        if is_split and isinstance(sampler, DistributedSampler):  # It repeats samples, to give all ranks as many.
            self._wanted = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        self.close = self._feed.close

    def __iter__(self) -> Iterator[Item]:
        left, is_alike = self._wanted, self._is_alike
        for batch, size, total in self._feed:
            if is_alike is not None:
                left, is_alike = 0 if is_alike(batch) and self._rank else left, None
            if 0 < left < size and can_slice(batch, AUTO, size):
                yield sliced(batch, 0, int(left), AUTO, size), int(left), total
            elif 0 < left < size:
                warnings.warn(
                    "A sample that the DistributedSampler repeats counts twice, since its batch cannot be cut. Give "
                    "the validation loader no such sampler.",
                    stacklevel=2,
                )
                yield batch, size, total
            else:
                yield batch, size if left > 0 else 0, total
            left -= size

    def only_draw(self) -> None:
        """Move the generators on as the beginning of a pass does, for one that is then made in another order."""
        if is_prepared(loader := self._loader):
            deque(loader, 0)
        elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            deque(DataLoader(_Nothing(), None, sampler=order, generator=loader.generator), 0)  # type: ignore[arg-type]


class _Nothing:
    def __getitem__(self, index: Any) -> int:
        return 0
