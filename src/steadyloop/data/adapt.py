"""Rebuild what a user iterates over as a `Loader`."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset

from steadyloop.data.loader import Loader
from steadyloop.data.workers import unchanged
from steadyloop.errors import UsageError

_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)

_rebuilt: WeakKeyDictionary[DataLoader[Any], tuple[dict[str, Any], Loader]] = WeakKeyDictionary()


def as_loader(source: Any) -> Loader:
    """A Loader as it is, a torch DataLoader rebuilt as one, or a list, tuple or range of ready batches.

    >>> list(as_loader(DataLoader(range(3), batch_size=2)))
    [tensor([0, 1]), tensor([2])]
    """
    if isinstance(source, Loader):
        return source
    if isinstance(source, DataLoader):
        return _from_torch(source)
    if isinstance(source, (list, tuple, range)):
        return Loader(source, batch_size=None, collate_fn=unchanged)
    raise UsageError(
        f"Batches cannot be taken from a {type(source).__name__}, since there is no way back to a position "
        "in it. Pass a Loader, a torch DataLoader or a list of batches. Wrap a dataset or tensors as "
        "Loader(data, batch_size=...), and put tqdm, zip or enumerate outside the call."
    )


def _from_torch(source: DataLoader[Any]) -> Loader:
    for method in ("__iter__", "_get_iterator"):
        if getattr(type(source), method, None) is not getattr(DataLoader, method, None):
            raise UsageError(
                f"{type(source).__name__} overrides {method}, so rebuilding it from its settings would leave "
                "out what that does. Pass Loader(its.dataset, ...), with the extra work in collate_fn "
                "or in the training loop."
            )
    settings = {name: getattr(source, name) for name in _SETTINGS}
    known = _rebuilt.get(source)
    # torch lets most settings be changed between passes.
    if known is not None and known[0] == settings:
        return known[1]
    if isinstance(source.dataset, IterableDataset):
        loader = Loader(source.dataset, source.batch_size, drop_last=source.drop_last, sharded=True, **settings)
        loader.per_process = True
    elif source.batch_sampler is not None:
        # To torch, a tuple of tensors holds samples rather than columns.
        dataset: Any = source.dataset
        if type(dataset) is tuple:
            dataset = list(dataset)
        loader = Loader(dataset, batch_sampler=source.batch_sampler, **settings)
    else:
        loader = Loader(source.dataset, None, sampler=source.sampler, **settings)
    _rebuilt[source] = settings, loader
    return loader
