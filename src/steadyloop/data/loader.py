"""Define `Loader`: DataLoader's arguments, with an order and an augmentation that can be recomputed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from multiprocessing.context import BaseContext
from typing import Any, Literal

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    default_collate,
    default_convert,
)

from steadyloop.data import huggingface
from steadyloop.data.arguments import check_data, check_workers
from steadyloop.data.cycle import Cycle
from steadyloop.data.feed import Feed
from steadyloop.data.samplers import splits_by_rank, standard_shuffle
from steadyloop.data.tensors import Columns
from steadyloop.data.workers import Pool
from steadyloop.errors import UsageError, whole_number
from steadyloop.randomness import derive


class Loader:
    """Batches of a dataset, the same with any number of workers and without touching the training RNG.

    The arguments are those of torch's DataLoader, but `batch_size` is global: under a `Run` with several
    processes, each takes a slice of every batch. `dataset` may also be a tensor, or a tuple or dict of
    equally long tensors. Settings for workers have no effect with `num_workers=0`, and batches always
    come in order.

    Args:
        seed: Decides order and augmentation when the loader is used alone; a `Run` supplies its own keys.
            The default is the initial seed of `generator`, or else `torch.initial_seed()`.
        sharded: Says that the stream or the sampler already yields only this rank's share.
        seed_each: With "batch", the generators are seeded once for each batch and not for each sample. That is
            faster for very cheap samples, and as exact on a resume, but the draws change with the process count.

    >>> loader = Loader(torch.arange(5), batch_size=2)
    >>> [batch.tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        sharded: bool = False,
        seed_each: Literal["sample", "batch"] = "sample",
    ) -> None:
        self.dataset = dataset
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.batched = batch_size is not None or batch_sampler is not None
        self.is_stream = isinstance(dataset, IterableDataset)
        # What is indexed. It differs from `dataset` only for a tuple or dict of tensors.
        self.source = Columns(dataset) if self.batched and Columns.accepts(dataset) else dataset
        # Whether a sharded stream's batch size is that of one process, as a torch DataLoader's is.
        self.per_process = False
        self.seed_each = seed_each
        check_data(self)
        self._adopt_samplers()
        own_order = self.is_stream or self.sampler is not None or self.batch_sampler is not None
        if sharded and not own_order:
            raise UsageError(
                "sharded=True is for a stream or a sampler that splits the data by rank. "
                "Leave it out and pass the whole dataset: each rank takes a slice of every batch."
            )
        self.sharded = (
            bool(sharded)
            or huggingface.is_split_by_node(dataset)
            or any(map(splits_by_rank, (self.sampler, self.batch_sampler)))
        )

        default: Callable[[Any], Any] = default_collate if self.batched else default_convert
        self.collate_fn = default if collate_fn is None else collate_fn
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self.pin_memory = bool(pin_memory)
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.prefetch_factor = prefetch_factor
        self.persistent_workers = bool(persistent_workers)
        check_workers(self)

        if generator is not None and not isinstance(generator, torch.Generator):
            raise UsageError(f"generator must be a torch.Generator, but is {generator!r}. Or pass seed=.")
        if seed is None:
            seed = torch.initial_seed() if generator is None else generator.initial_seed()
        self.seed = whole_number("seed", seed, -(2**63))
        self._passes = self._cycles = 0
        self._idle_pool: Pool | None = None

    def _adopt_samplers(self) -> None:
        """Replace torch's standard samplers by our own order, in which a position can be sought."""
        if type(self.batch_sampler) is BatchSampler:
            batcher = self.batch_sampler
            self.sampler, self.batch_sampler = batcher.sampler, None
            self.batch_size, self.drop_last = batcher.batch_size, batcher.drop_last
        if self.batch_sampler is not None:
            self.batch_size = None
        shuffle = standard_shuffle(self.sampler, self.samples)
        if shuffle is None:
            return
        if isinstance(self.sampler, DistributedSampler):
            if self.batch_size is None:
                return
            self.batch_size *= self.sampler.num_replicas
        self.shuffle, self.sampler = shuffle, None

    @property
    def samples(self) -> int | None:
        """The dataset's length, or None if it has none."""
        try:
            return len(self.source)
        except (TypeError, NotImplementedError):
            return None

    def __len__(self) -> int:
        """The number of batches in the next pass. For a stream it is an estimate, as in torch."""
        if not self.is_stream:
            length = self._next_feed().length
        elif (length := self.samples) is not None and self.batch_size is not None:
            length = length // self.batch_size if self.drop_last else -(-length // self.batch_size)
        if length is None:
            # list() and tqdm ask for a length, and go on without one only after a TypeError.
            raise TypeError("This loader has no length, because its stream or sampler has none.")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        feed = self._next_feed()
        self._passes += 1
        return _batches(feed)

    def _next_feed(self) -> Feed:
        return Feed(self, derive(self.seed, "pass", self._passes), epoch=self._passes)

    def cycle(self) -> Cycle:
        """An endless iterator over pass after pass, which `run.track` can save and restore."""
        self._cycles += 1
        return Cycle(self, derive(self.seed, "cycle", self._cycles))

    def close(self) -> None:
        """End idle persistent workers now rather than with the loader. Another pass starts new ones."""
        pool, self._idle_pool = self._idle_pool, None
        if pool is not None:
            pool.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_idle_pool": None}


def _batches(feed: Feed) -> Iterator[Any]:
    with closing(feed):
        for batch, _, _ in feed:
            yield batch
