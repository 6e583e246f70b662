"""Tell an object's settings from its state, though its state dict holds both: a setting is what training left alone."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from steadyloop.checkpoint.anatomy import MAX_DEPTH
from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.digests import digests, is_dense
from steadyloop.checkpoint.inner import is_foreign
from steadyloop.checkpoint.modules import module_of, module_state, plain_parameters
from steadyloop.checkpoint.objects import all_members, state_of
from steadyloop.randomness import GENERATORS

MAX_LEVELS, MAX_ENTRIES, MAX_BYTES = 4, 256, 1 << 20
_DIGEST = "@digest"
_PLAIN = (bool, int, float, str, type(None))
_UNKNOWN = object()


def set_up_of(value: Any) -> Any:
    """The plain values in an object's state, and a digest of each small array. Of a module, not the parameters."""
    if isinstance(value, GENERATORS) or (isinstance(value, torch.Tensor) and value.requires_grad):
        return {}
    if (module := module_of(value)) is None:
        levels = MAX_DEPTH if isinstance(value, Attributes) else MAX_LEVELS  # A setting may lie within many wrappers.
        return {} if (found := _outline(state_of(value), levels)) is _UNKNOWN else found
    parameters = dict(plain_parameters(module))
    state = {key: x for key, x in module_state(module).items() if key not in parameters}
    return _outline({key: x for key, x in state.items() if "running_" not in key and "_tracked" not in key}, MAX_LEVELS)


def _outline(value: Any, levels: int) -> Any:
    if type(value) in _PLAIN:  # Python refuses to print a whole number of thousands of digits.
        return _UNKNOWN if type(value) is int and value.bit_length() > 1000 else value
    if isinstance(value, (np.floating, np.integer, np.bool_)):
        return value.item()
    if type(value) in (np.ndarray, torch.Tensor) and _is_small(value):
        return {_DIGEST: digests([value.detach() if torch.is_tensor(value) else value])[0].hex()}
    if isinstance(value, dict) and levels and "param_groups" not in value:  # An inner optimizer is looked at by itself.
        entries = ((key, _outline(x, levels - 1)) for key, x in itertools.islice(value.items(), MAX_ENTRIES))
        return {key: x for key, x in entries if type(key) is str and x is not _UNKNOWN and not key.startswith("@")}
    if type(value) in (list, tuple) and levels and len(value) <= MAX_ENTRIES:
        items = [_outline(item, levels - 1) for item in value]
        return _UNKNOWN if any(item is _UNKNOWN for item in items) else type(value)(items)
    return _UNKNOWN


def _is_small(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return is_dense(array) and array.nbytes <= MAX_BYTES
    return not array.dtype.hasobject and bool(array.nbytes <= MAX_BYTES)


@dataclass
class SetUpChanges:
    """`allowed` are the old and the new value of each setting of the config that has changed."""

    allowed: Sequence[tuple[Any, Any]]
    applied: list[str]
    overruled: list[str]

    def apply(self, saved: Any, old: Any, new: Any, path: str) -> Any:
        """The saved state, with each value replaced that has changed as the config has, and was still the `old` one.

        Any other may differ by chance, like a time, a seed or a random array, and the run was trained with the old.
        """
        if repr(old) == repr(new):
            return saved
        if all(isinstance(x, dict) for x in (saved, old, new)):
            merged = copy.copy(saved)
            for key in [key for key in new if key in old and key in saved]:
                merged[key] = self.apply(saved[key], old[key], new[key], f"{path}.{key}")
            return merged
        if _DIGEST in repr((old, new)):
            self.overruled.append(path)
        elif repr(_outline(saved, MAX_LEVELS)) == repr(old) and self._follows_config(old, new):
            self.applied.append(f"{path}: {old!r} -> {new!r}")
            return copy.deepcopy(new)
        elif (
            type(saved) in (list, tuple)
            and type(saved) is type(old) is type(new)
            and len(saved) == len(old) == len(new)
        ):
            rows = enumerate(zip(saved, old, new, strict=True))
            return type(saved)(self.apply(*row, f"{path}[{index}]") for index, row in rows)
        else:
            self.overruled.append(
                f"{path} is {saved!r:.60}, though it was set up as {old!r:.60} and now as {new!r:.60}"
            )
        return saved

    def _follows_config(self, old: Any, new: Any) -> bool:
        return tuple(list(x) if type(x) is tuple else x for x in (old, new)) in self.allowed


def settings_now(objects: Mapping[str, Any]) -> dict[str, Any]:
    """For `replaced_settings`. Of an optimizer, the groups without what a scheduler moves."""
    found: dict[str, Any] = {}
    for name, value in all_members(objects).items():
        if isinstance(value, Optimizer):
            found[name] = {f"param_groups[{n}]": _unscheduled(x, value) for n, x in enumerate(value.param_groups)}
        elif module_of(value) is None and not isinstance(value, (torch.Tensor, np.ndarray)):
            found[name] = set_up_of(value)
    return found


def _unscheduled(group: Mapping[str, Any], optimizer: Optimizer) -> Any:
    """Some optimizers keep counts in their groups too. A setting is one of the arguments that they are built with."""
    values = {key: x.item() if torch.is_tensor(x) and x.numel() == 1 else x for key, x in group.items()}
    values["lr"] = values.get("initial_lr", values.get("lr"))
    arguments = inspect.signature(type(optimizer)).parameters if is_foreign(optimizer) else optimizer.defaults
    settings = {"lr", "weight_decay", *arguments} - {"params", *(("momentum", "betas") * ("max_momentum" in group))}
    return _outline({key: x for key, x in values.items() if key in settings}, MAX_LEVELS)


def replaced_settings(before: Mapping[str, Any], after: Mapping[str, Any], recorded: Mapping[str, Any]) -> list[str]:
    """A line for each setting that a load has changed. `recorded` is how the saved objects had been set up."""
    lines = []
    for name, values in before.items():
        is_optimizer = isinstance(values, dict) and "param_groups[0]" in values
        now, first = dict(_flat(after[name], name)), dict(_flat(_outline(recorded.get(name), MAX_LEVELS), name))
        for path, was in _flat(values, name):
            is_setting = is_optimizer or first.get(path, _UNKNOWN) == now.get(path)
            if is_setting and repr(now.get(path, was)) != repr(was):
                lines.append(f"{path} is {now[path]!r}, and the script had set {was!r}")
    return lines


def _flat(values: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(values, dict):
        yield path, list(values) if type(values) is tuple else values
    elif _DIGEST not in values:
        for key, value in values.items():
            yield from _flat(value, f"{path}.{key}")
