"""Give DDP's gradient buckets the same layout after a resume as in the unbroken run.

DDP sends the gradients of its first synchronized backward pass in one bucket. Then it regroups them, once, in the
order in which they arrived on rank 0, so that communication overlaps with the rest of later passes. From three
ranks on, the layout decides the order of summation, and so the last bits. That makes the order part of a run's state.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_recorders: weakref.WeakKeyDictionary[DistributedDataParallel, _Recorder] = weakref.WeakKeyDictionary()


class Position(Protocol):
    """Where the script is, as the run's cursor knows it."""

    step: int

    @property
    def in_loop(self) -> bool: ...

    @property
    def segment(self) -> tuple[int, ...]: ...


class SavedOrder(TypedDict):
    order: list[int]  # indices among the trainable parameters, as their gradients arrived
    # A resume runs the lines outside loops again. If the first pass was in those, this is the next outermost loop.
    after: int | None


def bucket_rule(record: Mapping[str, Any] | None) -> dict[str, str]:
    """What a start notes in run.json. It tells the run's kind if that is killed before its first checkpoint."""
    is_older = record and record["starts"] and record["starts"][-1].get("ddp_buckets") != "by use"
    return {"ddp_buckets": "by definition" if is_older else "by use"}


class BucketOrders:
    """Records the order that each DDP wrapper of a run has learned, and teaches it to that wrapper after a resume.

    `start` is this start's entry in run.json, and `extras` are those of its checkpoint, if it has one. A run from
    before orders were saved has its buckets in the order in which the parameters are defined, and keeps them so.
    """

    def __init__(self, start: Mapping[str, Any], extras: Mapping[str, Any] | None, position: Position) -> None:
        saved = extras.get("buckets") if extras else {} if start["ddp_buckets"] == "by use" else None
        self._orders: dict[str, SavedOrder] | None = None if saved is None else dict(saved)
        self._outside = {key for key, order in (saved or {}).items() if order["outside"]}
        self._position = position
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._keys: weakref.WeakKeyDictionary[DistributedDataParallel, str] = weakref.WeakKeyDictionary()
        self._counts: Counter[str] = Counter()  # of the models with each architecture that were wrapped in one place
        self._counted_at: object = None

    def state_dict(self) -> dict[str, Any] | None:
        if self._orders is None:
            return None
        outside = {key for ddp, key in self._keys.items() if _has_gradients_outside(ddp)}
        return {key: {**order, "outside": key in outside} for key, order in self._orders.items()}

    def adopt_if_new(self, ddp: DistributedDataParallel) -> None:
        """Take on a wrapper that the script has built by itself, as an outermost loop is about to open."""
        if ddp not in self._keys:
            self.adopt(ddp)

    def adopt(self, ddp: DistributedDataParallel) -> None:
        """Take on a wrapper that has just been built. All ranks must call this."""
        if recorder := _recorders.pop(ddp, None):
            recorder.close()
        self._keys.pop(ddp, None)
        if ddp.find_unused_parameters or ddp.static_graph:  # The first never regroups, and the second allows no probe.
            return
        # The last two feed DDP's reducer by other hooks than ours, or not at all.
        if self._orders is None or ddp.mixed_precision is not None or getattr(ddp, "_use_python_reducer", False):
            _teach(ddp, [])
            return
        key = self._keys[ddp] = self._key(ddp.module)
        if (saved := self._orders.get(key)) and (saved["after"] is None or self._position.in_loop):
            _teach(ddp, saved["order"])  # Now, before the script registers a communication hook that would see it.
        else:
            _recorders[ddp] = _Recorder(ddp, functools.partial(self._learned, key))

    def catch_up(self, stage: int) -> None:
        """As an outermost loop opens, make up for first passes above it that the script has left out this time."""
        for ddp, key in list(self._keys.items()):
            saved, recorder = (self._orders or {}).get(key), _recorders.get(ddp)
            if saved and recorder and recorder.is_open and (saved["after"] or 0) <= stage:
                recorder.close()
                _teach(ddp, saved["order"])

    def place_gradients(self) -> None:
        """After a restore, keep out of the buckets the gradients that were out of them. All ranks must call this.

        Regrouping would move them in, and DDP rounds their mean differently there.
        """
        for ddp, key in self._keys.items():
            if key in self._outside:
                ddp.reducer._rebuild_buckets()
                for parameter in trainable_parameters(ddp):
                    parameter.grad = None if parameter.grad is None else parameter.grad.clone()

    def _learned(self, key: str, order: list[int]) -> None:
        assert self._orders is not None
        after = None if self._position.in_loop else self._position.segment[0]
        self._orders[key] = SavedOrder(order=order, after=after)

    def _key(self, model: nn.Module) -> str:
        """Names a model and what is trainable in it alike at every start, although a resume skips epochs."""
        parameters = dict(model.named_parameters())
        if model not in self._names:
            if (place := (self._position.segment, self._position.step)) != self._counted_at:
                self._counts, self._counted_at = Counter(), place
            architecture = _digest(*parameters)
            self._counts[architecture] += 1
            # Without the epoch's number, so that a model which every epoch builds anew needs one entry.
            segment = self._position.segment
            self._names[model] = _digest(architecture, self._counts[architecture], segment[0], len(segment))
        return _digest(self._names[model], *(name for name, x in parameters.items() if x.requires_grad))


