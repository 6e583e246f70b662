"""What SNOpt optimizes with: lists of optimizers and schedulers, the seminorm and a parameter count."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import MultiStepLR

from steadyloop import ode
from steadyloop.classic.failures import FailedTypeCheck, FailedValueCheck
from steadyloop.classic.old_pickles import OpensOldPickles
from steadyloop.errors import UsageError
from steadyloop.optim.several import Optimizers, Schedulers
from steadyloop.profiling import parameters


class OptimizerList(OpensOldPickles, Optimizers):
    """Step the optimizers `optims` together. A `Run` and a `Stepper` take it. Modern: `sl.Optimizers`."""

    def __init__(self, optims: Iterable[Optimizer]) -> None:
        optims = _checked(optims, Optimizer, "OptimizerList takes torch optimizers")
        try:
            super().__init__(optims)
        except UsageError as error:  # The original allowed these, such as a shared parameter, so scripts must go on.
            warnings.warn(str(error), stacklevel=2)
        self.optims = optims

    @property
    def optims(self) -> list[Optimizer]:
        """The list of optimizers."""
        return self._items

    @optims.setter
    def optims(self, optims: list[Optimizer]) -> None:
        self._items = optims

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load `state_dict`, which must have an entry for each optimizer."""
        if set(state_dict) != set(self.members):
            raise FailedValueCheck(
                f"The state holds {list(state_dict)[:8]}, but this OptimizerList has {list(self.members)}. "
                "Build it from the same optimizers as when it was saved."
            )
        super().load_state_dict(state_dict)


class MultiStepLRList(OpensOldPickles, Schedulers):
    """Step and save the `MultiStepLR`s `scheds` as one. `allow_none` allows None entries. Modern: `sl.Schedulers`."""

    def __init__(self, scheds: Iterable[MultiStepLR | None], allow_none: bool = False) -> None:
        scheds = _checked(
            scheds,
            (MultiStepLR, type(None)) if allow_none else MultiStepLR,
            "MultiStepLRList takes MultiStepLR schedulers, and None with allow_none=True (sl.Schedulers takes any)",
        )
        super().__init__(scheds)
        self.scheds = scheds

    @property
    def scheds(self) -> list[MultiStepLR | None]:
        """The list of schedulers."""
        return self._items

    @scheds.setter
    def scheds(self, scheds: list[MultiStepLR | None]) -> None:
        self._items = scheds

    def get_last_lr(self) -> Any:
        """Return the learning rates of the first scheduler, or None if there is none."""
        return next((scheduler.get_last_lr() for scheduler in self.members.values()), None)


def _checked(given: Iterable[Any], kinds: type | tuple[type, ...], rule: str) -> list[Any]:
    if not isinstance(given, Iterable):
        raise FailedTypeCheck(f"{rule}, but got a lone {type(given).__name__}. Put it in a list.")
    items = given if isinstance(given, list) else list(given)
    for index, item in enumerate(items):
        if not isinstance(item, kinds):
            raise FailedTypeCheck(f"{rule}, but entry {index} is a {type(item).__name__}.")
    return items


def count_parameters(model: nn.Module) -> int:
    """Count `model`'s trainable parameters. Modern: `sl.count_parameters(model, trainable_only=True)`."""
    return parameters.count_parameters(model, trainable_only=True)


def make_seminorm(state: Tensor | tuple[Tensor, ...]) -> Callable[[Tensor | Sequence[Tensor]], Tensor]:
    """Return the adjoint seminorm for the initial `state`, for torchdiffeq's `adjoint_options={"norm": ...}`.

    Modern: `steadyloop.ode.odeint`, which uses the seminorm by default.
    """
    return ode.make_seminorm(state)
