"""Track a plain object through its attributes."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from steadyloop.checkpoint.anatomy import SetUp, items_of, role_of, walk
from steadyloop.checkpoint.flattening import Flattener
from steadyloop.checkpoint.modules import fitting
from steadyloop.checkpoint.objects import state_of
from steadyloop.checkpoint.optimizers import keeping_groups
from steadyloop.checkpoint.refilling import Refiller
from steadyloop.errors import UsageError

_ENDS = 32  # items of a long container
_SAMPLED_BYTES = 1 << 20


class Attributes:
    """See `attributes`. A path is what follows the object's name, such as `.envs[0].state`."""

    def __init__(self, value: Any, exclude: str | Iterable[str]) -> None:
        self.value, self._name = value, type(value).__name__
        if role_of(type(value)) not in ("object", "stateful") or isinstance(value, (tuple, Optimizer, Attributes)):
            raise UsageError(
                f"attributes takes an object that keeps its state in attributes, or a list or dict of such, not a "
                f"{self._name}. Pass an optimizer, a tensor, an array or a generator to run.track as it is."
            )
        paths = [exclude] if isinstance(exclude, str) else list(exclude)
        if not all(isinstance(path, str) and path for path in paths):
            raise UsageError(f"exclude takes paths such as 'env.viewer' or '*.viewer', not {exclude!r}.")
        patterns = (r"\.?" + re.escape(path).replace(r"\*", ".*") for path in paths)
        self._excluded = re.compile("|".join(patterns)) if paths else None
        self.note_set_up(self._name, {})

    def parts(self) -> dict[str, Any]:
        """What it holds now, by path, without the items of long containers."""
        return dict(walk(self.value, self._excluded))

    def note_set_up(self, name: str, tracked: Mapping[str, Any]) -> None:
        """Take what it holds now as the script's set-up. Training may also hand it the other `tracked` objects."""
        parts = self.parts()
        for label, other in tracked.items():
            if other is not self:
                found = other.parts() if isinstance(other, Attributes) else {"": other}
                parts |= {f"<{label}>{path}": part for path, part in found.items()}
        self._name, self._set_up = name, SetUp(parts)

    def inner(self, name: str) -> dict[str, Any]:
        """The objects within it that are saved through their state dicts, by labels that start with `name`."""
        held = (x for path, x in self.parts().items() if path and role_of(type(x)) == "stateful")
        paths = self._set_up.paths
        return {name + paths[id(x)].replace("@", "%40"): x for x in held if id(x) in paths}

    def sample(self) -> dict[str, Any]:
        """Enough of its state for a fingerprint, without the `inner` objects. The cost does not grow with a buffer."""
        found: dict[str, Any] = {}
        for path, part in walk(self.value, self._excluded, _ENDS):
            role, path = role_of(type(part)), path.removeprefix(".")
            if count := items_of(part)[0]:
                found[f"len({path})"] = count
            elif role == "array":
                found[path] = _thinned(part)
            elif role in ("value", "generator") and not self._set_up.is_untouched(part):
                state = part if role == "value" else state_of(part)
                found[path] = np.array(state[1]) if role == "generator" and type(state) is tuple else state
        fixed = tuple(f"{path}.".lstrip(".") for path, x in self._set_up.parts.items() if self._set_up.is_untouched(x))
        return {path: x for path, x in found.items() if not path.removeprefix("len(").startswith(fixed)}

    def state_dict(self) -> dict[str, Any]:
        """Plain data, with the live arrays and tensors."""
        return Flattener(self._name, self._set_up, self._excluded).whole(self.value)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put back what `state_dict` gave."""
        self.load_except(state, ())

    def load_except(self, state: Mapping[str, Any], others: Container[int]) -> dict[int, Any]:
        """Leave the inner objects with the ids `others` to the caller, and return their states."""
        refiller = Refiller(self._name, self._set_up, self._excluded, others)
        with fitting(f"this {type(self.value).__name__}"), keeping_groups(self.inner("").values()):
            refiller.whole(state, self.value)
        return refiller.left


def _thinned(array: Any) -> Any:
    """Evenly spaced rows of a large array."""
    is_strided = isinstance(array, np.ndarray) or array.layout == torch.strided
    return array[:: array.nbytes // _SAMPLED_BYTES + 1] if is_strided and array.ndim else array


def attributes(obj: Any, exclude: str | Iterable[str] = ()) -> Attributes:
    """A view of a plain object to track or load, such as a replay buffer, an environment or an early stopper.

    It is saved through its attributes, nested objects included, and restored in place, without pickle. What cannot
    be saved, such as an open file, raises an `UnstorableError` that gives its path.

    Args:
        obj: The object, or a list or dict of objects.
        exclude: Paths to leave as the script's set-up makes them, such as "viewer" or "envs[0].log". A `*` stands
            for any text, so "*.viewer" is that attribute at any depth.

    >>> from types import SimpleNamespace
    >>> stopper, fresh = SimpleNamespace(best=0.5, waited=2), SimpleNamespace(best=None, waited=0)
    >>> attributes(fresh).load_state_dict(attributes(stopper).state_dict())
    >>> fresh
    namespace(best=0.5, waited=2)
    """
    return Attributes(obj, exclude)
