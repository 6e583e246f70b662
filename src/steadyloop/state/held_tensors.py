"""Restore gradients and optimizers into the tensors that a CUDA graph or the script may hold on to.

That is right only for a tensor that training has kept and changed in place. One that it has replaced must stay as it
is, such as the `base` in `group["lr"] = base * factor`. So each checkpoint lists the kept ones.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from steadyloop.checkpoint.optimizers import parameters_of


class Slot(NamedTuple):
    tensor: torch.Tensor
    put: Callable[[torch.Tensor], None]


def slots_of(optimizers: Mapping[str, Optimizer], parameters: Mapping[str, torch.Tensor]) -> dict[str, Slot]:
    """By a key that is the same at the next start."""
    slots = {
        key: Slot(x.grad, functools.partial(setattr, x, "grad")) for key, x in parameters.items() if x.grad is not None
    }
    for label, optimizer in optimizers.items():
        states = (optimizer.state.get(x, {}) for x in parameters_of(optimizer))
        for kind, holders in (("group", optimizer.param_groups), ("state", states)):
            for index, holder in enumerate(holders):
                for name, value in holder.items() if isinstance(holder, dict) else ():
                    if isinstance(value, torch.Tensor):
                        slots[f"{label}@{kind}/{index}/{name}"] = Slot(
                            value, functools.partial(holder.__setitem__, name)
                        )
    return slots


class HeldTensors:
    """Remembers which tensor was in each slot when the current outermost loop opened."""

    def __init__(self, slots: Callable[[], dict[str, Slot]]) -> None:
        self._slots = slots
        self._at_open: dict[str, Callable[[], Any]] = {}
        self._replacements: dict[str, Callable[[], Any]] = {}  # A resume skips the loops that made these.

    def begin_stage(self) -> None:
        now = {key: slot.tensor for key, slot in self._slots().items()}
        self._replacements = {key: found for key, found in self._replacements.items() if found() is now.get(key)}
        self._at_open = {key: _reference(key, x) for key, x in now.items() if key not in self._replacements}

    def end_stage(self) -> None:
        self._replacements = {
            key: _reference(key, slot.tensor)
            for key, slot in self._slots().items()
            if key in self._replacements or (key in self._at_open and self._at_open[key]() is not slot.tensor)
        }

    def kept(self) -> list[str]:
        slots = self._slots() if self._at_open else {}
        return [key for key, found in self._at_open.items() if key in slots and found() is slots[key].tensor]

    @contextlib.contextmanager
    def refilling(self, kept: Iterable[str]) -> Iterator[None]:
        """The block loads new tensors. Their values then move into the kept ones, which go back in their slots."""
        held = {key: tensor for key in kept if key in self._at_open and (tensor := self._at_open[key]()) is not None}
        yield
        for key, (loaded, put) in self._slots().items() if held else ():
            tensor = held.get(key)
            if (
                tensor is not None
                and _kind(tensor) == _kind(loaded)
                and not (tensor.is_sparse or tensor.is_inference())
            ):
                tensor.detach().copy_(loaded)
                put(tensor)


def _reference(key: str, tensor: torch.Tensor) -> Callable[[], Any]:
    """Weak, so as to keep no memory alive. But a replay takes a rate out of its slot before it is restored.

    A gradient that was kept alive would pass for one that the script reads.
    """
    return weakref.ref(tensor) if tensor.numel() > 1 or "@" not in key else lambda: tensor


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.dtype, tensor.layout
