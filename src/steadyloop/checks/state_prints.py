"""Fingerprint what a run's results depend on: the tracked objects, `run.state`, and untracked objects that change."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.fingerprints import Fingerprint, Taken
from steadyloop.checkpoint.modules import module_of
from steadyloop.checkpoint.objects import all_members, state_of
from steadyloop.checkpoint.optimizers import local_optimizer, parameters_of
from steadyloop.data.cycle import Cycle
from steadyloop.optim.ema import EMA
from steadyloop.optim.stepper import Stepper
from steadyloop.randomness import GENERATORS

# Marks in front of a name. Under LOOSE plain numbers decide nothing, and under NOTED nothing does: they may be timings.
LOOSE, NOTED, UNTRACKED, FROZEN = "?", "*", "~", "!"
_SLOW_SECONDS = 0.05
_STRICT = (nn.Module, Optimizer, LRScheduler, EMA, torch.Tensor, np.ndarray, Cycle, *GENERATORS)


def essentials(value: Any) -> Any:
    """The part of an object's state that can be read without waiting for a device."""
    if (module := module_of(value)) is not None:
        buffers = [
            x
            for layer in module.modules()
            for name, x in layer._buffers.items()
            if name not in getattr(layer, "_non_persistent_buffers_set", ())
        ]
        # The frozen part of a `trainable` has a fingerprint of its own, which is taken once.
        return [[x for x in module.parameters() if x.requires_grad or module is value], buffers]
    if isinstance(value, Optimizer):
        state = local_optimizer(value).state
        return {"lr": [x.get("lr") for x in value.param_groups], "state": [state.get(x) for x in parameters_of(value)]}
    if isinstance(value, Attributes):
        return value.sample()
    if isinstance(value, Cycle):
        return {"position": value.position}
    if isinstance(value, (Stepper, torch.amp.GradScaler)):
        return None  # Reading a loss scale waits. A wrong one shows in the weights.
    if isinstance(value, random.Random):
        return np.array(value.getstate()[1])
    state = state_of(value)
    if isinstance(value, LRScheduler):  # `verbose` and the like come and go with torch's versions.
        return {key: state.get(key) for key in ("last_epoch", "best", "num_bad_epochs")} | {"lr": state.get("_last_lr")}
    return state


class StatePrints:
    """`alone` says that this is a job of one process, in which a state dict cannot be a collective."""

    def __init__(self, rank: int, alone: bool) -> None:
        self._rank, self._alone = rank, alone
        self._slow: set[str] = set()

    def take(
        self, tracked: Mapping[str, Any], state: Mapping[Any, Any], untracked: Mapping[str, Any], *, whole: bool
    ) -> dict[str, Taken]:
        """The `untracked` objects have their marks already."""
        objects = dict(untracked)
        for label, member in all_members(tracked).items():
            # Checkpoints of format 1 hold rank 0's copy alone. What goes wrong on another rank soon shows in that.
            if self._rank == 0 or not (module_of(member) is not None or isinstance(member, (Optimizer, EMA))):
                is_strict = module_of(member) is not None or isinstance(member, _STRICT)
                objects[label if is_strict else LOOSE + label] = member
        taken = {}
        for name, value in (objects | ({f"{NOTED}run.state": state} if state else {})).items():
            if name not in self._slow:
                began = time.perf_counter()
                with contextlib.suppress(Exception):  # The next save reports a state dict that fails.
                    found = state if value is state else essentials(value)
                    if name.startswith(LOOSE) and self._alone and time.perf_counter() - began > _SLOW_SECONDS:
                        self._slow.add(name)  # It copies a replay buffer, say.
                    taken[name] = Taken(type(value).__name__, found, whole=whole)
        return taken


def read_all(taken: Mapping[str, Taken]) -> dict[str, Fingerprint]:
    """A tensor of a kind that cannot be read is no reason to end a run."""
    prints = {}
    for name, pending in taken.items():
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            prints[name] = pending.read()
    return prints
