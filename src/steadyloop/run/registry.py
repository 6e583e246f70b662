"""The tracked objects of a run: what a checkpoint takes from them, and how they get it back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from steadyloop.checkpoint.encoding import check_storable
from steadyloop.checkpoint.modules import module_of, module_state, plain_parameters, set_buffer
from steadyloop.checkpoint.objects import check_stateful, load_state, state_of
from steadyloop.distributed.wrappers import plain_modules
from steadyloop.errors import CheckpointError, ResumeError, UsageError
from steadyloop.run.gradients import StepWatcher, capture_gradients, restore_gradients
from steadyloop.run.settings import override, rerun_schedules, settings_of

_REMEDY = "Restore the script as it was, use another folder, or pass fresh=True to move this run aside."


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0 or tensor.is_meta or tensor.is_sparse or not tensor.is_floating_point():
        return True
    # The extremes show any NaN or infinity without a temporary as large as the tensor.
    values = tensor.detach() if tensor.element_size() > 1 else tensor.detach().float()
    return bool(torch.stack([values.amin(), values.amax()]).isfinite().all())


class Registry:
    """Objects by name."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self.objects: dict[str, Any] = {}
        self._current_step = current_step
        self._watchers: dict[str, StepWatcher] = {}
        self._settings: dict[str, Any] = {}
        self._not_finite: dict[str, set[str]] = {}  # weights that were so from the start, such as masks

    def track(self, name: str, value: Any) -> None:
        if not name or "@" in name:
            raise UsageError(f"Cannot track an object as {name!r}. Choose a name that is not empty and has no '@'.")
        check_stateful(name, value)
        state = state_of(value)
        if module_of(value) is not None:
            state = {key: item for key, item in state.items() if not is_lazy(item)}
        check_storable(state, name)
        if name in self._watchers:
            self._watchers.pop(name).close()
        if isinstance(value, Optimizer) and hasattr(value, "_optimizer_step_post_hooks"):
            self._watchers[name] = StepWatcher(value, self._current_step)
        if self.objects.get(name) is not value:
            self._settings.pop(name, None)
        self.objects[name] = value
        self._not_finite[name] = {key for key, weight in _weights(value).items() if not is_finite(weight)}

    def note_settings(self) -> None:
        """Record how the newly tracked objects were set up. Not done by `track`: a scheduler may still follow."""
        for name, value in self.objects.items():
            if name not in self._settings:
                self._settings[name] = settings_of(value)

    def moves_own_state(self, name: str) -> bool:
        """Whether the object puts what it loads on the right device by itself."""
        value = self.objects.get(name)
        return module_of(value) is not None or isinstance(value, (Optimizer, torch.Tensor))

    def states(self) -> dict[str, Any]:
        return {name: state_of(value) for name, value in self.objects.items()}

    def weight_keys(self) -> dict[str, list[str]]:
        """The entries of each state that must be finite. An empty key is the state itself."""
        return {
            name: [key for key in _weights(value) if key not in self._not_finite[name]]
            for name, value in self.objects.items()
        }

    def extras(self) -> dict[str, Any]:
        """What state dicts leave out."""
        self.note_settings()
        modules = {name: module for name, value in self.objects.items() if (module := module_of(value)) is not None}
        return {
            "optimizers": {name: type(x).__name__ for name, x in self.objects.items() if isinstance(x, Optimizer)},
            "settings": {name: settings for name, settings in self._settings.items() if settings is not None},
            "modules": {name: _module_extras(module) for name, module in modules.items()},
            "gradients": capture_gradients(self._parameters(self.objects), self._watchers.values()),
        }

    def _parameters(self, names: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Every parameter of these objects once, under a key that is the same at the next start."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for name in sorted(names):
            value = self.objects[name]
            named: list[tuple[Any, torch.Tensor]] = []
            if (module := module_of(value)) is not None:
                named = list(plain_parameters(module))
            elif isinstance(value, Optimizer):
                named = list(enumerate(x for group in value.param_groups for x in group["params"]))
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                named = [("", value)]
            for key, parameter in named:
                found.setdefault(id(parameter), (f"{name}/{key}", parameter))
        return dict(found.values())

    def restore(
        self, readers: Mapping[str, Callable[[], Any]], extras: Mapping[str, Any], *, use_new_settings: bool
    ) -> list[str]:
        """Load each saved state, and return the settings that the script now gives differently."""
        self._check_names(readers, extras["optimizers"])
        self.note_settings()
        changes: list[str] = []
        changed: set[str] = set()
        for name, read in readers.items():
            value, state = self.objects[name], read()
            old, new = extras["settings"].get(name), self._settings[name]
            if old is not None and new is not None:
                known = len(changes)
                overridden = override(state, old["state"], new["state"], name, changes)
                if use_new_settings and len(changes) > known:
                    state = overridden
                    changed.add(name)
                elif not use_new_settings:
                    self._settings[name] = old  # The next checkpoint still descends from these.
            module, module_extras = module_of(value), extras["modules"].get(name)
            if module is not None and module_extras is not None:
                _restore_flags(module, module_extras)
            try:
                load_state(value, state)
            except CheckpointError as error:
                raise ResumeError(f"Cannot resume with the saved {name!r}: {error}. {_REMEDY}") from error
            if module is not None and module_extras is not None:
                _restore_buffers(module, module_extras["buffers"])
        rerun_schedules({name: self.objects[name] for name in readers}, self._settings, changed)
        restore_gradients(self._parameters(readers), extras["gradients"])
        return changes

    def _check_names(self, saved: Mapping[str, Any], optimizers: Mapping[str, str]) -> None:
        if untracked := [name for name in saved if name not in self.objects]:
            raise ResumeError(
                f"Cannot resume: the checkpoint holds {untracked}, and the script tracks only {list(self.objects)} "
                f"by then. Pass them to run.track before the loop. {_REMEDY}"
            )
        for name, kind in optimizers.items():
            if (now := type(self.objects[name]).__name__) != kind:
                raise ResumeError(f"Cannot resume: {name!r} was saved from {kind}, and is now {now}. {_REMEDY}")

    def close(self) -> None:
        while self._watchers:
            self._watchers.popitem()[1].close()


def _weights(value: Any) -> dict[str, torch.Tensor]:
    """The tensors that training changes, and that a NaN ruins for good."""
    if isinstance(value, torch.Tensor):
        return {"": value} if value.requires_grad else {}
    if (module := module_of(value)) is None:
        return {}
    weights: dict[str, torch.Tensor] = {key: x for key, x in plain_parameters(module) if x.requires_grad}
    weights |= {key: x for key, x in _buffers(module).items() if key.endswith(("running_mean", "running_var"))}
    return {key: weight for key, weight in weights.items() if not is_lazy(weight)}


def _buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        key: buffer
        for name, layer in plain_modules(module)
        for key, buffer in layer.named_buffers(prefix=name, recurse=False)
    }


def _module_extras(module: nn.Module) -> dict[str, Any]:
    persistent = module_state(module)
    return {
        "evaluating": [name for name, layer in plain_modules(module) if not layer.training],
        "frozen": [key for key, parameter in plain_parameters(module) if not parameter.requires_grad],
        "buffers": {key: buffer.detach() for key, buffer in _buffers(module).items() if key not in persistent},
    }


def _restore_flags(module: nn.Module, extras: Mapping[str, Any]) -> None:
    evaluating, frozen = set(extras["evaluating"]), set(extras["frozen"])
    for wrapper in module.modules():
        wrapper.training = "" not in evaluating
    for name, layer in plain_modules(module):
        layer.training = name not in evaluating  # Not train(), which models override and which recurses.
    for key, parameter in plain_parameters(module):
        if parameter.requires_grad == (key in frozen):
            parameter.requires_grad = key not in frozen


def _restore_buffers(module: nn.Module, buffers: Mapping[str, torch.Tensor]) -> None:
    layers = dict(plain_modules(module))
    for key, value in buffers.items():
        prefix, _, name = key.rpartition(".")
        if prefix in layers:
            set_buffer(layers[prefix], name, value, value.device)
