"""Save what an `Accelerator` knows beyond the objects that it has prepared. Accelerate is never imported here."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from steadyloop.checkpoint.objects import Bundle
from steadyloop.checkpoint.optimizers import parameters_of
from steadyloop.distributed import ranks
from steadyloop.distributed.buckets import BucketOrders, synchronize_gradients, trainable_parameters
from steadyloop.distributed.parallel import weight_of
from steadyloop.errors import UsageError
from steadyloop.state.registry import Registry


class Accumulation:
    """The place within a group of accumulated batches."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator
        self._replicas: list[DistributedDataParallel] = []
        self._seen: list[Any] = []

    def find_replicas(self, buckets: BucketOrders) -> None:
        """The accelerator lists its models, but not the DDP wrappers that it has put around them."""
        seen, self._seen = self._seen, list(self.accelerator._models)
        self._replicas = [ddp for ddp in self._replicas if ddp.module in self._seen]  # `free_memory` drops models.
        models = [model for model in self._seen if model not in seen]
        wrappers = _instances(DistributedDataParallel) if models and ranks.world_size() > 1 else []
        for ddp in [x for model in models for x in wrappers if getattr(x, "module", None) is model]:
            self._replicas.append(ddp)
            if weight_of(ddp) is None:  # Else `run.parallel` has built it.
                buckets.adopt(ddp)

    def state_dict(self) -> dict[str, Any]:
        accelerator = self.accelerator
        return {
            "step": accelerator.step,
            # All accelerators of a process share this flag, so before the first batch it is another's.
            "sync_gradients": accelerator.sync_gradients or not accelerator.step,
            "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
            # After a pass under no_sync, DDP does not send rank 0's buffers to the others.
            "keeps_buffers": [not ddp.require_forward_param_sync for ddp in self._replicas],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in ("step", "sync_gradients", "gradient_accumulation_steps"):
            setattr(self.accelerator, name, state[name])
        for ddp, keeps in zip(self._replicas, state["keeps_buffers"], strict=False):
            ddp.require_forward_param_sync = not keeps
            if ddp.find_unused_parameters and not state["sync_gradients"]:
                _recall_used(ddp)


def _recall_used(ddp: DistributedDataParallel) -> None:
    """DDP averages only the gradients that it has seen arrive. Show it the restored ones, before its next pass."""

    def show(*_: Any) -> None:
        hook.remove()
        if any(parameter.grad is not None for parameter in ddp.parameters()):
            with ddp.no_sync():
                synchronize_gradients(ddp)

    hook = ddp.register_forward_pre_hook(show)


class TrackedAccelerator(Bundle):
    """Stands for an `Accelerator` among the tracked objects."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self.accumulation = accelerator, Accumulation(accelerator)
        self._members = {"accumulation": self.accumulation}
        if accelerator.scaler is not None:
            self._members["scaler"] = accelerator.scaler

    @property
    def members(self) -> dict[str, Any]:
        return self._members


def _accelerator_class() -> Any:
    return getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ())


def trackable(value: Any) -> Any:
    return TrackedAccelerator(value) if isinstance(value, _accelerator_class()) else value


def adopt_accelerators(tracked: Registry, variables: Iterable[tuple[str, Any]]) -> None:
    """As an outermost loop opens, track each `Accelerator` that the run trains with."""
    kind = _accelerator_class()
    if not kind or not sys.modules["accelerate.state"].AcceleratorState._shared_state:
        return
    for accelerator in _untracked(kind, tracked, variables):
        names = (f"accelerator{number or ''}" for number in itertools.count())
        tracked.track(next(name for name in names if name not in tracked.objects), TrackedAccelerator(accelerator))
    for value in tracked.objects.values():
        if isinstance(value, TrackedAccelerator):
            _check(value.accelerator, tracked)
            value.accumulation.find_replicas(tracked.buckets)
    for label, member in tracked.members.items():
        if isinstance(member, sys.modules["accelerate.scheduler"].AcceleratedScheduler):
            tracked.settings.forget(label)  # Its settings are those of the scheduler within, which is tracked too.
            tracked.settings.ignore(label)


def _untracked(kind: type, tracked: Registry, variables: Iterable[tuple[str, Any]]) -> list[Any]:
    """Those that have prepared what is tracked, in a fixed order. Else the script's own that accumulate."""
    known = [x.accelerator for x in tracked.objects.values() if isinstance(x, TrackedAccelerator)]
    if known and tracked.optimized() <= {id(x) for accelerator in known for x in _parameters(accelerator)}:
        return []  # The search goes through all of the process's objects.
    places = {id(x): place for place, x in enumerate(tracked.parameters(tracked.members).values())}
    found, idle, in_script = {}, [], {id(value) for _, value in variables}
    for accelerator in [x for x in _instances(kind) if hasattr(x, "_models") and x not in known]:
        if held := [places[id(x)] for x in _parameters(accelerator) if id(x) in places]:
            found[min(held)] = accelerator
        elif not known and not _parameters(accelerator) and accelerator.gradient_accumulation_steps > 1:
            idle.append(accelerator)
    return [found[place] for place in sorted(found)] or [x for x in idle if id(x) in in_script]


def _check(accelerator: Any, tracked: Registry) -> None:
    processes = ranks.world_size()
    alone = [model for model in accelerator._models if trainable_parameters(model) and weight_of(model) is None]
    if accelerator.num_processes != processes and alone:
        raise UsageError(
            f"The run has {processes} processes, but its Accelerator counts {accelerator.num_processes}, so each rank "
            "would train a model of its own. Without GPUs, pass Accelerator(cpu=True)."
        )
    if (kind := accelerator.distributed_type.value) != "NO" and not kind.startswith("MULTI_"):
        tracked.warn(
            f"Accelerate is set up for {kind}, which may keep state that no checkpoint holds, so a resume may be "
            "wrong. Check it with steadyloop verify, or use DDP, or run.parallel(model, shard=True)."
        )


def _parameters(accelerator: Any) -> list[Any]:
    owners = [*(model.parameters() for model in accelerator._models), *map(parameters_of, accelerator._optimizers)]
    return [parameter for owner in owners for parameter in owner]


def _instances(kind: type) -> list[Any]:
    kinds = (kind, *kind.__subclasses__())
    return [x for x in gc.get_referrers(*kinds) if type(x) in kinds]  # An instance refers to its class.
