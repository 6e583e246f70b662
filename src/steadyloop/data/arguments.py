"""Check a loader's arguments when it is made, rather than in a worker later."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from steadyloop.errors import UsageError, whole_number

if TYPE_CHECKING:
    from steadyloop.data.loader import Loader


def check_data(loader: Loader) -> None:
    """Refuse a dataset that cannot be read, and settings for its order that contradict each other."""
    kind = type(loader.dataset).__name__
    samplers = {n: s for n in ("sampler", "batch_sampler") if (s := getattr(loader, n)) is not None}
    for name, sampler in samplers.items():
        if isinstance(sampler, Iterator) and not hasattr(sampler, "__len__") and _is_builtin(sampler):
            raise UsageError(
                f"{name} is a {type(sampler).__name__}, which can be read only once. "
                "Pass a list, or an object whose __iter__ starts again."
            )
        if not isinstance(sampler, Iterable) and not hasattr(sampler, "__getitem__"):
            raise UsageError(f"{name} is {sampler!r}. Pass a Sampler or another iterable of indices.")
    if loader.is_stream:
        if loader.shuffle or samplers:
            raise UsageError(
                f"{kind} is a stream, which has no indices to shuffle or sample. "
                "Leave out shuffle, sampler and batch_sampler, and shuffle inside the stream."
            )
    elif isinstance(loader.dataset, DataLoader):
        raise UsageError("Loader takes a dataset, but got a DataLoader. Pass its .dataset.")
    elif isinstance(loader.dataset, (str, bytes)) or not hasattr(loader.source, "__getitem__"):
        raise UsageError(
            f"A {kind} is not a dataset. Pass an object with __getitem__ and __len__, an IterableDataset, or tensors."
        )
    elif not samplers:
        _check_indexable(loader, kind)
    if len(samplers) == 2 or (samplers and loader.shuffle):
        given = [*samplers, "shuffle"] if loader.shuffle else list(samplers)
        raise UsageError(f"{' and '.join(given)} each decide the order. Pass only one of them.")
    if "batch_sampler" in samplers and (loader.batch_size not in (1, None) or loader.drop_last):
        raise UsageError("batch_sampler makes the batches itself. Leave out batch_size and drop_last.")
    if loader.seed_each not in ("sample", "batch"):
        raise UsageError(f"seed_each is {loader.seed_each!r}. Pass 'sample' or 'batch'.")
    if loader.batch_size is None and loader.drop_last:
        raise UsageError("With batch_size=None there is no short batch to drop. Leave out drop_last.")


def check_workers(loader: Loader) -> None:
    for name in ("collate_fn", "worker_init_fn"):
        if (value := getattr(loader, name)) is not None and not callable(value):
            raise UsageError(f"{name} must be a function, but is {value!r}.")
    if not isinstance(loader.timeout, (int, float)) or not loader.timeout >= 0:
        raise UsageError(f"timeout must be a number of seconds, or 0 for none, but is {loader.timeout!r}.")
    if loader.prefetch_factor is not None:
        whole_number("prefetch_factor", loader.prefetch_factor, 1)
    context, methods = loader.multiprocessing_context, multiprocessing.get_all_start_methods()
    if not (context is None or isinstance(context, BaseContext) or context in methods):
        raise UsageError(f"multiprocessing_context must be a context or one of {methods}, but is {context!r}.")


def _check_indexable(loader: Loader, kind: str) -> None:
    if loader.samples is None:
        raise UsageError(f"{kind} has no __len__. Add one, pass a sampler, or make it an IterableDataset.")
    if not loader.samples:
        raise UsageError(f"The loader is empty: its {kind} has no samples. Check its path and filters.")
    if isinstance(loader.source, Mapping) and 0 not in loader.source:
        raise UsageError(
            f"A {kind} is a dataset only if it maps names to tensors, or 0, 1, 2, ... to samples. "
            "Convert its columns with torch.as_tensor, or pass its keys as the sampler."
        )


def _is_builtin(value: object) -> bool:
    return type(value).__module__ in ("builtins", "itertools")
