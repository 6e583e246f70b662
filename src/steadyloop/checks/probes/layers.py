"""Measure one step's gradients, updates and learning rates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from steadyloop.checkpoint.shards import local
from steadyloop.checks.probes.samples import is_readable
from steadyloop.state.registry import Registry

_KEPT = 16384  # An update is measured on this many elements of each weight, so that no copy of the model is needed.


class Layers:
    """A gradient is taken as it is accumulated: before it is clipped, and before DDP mixes it with other ranks'.

    `hooked` turns a function into a hook, and `stack` removes the hooks.
    """

    def __init__(
        self,
        tracked: Registry,
        stack: contextlib.ExitStack,
        hooked: Callable[[Callable[..., None]], Callable[..., None]],
        on_gradient: Callable[[torch.Tensor], None],
    ) -> None:
        optimizers = {name: x for name, x in tracked.members.items() if isinstance(x, torch.optim.Optimizer)}
        named = tracked.parameters(set(tracked.members) - set(optimizers))
        known = set(map(id, named.values()))
        named |= {key: x for key, x in tracked.parameters(optimizers).items() if id(x) not in known}
        trained = {key.replace("/", ".").rstrip("."): x for key, x in named.items() if x.requires_grad}
        self._trained = {key: x for key, x in trained.items() if not is_lazy(x) and is_readable(local(x.detach()))}
        self._statistics = {
            f"{name}.{key}": x
            for name, module in tracked.modules().items()
            for key, x in module.named_buffers()
            if key.endswith(("running_mean", "running_var")) and not is_lazy(x)
        }
        self._names = {id(x): key for key, x in self._trained.items()}
        self._before = {key: _some_of(x).clone() for key, x in self._trained.items()}
        self._broken = self._not_finite()
        self._gradients: dict[str, torch.Tensor] = {}
        self._in_pieces = bool(tracked.piece_steppers())
        self._rates: dict[str, float] = {}
        self._optimizers, self._on_gradient = optimizers, on_gradient
        scalers = (getattr(x, "scaler", x) for x in tracked.members.values())
        self._scale = next((x.get_scale() for x in scalers if isinstance(x, torch.amp.GradScaler)), 0) or 1.0
        for parameter in self._trained.values():
            stack.enter_context(parameter.register_post_accumulate_grad_hook(hooked(self._note_gradient)))
        for optimizer in optimizers.values():
            self._note_rates(optimizer)
            with contextlib.suppress(AttributeError):  # A wrapper that skips Optimizer.__init__ takes no hooks.
                stack.enter_context(optimizer.register_step_pre_hook(hooked(self._before_update)))

    def weights(self) -> dict[str, torch.Tensor]:
        return {key: local(x.detach()) for key, x in (self._trained | self._statistics).items()}

    def _not_finite(self) -> list[str]:
        return [key for key, x in self.weights().items() if not x.isfinite().all()]

    def _note_gradient(self, parameter: torch.Tensor, is_scaled: bool = True) -> None:
        if (gradient := local(parameter.grad)) is not None:
            gradient = gradient.coalesce().values() if gradient.is_sparse else gradient
            name, norm = self._names[id(parameter)], _norm(gradient) / (self._scale if is_scaled else 1)
            # Each piece begins at zero, and counts as a rank does.
            self._gradients[name] = (
                norm.hypot(self._gradients[name]) if self._in_pieces and name in self._gradients else norm
            )
            self._on_gradient(gradient)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._note_rates(optimizer)
        for parameter in (x for group in optimizer.param_groups for x in group["params"]):
            if id(parameter) in self._names and self._names[id(parameter)] not in self._gradients:
                self._note_gradient(parameter, is_scaled=False)  # The script has assigned it.

    def _note_rates(self, optimizer: torch.optim.Optimizer) -> None:
        name, groups = next(key for key, x in self._optimizers.items() if x is optimizer), optimizer.param_groups
        for number, group in enumerate(groups):
            if group.get("lr") is not None:
                self._rates[f"{name}[{number}]" if len(groups) > 1 else name] = float(group["lr"])

    def results(self) -> dict[str, Any]:
        """At the step's end. The norms are text, since they may be NaN."""
        updates = {
            key: _norm(_some_of(self._trained[key]).to(before.device) - before) for key, before in self._before.items()
        }
        return {
            "gradients": {key: repr(float(x)) for key, x in self._gradients.items()},
            "updates": {key: repr(float(x)) for key, x in updates.items() if key not in self._broken},
            "rates": self._rates,
            "broken_before": self._broken,
            "broken": self._not_finite(),
        }


def _some_of(weight: torch.Tensor) -> torch.Tensor:
    values: torch.Tensor = local(weight.detach()).reshape(-1)
    return values[:: len(values) // _KEPT | 1]


def _norm(x: torch.Tensor) -> torch.Tensor:
    """Finite for all finite values, however large."""
    x = x.detach().abs()
    x = x if x.dtype == torch.float64 else x.float()
    peak = x.max().clamp(min=1e-30) if x.numel() else x.new_ones(())
    norm: torch.Tensor = torch.linalg.vector_norm(x / peak).cpu().double() * peak.cpu()
    return norm
