"""Rebuild what a user iterates over as a `Loader`."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset

from steadyloop.data.loader import Loader
from steadyloop.data.prepared import is_prepared, order_of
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

_rebuilt: WeakKeyDictionary[DataLoader[Any], dict[bool, tuple[dict[str, Any], Loader]]] = WeakKeyDictionary()


def as_loader(source: Any, *, training: bool = True) -> Loader:
    """A Loader as it is, a torch DataLoader rebuilt as one, or a list, tuple or range of ready batches.

    >>> list(as_loader(DataLoader(range(3), batch_size=2)))
    [tensor([0, 1]), tensor([2])]
    """
    if isinstance(source, Loader):
        return source
    if isinstance(source, DataLoader):
        return _from_torch(source, training)
    if isinstance(source, (list, tuple, range)):
        return Loader(source, batch_size=None, collate_fn=unchanged)
    raise UsageError(
        f"Batches cannot be taken from a {type(source).__name__}, since there is no way back to a position "
        "in it. Pass a Loader, a torch DataLoader or a list of batches. Wrap a dataset or tensors as "
        "Loader(data, batch_size=...), and put tqdm, zip or enumerate outside the call. For a loader that is "
        "repeated without end, pass the loader itself and steps=."
    )


def slicing_notice(source: Any, loader: Loader, shares: int) -> str | None:
    """What to say if the ranks divide batches of a torch DataLoader, each of which would be one rank's under torch."""
    if shares == 1 or not isinstance(source, DataLoader) or is_prepared(source) or loader.sharded:
        return None
    size = loader.batch_size
    if size is None:
        return (
            f"This DataLoader has no DistributedSampler, so each batch is a global batch, divided among {shares} ranks."
        )
    if size != getattr(source.batch_sampler, "batch_size", None):  # A DistributedSampler has multiplied it.
        return None
    each = f"{size // shares}" + (f" or {size // shares + 1}" if size % shares else "")
    return (
        f"This DataLoader has no DistributedSampler, so its batch size is the global batch: {size} samples a step, "
        f"{each} per rank. For {size} per rank, give it a DistributedSampler, or a batch size of {size * shares}."
    )


def _from_torch(source: DataLoader[Any], training: bool) -> Loader:
    prepared = is_prepared(source)
    for method in () if prepared else ("__iter__", "_get_iterator"):
        if getattr(type(source), method, None) is not getattr(DataLoader, method, None):
            raise UsageError(
                f"{type(source).__name__} overrides {method}, so rebuilding it from its settings would leave "
                "out what that does. Pass Loader(its.dataset, ...), with the extra work in collate_fn "
                "or in the training loop."
            )
    settings = {name: getattr(source, name) for name in _SETTINGS}
    may_pad = prepared and training
    known = _rebuilt.get(source, {}).get(may_pad)
    # torch lets most settings be changed between passes.
    if known is not None and known[0] == settings:
        return known[1]
    # To torch, a tuple of tensors holds samples rather than columns.
    dataset: Any = source.dataset
    samples = list(dataset) if type(dataset) is tuple else dataset
    if prepared:
        loader = Loader(samples, **order_of(source, training=training), **settings)
    elif isinstance(source.dataset, IterableDataset):
        loader = Loader(source.dataset, source.batch_size, drop_last=source.drop_last, sharded=True, **settings)
        loader.per_process = True
    elif source.batch_sampler is not None:
        loader = Loader(samples, batch_sampler=source.batch_sampler, **settings)
    else:
        loader = Loader(source.dataset, None, sampler=source.sampler, **settings)
    _rebuilt.setdefault(source, {})[may_pad] = settings, loader
    return loader
