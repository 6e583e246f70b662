"""Walk from some objects to those that they hold, without running any of their code."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Container, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from steadyloop.checkpoint.anatomy import is_clock
from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.modules import MODULE_ATTRIBUTES
from steadyloop.checkpoint.objects import all_members
from steadyloop.data.reach import attributes_of
from steadyloop.optim.stepper import Stepper

MAX_DEPTH = 6
MAX_ENTRIES = 64
MAX_OBJECTS = 20_000
PLAIN = (bool, int, float, str, bytes, type(None))
_OPAQUE = (*PLAIN, type, ModuleType, Tensor, logging.Logger)
_DATA = (*PLAIN, np.generic, np.ndarray, Tensor)
CONTAINERS = (list, tuple, dict, deque)
_OWN = ("run.", "state.", "checks.", "data.", "optim.ema", "checkpoint.attributes")
_CLOSED = (*(f"steadyloop.{name}" for name in _OWN), "tqdm", "rich.", "threading", "wandb")
_STEPPED = ("optimizer", "scheduler", "ema")


def walk(roots: Iterable[tuple[str, Any]], *, saved_only: bool = False) -> Iterator[tuple[str, Any]]:
    """Each object under its shortest path. `saved_only` leaves out what its holder's state dict is known to omit."""
    return Search(saved_only=saved_only).walk(roots)


class Search:
    """Walks that visit each object once between them, and note the limits that kept them from going on."""

    def __init__(self, *, saved_only: bool = False, saved: Container[int] = ()) -> None:
        """No limit is noted within the objects with the ids `saved`."""
        self._saved = saved
        self.limits: dict[str, list[str]] = {}  # the first paths at which each was hit
        self._saved_only = saved_only
        self._seen: dict[int, Any] = {}

    def hit(self, limit: str, path: str) -> None:
        if len(paths := self.limits.setdefault(limit, [])) < MAX_ENTRIES:
            paths.append(path)

    def walk(self, roots: Iterable[tuple[str, Any]], budget: int = MAX_OBJECTS) -> Iterator[tuple[str, Any]]:
        """At most `budget` new objects, each under its shortest path."""
        queue = deque((name, value, 0) for name, value in roots)
        seen, full = self._seen, len(self._seen) + budget
        while queue:
            path, value, depth = queue.popleft()
            kind = type(value)
            if issubclass(kind, (*PLAIN, np.number, np.bool_)):
                yield path, value
                continue
            if id(value) in seen:
                continue
            if len(seen) >= full:
                self.hit(f"{budget:,} objects", path)
                return
            seen[id(value)] = value
            yield path, value
            if issubclass(kind, CONTAINERS) and len(value) > MAX_ENTRIES:
                if id(value) not in self._saved and not _is_data(value):
                    self.hit(f"{MAX_ENTRIES} entries a container", path)
                continue
            for step, child in _children(value, self._saved_only):
                if issubclass(kind, nn.Module) and issubclass(type(child), nn.Module):  # A model is one level.
                    queue.append((path + step, child, depth))
                elif depth < MAX_DEPTH:
                    queue.append((path + step, child, depth + 1))
                elif id(value) in self._saved:
                    break
                elif id(child) not in seen and not issubclass(type(child), (*PLAIN, type, ModuleType)):
                    self.hit(f"{MAX_DEPTH} levels", path + step)


def _is_data(container: Any) -> bool:
    """Whether it holds only numbers, text and arrays, or records of them, going by its first and last entries."""
    entries = list(dict.values(container) if isinstance(container, dict) else container)
    kinds = set(map(type, entries))
    if not all(issubclass(kind, (*_DATA, *CONTAINERS)) for kind in kinds):
        return False
    records = [x for x in (entries[0], entries[-1]) if isinstance(x, CONTAINERS)]
    return all(isinstance(x, _DATA) for item in records for x in (item.values() if isinstance(item, dict) else item))


def held_by(tracked: dict[str, Any]) -> set[int]:
    """The ids of the tracked objects, and of those that their state dicts may include."""
    found = walk([*tracked.items(), *all_members(tracked).items()], saved_only=True)
    return {id(value) for _, value in found} | set(map(id, attribute_parts(tracked.values())))


def attribute_parts(objects: Iterable[Any]) -> list[Any]:
    """All that is saved for certain, since one of the objects is an `attributes` view that holds it."""
    return [part for x in objects if isinstance(x, Attributes) for part in x.parts().values()]


def _children(value: Any, saved_only: bool) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(_CLOSED):
        return []
    if issubclass(kind, CONTAINERS):
        entries = list(dict.items(value) if issubclass(kind, dict) else enumerate(value))
        return [(f"[{key!r}]", item) for key, item in entries if type(key) in PLAIN]
    if kind in (MethodType, partial, FunctionType):
        return [] if saved_only else _captured(value)
    if (attributes := attributes_of(value)) is None:
        return []
    if issubclass(kind, Stepper):
        attributes = {name: attributes.get(name) for name in ("scaler", *(() if saved_only else _STEPPED))}
    elif issubclass(kind, nn.Module):
        saves_more = (kind.state_dict, kind.get_extra_state) != (nn.Module.state_dict, nn.Module.get_extra_state)
        own = {} if saved_only and not saves_more else attributes
        children = dict(attributes.get("_modules", {}).items())  # A scripted module's table is no dict.
        attributes = {name: x for name, x in own.items() if name not in MODULE_ATTRIBUTES} | children
    elif issubclass(kind, Optimizer):
        attributes = {name: x for name, x in attributes.items() if name not in ("state", "param_groups", "defaults")}
    elif saved_only and (issubclass(kind, LRScheduler) or "Scheduler" in kind.__name__):
        attributes.pop("optimizer", None)
    return [(f".{name}", item) for name, item in attributes.items() if not is_clock(kind, name)]


def _captured(function: Any) -> list[tuple[str, Any]]:
    if isinstance(function, MethodType):
        return [(".__self__", function.__self__)]
    if isinstance(function, partial):
        return [(".func", function.func), (".args", function.args), (".keywords", function.keywords)]
    found: list[tuple[str, Any]] = [(".__defaults__", function.__defaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found.append((f".<closure>.{name}", cell.cell_contents))
    return found
