"""What an update needs to know about the DDP or FSDP2 wrapping of its model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steadyloop.distributed.buckets import synchronize_gradients
from steadyloop.distributed.parallel import sharded_modules, weight_of


class Replicas:
    """The parallel parts of one model or several. With none, every method is the identity."""

    def __init__(self, models: list[nn.Module]) -> None:
        layers = (x for model in models for x in model.modules())
        self.ddp = list(dict.fromkeys(x for x in layers if isinstance(x, DistributedDataParallel)))
        self.sharded = [x for model in models for x in sharded_modules(model)]
        self._group = self.ddp[0].process_group if self.ddp else None
        self.count = dist.get_world_size(self._group) if self.ddp or self.sharded else 1
        self._weight = next(filter(None, map(weight_of, [*self.ddp, *self.sharded])), None)

    @property
    def stand_in(self) -> bool:
        """Whether this rank's batch only stands in for an empty slice."""
        return self._weight is not None and self._weight.value == 0

    def own_weighting(self) -> contextlib.AbstractContextManager[None]:
        """Keep a run from weighting the gradients a second time."""
        return self._weight.suspended() if self._weight else contextlib.nullcontext()

    @contextlib.contextmanager
    def unsynchronized(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ddp in self.ddp:
                stack.enter_context(ddp.no_sync())
            for module in self.sharded:
                module.set_requires_gradient_sync(False, recurse=False)
                stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            yield

    @contextlib.contextmanager
    def silent(self) -> Iterator[None]:
        """Keep DDP from sending anything in a pass, and the run from weighting it. All ranks must enter."""
        for ddp in self.ddp:
            ddp.reducer._rebuild_buckets()  # If that is still to come, it waits for a rank that may make no pass.
        self.forget_failed_pass()
        with self.own_weighting(), self.unsynchronized():
            yield

    def synchronize(self) -> None:
        for ddp in self.ddp:
            synchronize_gradients(ddp)

    def forget_failed_pass(self) -> None:
        for ddp in self.ddp:  # It has sent its buffers already, and the other ranks will not do so again.
            ddp.require_forward_param_sync = False

    def reduce(self, values: list[Any], device: torch.device, largest: bool = False) -> torch.Tensor:
        """The sums, or the largest, of these numbers over the ranks. They stay on the device."""
        # full() rather than tensor(), which would wait for a copy to the device.
        numbers = [x if isinstance(x, torch.Tensor) else torch.full((), x, device=device) for x in values]
        stacked = torch.stack([x.to(device, torch.float64).reshape(()) for x in numbers])
        dist.all_reduce(stacked, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self._group)
        return stacked
