"""Know what torchmetrics' objects accumulate, which is each rank's own and in no state dict.

torchmetrics is never imported here: none of its objects exists unless the script has imported it.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from steadyloop.checkpoint.modules import fitting
from steadyloop.distributed.wrappers import plain_modules

HOW_TO_LOG = (
    "For this batch's value, log metric(preds, target). For the epoch's, log metric.compute() after its batches, "
    "then call metric.reset(), and pass the metric to run.track."
)
# What changes with an update besides the declared states: counts, a collection's groups, MinMaxMetric's extremes.
_BOOKKEEPING = ("_update_count", "_num_vals_seen", "_groups", "_groups_checked", "_state_is_copy", "min_val", "max_val")


def _is(value: object, *classes: str) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and issubclass(type(value), tuple(getattr(library, name, ()) for name in classes))


def is_metric(value: object) -> bool:
    return _is(value, "Metric", "MetricCollection", "MetricTracker")


def is_collection(value: object) -> bool:
    return _is(value, "MetricCollection")


def _metrics_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    if "torchmetrics" in sys.modules:
        yield from ((name, layer) for name, layer in plain_modules(module) if is_metric(layer))


def metric_states(module: nn.Module) -> dict[str, Any]:
    """What each metric within a module has accumulated, by its plain name. Tensors may be the live ones."""
    return {
        name: {
            "states": {key: _pack(getattr(metric, key)) for key in vars(metric).get("_defaults", ())},
            "bookkeeping": {key: vars(metric)[key] for key in _BOOKKEEPING if key in vars(metric)},
        }
        for name, metric in _metrics_in(module)
    }


@fitting("the metrics")
def restore_metrics(module: nn.Module, saved: Mapping[str, Any]) -> list[str]:
    """Put `metric_states` back, and return the metrics for which it has nothing that fits."""
    left = []
    for name, metric in _metrics_in(module):
        if name not in saved or set(saved[name]["states"]) != set(vars(metric).get("_defaults", ())):
            left.append(name)
            continue
        # A tracker gains a metric with each epoch, also with those that a resume skips. The walk finds the new ones.
        while _is(metric, "MetricTracker") and f"{name}.{len(metric)}".lstrip(".") in saved:
            metric.increment()
        for key, state in saved[name]["states"].items():
            setattr(metric, key, _unpack(state))
        vars(metric).update({key: value for key, value in saved[name]["bookkeeping"].items() if key in _BOOKKEEPING})
        vars(metric)["_computed"] = None
    return left


def _is_batches(state: Any) -> bool:
    return isinstance(state, list) and all(isinstance(item, torch.Tensor) and item.ndim for item in state)


def _pack(state: Any) -> Any:
    """A list gains a tensor with each batch. Joined, it takes one entry of a checkpoint instead of thousands."""
    if isinstance(state, torch.Tensor):
        return state.detach()
    if not _is_batches(state):
        return state
    runs = [list(run) for _, run in itertools.groupby(state, lambda x: (x.dtype, x.device, x.shape[1:]))]
    return {"joined": [torch.cat(run).detach() for run in runs], "lengths": [list(map(len, run)) for run in runs]}


def _unpack(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return [x for joined, lengths in zip(state["joined"], state["lengths"], strict=True) for x in joined.split(lengths)]


def empty_metrics(module: nn.Module) -> None:
    """Drop the samples, but leave each list its items: the ranks must agree on their count and type to gather."""
    metrics = [metric for _, metric in _metrics_in(module) if _is(metric, "Metric")]
    states = [(metric, key, getattr(metric, key)) for metric in metrics for key in metric._defaults]
    hollow = [(metric, key, [item[:0] for item in state]) for metric, key, state in states if _is_batches(state)]
    for metric in metrics:
        metric.reset()
    for metric, key, state in hollow:
        setattr(metric, key, state)


@fitting("the metrics")
def merge_metrics(module: nn.Module, saved: Mapping[str, Any], *, alone: bool) -> list[str]:
    """Add another rank's `metric_states`, and return the metrics whose states have no rule for that.

    `alone` says that no other rank remains.
    """
    left = []
    for name, metric in _metrics_in(module):
        if name not in saved or not saved[name]["bookkeeping"].get("_update_count"):
            continue
        merged = {key: _merged(metric, key, _unpack(state), alone) for key, state in saved[name]["states"].items()}
        if any(state is None for state in merged.values()):
            left.append(name)
            continue
        for key, state in merged.items():
            setattr(metric, key, state)
        metric._update_count = max(metric._update_count, saved[name]["bookkeeping"]["_update_count"])
    return left


def _merged(metric: Any, key: str, theirs: Any, alone: bool) -> Any:
    ours, reduce = getattr(metric, key, None), metric._reductions.get(key)
    is_joined = getattr(reduce, "__name__", None) == "dim_zero_cat"
    if isinstance(ours, list) and isinstance(theirs, list):
        # Any other list is gathered item by item, so it must not outgrow those of the other ranks.
        return ours + theirs if is_joined or alone else None
    if reduce is None or not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return None
    pair = [ours, theirs.to(ours.device)]
    if is_joined:
        return reduce(pair)
    return reduce(torch.stack(pair)) if ours.shape == theirs.shape else None


def update_count(metric: nn.Module) -> int:
    """The most updates that any of its parts has had since its last reset."""
    return max((int(vars(part).get("_update_count", 0)) for _, part in _metrics_in(metric)), default=0)


@contextlib.contextmanager
def pooling(metric: nn.Module, over_ranks: bool) -> Iterator[None]:
    """Decide whether `compute` gathers the states of all ranks, whatever the metric was built to do."""
    before = [(part, part._to_sync) for _, part in _metrics_in(metric) if _is(part, "Metric")]
    try:
        for part, _ in before:
            part._to_sync = over_ranks
        yield
    finally:
        for part, setting in before:
            part._to_sync = setting
