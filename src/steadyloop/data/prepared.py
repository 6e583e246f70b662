"""Read a loader that Accelerate has prepared, with the batches and the signals that its own iteration has."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from steadyloop.data.plan import Item
from steadyloop.data.samplers import layers_of
from steadyloop.errors import UsageError

_UNSYNCED = "GradientAccumulationPlugin(num_steps=..., sync_with_dataloader=False)"


def _is(value: Any, *names: str) -> bool:
    """By type, since a prepared loader gives torch's class as its `__class__`."""
    module = sys.modules.get("accelerate.data_loader")
    return any(issubclass(type(value), getattr(module, name, ())) for name in names)


def is_prepared(source: Any) -> bool:
    return _is(source, "DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")


class Padded:
    """A sampler's indices, and then its first ones again up to a whole batch, as under `even_batches`."""

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self.sampler, self._batch_size = sampler, batch_size

    def __len__(self) -> int:
        return len(self.sampler) + -len(self.sampler) % self._batch_size

    def __iter__(self) -> Iterator[Any]:
        first, count = list[Any](), 0
        for count, index in enumerate(self.sampler, 1):
            if count <= self._batch_size:
                first.append(index)
            yield index
        yield from itertools.islice(itertools.cycle(first), -count % self._batch_size)


def order_of(source: Any, *, training: bool) -> dict[str, Any]:
    """The arguments of a `Loader` that decide its batches. Those of an evaluation are not padded."""
    order = source.sampler if source.batch_sampler is None else source.batch_sampler
    if source.skip_batches or _is(order, "SkipBatchSampler"):
        raise UsageError("A run finds its own place in a loader. Leave out skip_first_batches.")
    if isinstance(source.dataset, IterableDataset) or not _is(source, "DataLoaderShard"):
        raise UsageError(
            "A prepared loader with a stream or with dispatch_batches has no way back to a position. Leave it out of "
            "accelerator.prepare, and pass Loader(dataset, batch_size * accelerator.num_processes). Accumulation then "
            "goes on across the end of a pass."
        )

    def whole(sampler: Any) -> dict[str, Any]:
        return {"batch_size": None, "sampler": sampler} if source.batch_sampler is None else {"batch_sampler": sampler}

    if not _is(order, "BatchSamplerShard"):
        return whole(order)
    inner, ranks = order.batch_sampler, order.num_processes
    is_plain = type(inner) is BatchSampler and source.batch_sampler is not None
    if not is_plain and not training:
        return whole(inner)
    size = (order.batch_size or 1) * (1 if order.split_batches else ranks)
    is_short = training and not order.drop_last and bool(not is_plain or len(inner.sampler) % size)
    if is_short and not order.even_batches:
        raise UsageError(
            "With even_batches=False the ranks may get different numbers of batches, and a run steps them together. "
            "Leave that setting out, or pass drop_last=True."
        )
    if not is_plain:
        return whole(order) | {"sharded": True}
    sampler = Padded(inner.sampler, size) if is_short else inner.sampler
    return {"batch_size": size, "sampler": sampler, "drop_last": order.drop_last}


def announced(
    source: Any,
    items: Iterator[Item],
    epoch: int,
    start: int,
    steps: int | None,
    length: int | None,
    warn: Callable[[str], None],
) -> Iterator[Item]:
    """Tell Accelerate which batch ends a pass, since `accumulate` updates there. `length` is that of the whole loop."""
    state = source.gradient_state
    matters = state.sync_with_dataloader and state.num_steps > 1
    has_epochs = callable(getattr(source.dataset, "set_epoch", None))
    if steps is not None:
        length = len(source) if _has_equal_passes(source) else None
        if has_epochs:
            raise UsageError("With steps=, the dataset's set_epoch would be called only once. Loop over run.epochs.")
    if matters and length is None:
        raise UsageError(
            "Accelerate updates at the last batch of a pass, but this sampler does not tell which that is. Give it a "
            f"__len__ and loop over run.epochs without steps=, or accumulate across passes with {_UNSYNCED}."
        )
    if has_epochs:
        source.dataset.set_epoch(epoch)

    def announcing() -> Iterator[Item]:
        done = start
        try:
            for done, item in enumerate(items, start + 1):
                if state.active_dataloader is not source:  # The script may have gone through another meanwhile.
                    source.end()
                    source.begin()
                source.end_of_dataloader = bool(length and done % length == 0)
                yield item
        finally:
            source.end()
        if matters and steps is None and done != length:
            warn(
                f"The sampler's len is {length}, but it gave {done} batches, so Accelerate's update at the end of the "
                "pass came at another batch, or not at all. Correct its __len__."
            )

    return announcing()


def _has_equal_passes(source: Any) -> bool:
    layers = layers_of(source.sampler if source.batch_sampler is None else source.batch_sampler)
    return all(type(layer).__module__.partition(".")[0] in ("torch", "accelerate", "builtins") for layer in layers)
