"""Read the state of anything that can be tracked, and put it back in place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from steadyloop.checkpoint.anatomy import fields_of, role_of
from steadyloop.checkpoint.digests import is_dense
from steadyloop.checkpoint.inner import with_inner, without_inner
from steadyloop.checkpoint.modules import fitting, load_module, module_of, module_state, plain_parameters
from steadyloop.checkpoint.optimizers import load_optimizer, local_optimizer, optimizer_state, parameters_of
from steadyloop.checkpoint.shards import Layout, layout_like, local
from steadyloop.errors import CheckpointError, UsageError
from steadyloop.randomness import GENERATORS, generator_state, set_generator_state, set_state


class Bundle(ABC):
    """Several objects that are saved under one name, and otherwise treated as if each were tracked by itself."""

    @property
    @abstractmethod
    def members(self) -> dict[str, Any]:
        """The objects, by their keys in the state dict."""

    def state_dict(self) -> dict[str, Any]:
        """Each member's state dict, under its key."""
        return {key: state_of(member) for key, member in self.members.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` gave into the same number of members."""
        members = members_of("", self)
        for label, part in member_states("", self, state).items():
            load_state(members[label], part)


def members_of(name: str, value: Any) -> dict[str, Any]:
    """The objects within a bundle, under labels such as `opt[0]`. Any other object is its own only member."""
    if not isinstance(value, Bundle):
        return {name: value}
    return {label: x for key, item in value.members.items() for label, x in members_of(f"{name}[{key}]", item).items()}


def all_members(objects: Mapping[str, Any]) -> dict[str, Any]:
    """`members_of` for each of these named objects."""
    return {label: x for name, value in objects.items() for label, x in members_of(name, value).items()}


def member_states(name: str, value: Any, state: Any) -> dict[str, Any]:
    """An object's state, divided under the labels of `members_of`."""
    if not isinstance(value, Bundle):
        return {name: state}
    if not isinstance(state, Mapping) or set(state) != set(value.members):
        saved = list(state)[:8] if isinstance(state, Mapping) else type(state).__name__
        raise CheckpointError(f"the state holds {saved}, but this {type(value).__name__} has {list(value.members)}")
    parts = (member_states(f"{name}[{key}]", item, state[key]) for key, item in value.members.items())
    return {label: x for part in parts for label, x in part.items()}


def named_parameters(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The parameters of the modules and the tensors among these objects, under each of their names."""
    modules = {name: module for name, x in objects.items() if (module := module_of(x)) is not None}
    tensors = {name: x for name, x in objects.items() if isinstance(x, torch.Tensor)}
    return tensors | {f"{name}.{key}": x for name, module in modules.items() for key, x in plain_parameters(module)}


def surely_saved(members: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    """Tensors that a checkpoint will hold, found without asking for a state dict, which may be costly or collective.

    Those are the trained weights and the optimizers' state. A model's own `state_dict` may leave frozen weights out.
    """
    found = [x for x in named_parameters(members).values() if x.requires_grad]
    for optimizer in (x for x in members.values() if isinstance(x, Optimizer)):
        states = getattr(local_optimizer(optimizer), "state", {}).values()
        found += [x for state in states if isinstance(state, dict) for x in state.values()]
    tensors = (local(x) for x in {id(x): x for x in found}.values() if isinstance(x, torch.Tensor) and not is_lazy(x))
    yield from filter(is_dense, (x.detach() for x in tensors))


def check_stateful(name: str, value: object) -> None:
    has_methods = all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))
    if isinstance(value, type) or not (has_methods or isinstance(value, (torch.Tensor, np.ndarray, *GENERATORS))):
        raise UsageError(
            f"{name!r} is a {type(value).__name__}, which cannot be restored in place. {_way_in(name, value)}Tensors, "
            "arrays, random generators and objects with state_dict and load_state_dict are taken as they are. Plain "
            "values belong in run.state, and a loader given to run.batches needs no tracking."
        )


def _way_in(name: str, value: object) -> str:
    if role_of(type(value)) != "object" or isinstance(value, tuple):
        return ""
    modules = [key for key, x in fields_of(value).items() if isinstance(x, nn.Module)]
    inside = f", or pass the module inside it, {name}.{modules[0]}, if that is all its state" if modules else ""
    return f"Wrap it as sl.attributes({name}) to save it through its attributes{inside}. "


def state_of(value: Any) -> Any:
    """The object's state. Its tensors are the live ones, not copies."""
    if isinstance(value, nn.Module):
        return module_state(value)
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Optimizer):
        return optimizer_state(value)
    return generator_state(value) if isinstance(value, GENERATORS) else without_inner(value.state_dict())


def layout_of(value: Any) -> Layout:
    """Finds the live tensor that the tensor at a path of the object's saved state must be sharded like."""
    if isinstance(value, Bundle):
        layouts = {key: layout_of(member) for key, member in value.members.items()}
        return lambda path: layouts[path[0]](path[1:]) if path and path[0] in layouts else None
    if isinstance(value, Optimizer):  # Its state may not exist yet, but follows the parameters.
        parameters = dict(enumerate(parameters_of(value)))
        return lambda path: parameters.get(path[1]) if len(path) > 2 and path[0] == "state" else None
    return layout_like(state_of(value))


def load_state(value: Any, state: Any) -> None:
    """Put a state back. A CheckpointError's message goes on from "Cannot load 'name':"."""
    with fitting(f"this {type(value).__name__}"):
        _load(value, state)


def load_random_state(state: Mapping[str, Any]) -> None:
    """`load_state` for the global generators."""
    with fitting("the random generators"):
        _check_position(state["numpy"])
        set_state(state)


def _check_position(state: Any) -> None:
    """NumPy takes any position in a generator's buffer on trust, and would crash at the next draw."""
    kind = state.get("bit_generator") if isinstance(state, dict) else None
    if kind == "MT19937" and not 0 <= state["state"]["pos"] <= 624:
        raise ValueError("its position lies outside its key")
    if kind == "Philox" and state["buffer_pos"] < 0:
        raise ValueError("its position lies outside its buffer")


def _load(value: Any, state: Any) -> None:
    if isinstance(value, nn.Module):
        load_module(value, state)
    elif isinstance(value, Optimizer):
        load_optimizer(value, state)
    elif isinstance(value, (torch.Tensor, np.ndarray)) and value.shape != state.shape:
        raise ValueError(f"saved with shape {tuple(state.shape)}, now {tuple(value.shape)}")
    elif isinstance(value, torch.Tensor):
        value.detach().copy_(state)
    elif isinstance(value, np.ndarray):
        value[...] = state
    elif isinstance(value, GENERATORS):
        _check_position(state)
        set_generator_state(value, state)
    else:
        value.load_state_dict(with_inner(state, value.state_dict))
