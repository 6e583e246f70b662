"""Decide whether state that differs between the ranks could go on with another number of them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.inner import is_foreign, is_stepped
from steadyloop.checkpoint.modules import NORM_STATISTICS, module_of
from steadyloop.checkpoint.objects import all_members, members_of
from steadyloop.checkpoint.optimizers import parameters_of
from steadyloop.distributed.wrappers import plain_modules
from steadyloop.errors import ResumeError
from steadyloop.folder.checkpoints import SavedCheckpoint
from steadyloop.metrics.torch_metrics import is_metric
from steadyloop.optim.ema import EMA
from steadyloop.randomness import GENERATORS
from steadyloop.state.module_extras import plain_buffers

DOCUMENT = ""  # in place of a block's key: the state's structure and its plain values


def is_trained(value: Any) -> bool:
    """Whether it is a model or an optimizer, whose state only training can make again."""
    return any(
        module_of(x) is not None
        or isinstance(x, (Optimizer, EMA))
        or (isinstance(x, torch.Tensor) and x.requires_grad)
        or (is_stepped(x) and is_foreign(x) and hasattr(x, "zero_grad") and not isinstance(x, LRScheduler))
        for x in members_of("", value).values()
    )


def is_dropped(value: Any, saved: SavedCheckpoint, name: str) -> bool:
    """Whether the ranks' states of an object of the script's own differ. They may be mere counts, so it is allowed."""
    is_plain = isinstance(value, (np.ndarray, Attributes)) or type(value) is torch.Tensor
    is_scripts = is_plain or (is_foreign(value) and not isinstance(value, GENERATORS))
    return is_scripts and not is_trained(value) and len(set(map(saved.files.digest, saved.ranks_of(name)))) > 1


def require_movable(meta: Mapping[str, Any], world_size: int) -> None:
    if (bound := meta.get("per_rank")) and world_size != meta["world_size"]:
        raise ResumeError(
            f"Cannot resume with {world_size} processes: each of the {meta['world_size']} that saved the checkpoint "
            f"had its own {_describe(bound)}, which cannot be shared out anew. Start it with {meta['world_size']} "
            "processes. Or begin a new run, and fill its objects from read_run(folder).load(rank=...)."
        )


def _describe(bound: Mapping[str, str]) -> str:
    return ", ".join(f"{name}.{key}" if key not in (DOCUMENT, "value") else name for name, key in bound.items())


class Movable:
    """Knows the DDP wrappers of this process. The script may have made them itself, and track what they wrap."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._searched_for: set[tuple[int, str]] = set()

    def first_bound(self, objects: Mapping[str, Any], name: str, differing: Sequence[str]) -> str | None:
        """The first of an object's `differing` entries that ties it to its rank.

        An average or another copy of a model never does: many scripts update it on rank 0 alone.
        """
        if not is_trained(value := objects[name]) or isinstance(value, EMA):
            return None
        if (module := module_of(value)) is None:
            return next(iter(differing), None)
        if _is_copy(module, objects):
            return None
        metrics = tuple(f"{name}.".lstrip(".") for name, x in plain_modules(module) if is_metric(x))
        # Every rank estimates the same statistics, so those of any will do.
        keys = [key for key in differing if not key.endswith(NORM_STATISTICS) and not key.startswith(metrics)]
        if metrics or set(differing) != {DOCUMENT}:  # The blocks' shapes are in the document too.
            keys = [key for key in keys if key != DOCUMENT]
        if not self._searched_for.issuperset(asked := {(id(value), key) for key in keys}):
            self._searched_for |= asked
            self._wrappers |= {x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel)}
        broadcast = self._broadcast(module) if keys else set()
        return next((key for key in keys if key not in broadcast), None)

    def _broadcast(self, module: nn.Module) -> set[str]:
        """The buffers that DDP overwrites with rank 0's."""
        sent = {
            id(buffer)
            for ddp in self._wrappers
            if "module" in vars(ddp).get("_modules", ()) and ddp.broadcast_buffers
            for key, buffer in ddp.module.named_buffers()
            if key not in ddp.parameters_to_ignore
        }
        return {key for key, buffer in plain_buffers(module).items() if id(buffer) in sent}


def _is_copy(module: nn.Module, objects: Mapping[str, Any]) -> bool:
    """Whether it has parameters, and the tracked optimizers train others."""
    members = all_members(objects).values()
    trained = {id(parameter) for x in members if isinstance(x, Optimizer) for parameter in parameters_of(x)}
    own = list(module.parameters())
    return bool(own) and (trained.isdisjoint(map(id, own)) if trained else not any(x.requires_grad for x in own))