def _digest(*parts: str | int) -> str:
    """Checkpoints hold these, so what goes in is part of their format."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class _Recorder:
    """Notes the order in which gradients arrive, until DDP has seen a whole pass. It then calls `done` with that."""

    def __init__(self, ddp: DistributedDataParallel, done: Callable[[list[int]], None]) -> None:
        self.order: dict[int, None] = {}
        self._ddp, self._done = weakref.ref(ddp), done
        named = [(name, x) for name, x in ddp.module.named_parameters() if x.requires_grad]
        with torch.enable_grad():
            self._hooks = [
                torch.autograd.graph.get_gradient_edge(x).node.register_prehook(functools.partial(self._arrived, index))
                for index, (name, x) in enumerate(named)
                if name not in ddp.parameters_to_ignore
            ]

    @property
    def is_open(self) -> bool:
        return bool(self._hooks)

    def _arrived(self, index: int, *_: Any) -> None:
        self.order.pop(index, None)
        self.order[index] = None
        # DDP times each gradient that it sends, and this one is yet to reach it. It has not seen those of a pass under
        # no_sync, or of the unwrapped model.
        ddp = self._ddp()
        if ddp and len(self.order) == len(self._hooks) and ddp.reducer.get_backward_stats().count(0) <= 1:
            self.close()
            self._done(list(self.order))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _has_gradients_outside(ddp: DistributedDataParallel) -> bool:
    """Whether gradients that would be views of the buckets are not yet, as after `zero_grad` and `no_sync`."""
    gradients = (x.grad for x in trainable_parameters(ddp) if x.grad is not None and not x.grad.is_sparse)
    return ddp.gradient_as_bucket_view and all(gradient._base is None for gradient in gradients)


class _Probe(nn.Module):
    """Stands in for a model. Its gradients arrive in the given order, and the rest from last to first."""

    def __init__(self, model: nn.Module, order: Sequence[int], only_used: bool) -> None:
        super().__init__()
        self.model, self.order, self.only_used = model, order, only_used

    def forward(self, *_: Any) -> Any:
        tables = (nn.Embedding, nn.EmbeddingBag)
        sparse = {id(layer.weight) for layer in self.modules() if isinstance(layer, tables) and layer.sparse}
        rest = dict(enumerate(trainable_parameters(self)))
        ordered = [rest.pop(index) for index in self.order if index in rest]
        return sum(
            (torch.embedding(x, x.new_zeros(1, dtype=torch.long), sparse=True) if id(x) in sparse else x).sum().real
            for x in [*rest.values(), *reversed(ordered)]  # Autograd goes through the terms from last to first.
            if not (self.only_used and x.grad is None)
        )


def synchronize_gradients(ddp: DistributedDataParallel, order: Sequence[int] | None = None) -> None:
    """Average the gradients that there are, by a backward pass that has no data and adds nothing."""
    if order is None:  # If DDP learns from this pass, it should learn the order of the real ones under no_sync.
        order = list(_recorders[ddp].order) if ddp in _recorders else []
    model = ddp.module
    ddp.module = _Probe(model, order, only_used=ddp.find_unused_parameters)
    try:
        with torch.enable_grad():
            (ddp(0) * 0).backward()
    finally:
        ddp.module = model


def _teach(ddp: DistributedDataParallel, order: Sequence[int]) -> None:
    """Put DDP's first pass behind it, with the gradients arriving in this order."""
    gradients = [(parameter, parameter.grad) for parameter in ddp.parameters()]
    if ddp.gradient_as_bucket_view:  # They lie in the bucket, which the pass overwrites.
        gradients = [(parameter, None if gradient is None else gradient.clone()) for parameter, gradient in gradients]
    ddp.zero_grad()
    synchronize_gradients(ddp, order)
    for parameter, gradient in gradients:
        parameter.grad = gradient
