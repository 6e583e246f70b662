"""Keep the gradients that no optimizer has used yet, so that hand-written accumulation survives a resume."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from steadyloop.checkpoint.modules import fitting
from steadyloop.checkpoint.optimizers import parameters_of
from steadyloop.checkpoint.shards import from_pieces, layout_like, local
from steadyloop.distributed.group import Group
from steadyloop.errors import CheckpointError, DamagedCheckpointError, ResumeError
from steadyloop.folder.checkpoints import SavedCheckpoint

GRADIENTS = "@gradients"


class StepWatcher:
    """Knows whether an optimizer's gradients are spent: it stepped in the last iteration, after the backward pass."""

    def __init__(self, optimizer: Optimizer, current_step: Callable[[], int]) -> None:
        self.optimizer = optimizer
        self._current_step = current_step
        self._seen: tuple[int, weakref.ref[torch.Tensor] | None, int] | None = None
        self._probe: torch.Tensor | None = None
        self._hook = optimizer.register_step_post_hook(self._stepped)

    def _first_gradient(self) -> torch.Tensor | None:
        if self._probe is None or not self._probe.requires_grad:
            groups = self.optimizer.param_groups
            self._probe = next((x for group in groups for x in group["params"] if x.requires_grad), None)
        return None if self._probe is None else self._probe.grad

    def _stepped(self, *_: Any) -> None:
        # One gradient stands for all: enough to notice a loop that steps first and then calls backward.
        gradient, step = self._first_gradient(), self._current_step()
        self._seen = (step, None, 0) if gradient is None else (step, weakref.ref(gradient), gradient._version)

    @property
    def stepped_at(self) -> int | None:
        return self._seen and self._seen[0]

    def is_spent(self, zeroed_too: bool) -> bool:
        """With `zeroed_too`, also if they were zeroed in place since. Finding that out waits for the device."""
        if self._seen is None:
            return False
        step, reference, version = self._seen
        gradient = self._first_gradient()
        unchanged = gradient is None or (reference is not None and reference() is gradient)
        if gradient is not None and unchanged and gradient._version != version:
            unchanged = zeroed_too and not gradient.is_sparse and not local(gradient).any()
        return step >= self._current_step() - 1 and unchanged

    def close(self) -> None:
        self._hook.remove()


def spent_parameters(watchers: Iterable[StepWatcher], *, zeroed_too: bool) -> dict[int, torch.Tensor]:
    """The parameters whose gradients have been used, by id."""
    spent: dict[int, torch.Tensor] = {}
    pending: set[int] = set()
    for watcher in watchers:
        if found := {id(x): x for x in parameters_of(watcher.optimizer) if x.grad is not None}:
            (spent if watcher.is_spent(zeroed_too) else pending).update(found)
    return {key: parameter for key, parameter in spent.items() if key not in pending}


def capture_gradients(parameters: Mapping[str, torch.Tensor], spent: Container[int]) -> dict[str, Any]:
    """Each gradient by its parameter's key, or None for a `spent` one.

    Spent gradients are listed because an optimizer treats a zero gradient and a missing one differently.
    """
    return {
        key: None if id(parameter) in spent else parameter.grad.detach()
        for key, parameter in parameters.items()
        if parameter.grad is not None and not (id(parameter) in spent and parameter.grad.is_sparse)
    }


def restore_gradients(parameters: Mapping[str, torch.Tensor], saved: SavedCheckpoint, group: Group) -> list[str]:
    """Returns the keys of the spent gradients, which are zeros now."""
    gradients = saved.read(GRADIENTS, group.rank, layout_like(dict(parameters)))
    try:
        with fitting("the tracked parameters"):
            _assign(parameters, gradients := gradients | _mean_of_ranks(parameters, saved, group))
        return [key for key in parameters if key in gradients and gradients[key] is None]
    except DamagedCheckpointError:
        raise
    except CheckpointError as error:
        raise ResumeError(
            f"Cannot resume with the gradients in {saved.path}: {error}. Restore it from a backup."
        ) from error


def _mean_of_ranks(parameters: Mapping[str, torch.Tensor], saved: SavedCheckpoint, group: Group) -> dict[str, Any]:
    """Under no_sync each rank had its own. Another number of them go on with the mean, which DDP would have taken."""
    if (count := saved.meta["world_size"]) == group.world_size:
        return {}
    sums: dict[str, torch.Tensor] = {}
    for part in saved.ranks_of(GRADIENTS):
        for key, gradient in saved.files.read(part).items():
            # Neither spent, nor a piece of one that is reduced already. `_assign` refuses another shape.
            if isinstance(gradient, torch.Tensor) and key in parameters and gradient.shape == parameters[key].shape:
                sums[key] = sums[key] + gradient if key in sums else gradient
    return dict(from_pieces({key: total / count for key, total in sums.items()}, layout=layout_like(dict(parameters))))


def _assign(parameters: Mapping[str, torch.Tensor], gradients: Mapping[str, Any]) -> None:
    for key, parameter in parameters.items():
        if key not in gradients:
            parameter.grad = None
        elif gradients[key] is None:
            parameter.grad = torch.zeros_like(parameter, requires_grad=False)
        elif gradients[key].shape != parameter.shape:
            raise ValueError(f"that of {key} has another shape")
        else:
            parameter.grad = gradients[key].to(parameter.device, parameter.dtype)
