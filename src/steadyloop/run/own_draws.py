"""Under `reseed=False`, find what decides the script's own draws and sums, and have it saved."""

from __future__ import annotations

import argparse
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from steadyloop import randomness
from steadyloop.checkpoint.modules import module_of
from steadyloop.checks.checksums import checksum
from steadyloop.checks.libraries import source_of
from steadyloop.checks.variables import frame_variables
from steadyloop.data.generators import generators_in
from steadyloop.data.native import PARTS, persistent_workers_of
from steadyloop.data.prepared import is_prepared
from steadyloop.data.reach import attributes_of
from steadyloop.data.samplers import layers_of
from steadyloop.state.data_objects import PREFIX
from steadyloop.state.registry import Registry

MAX_ENTRIES, MAX_DEPTH, MAX_OBJECTS = 16, 4, 5000
# Python gives torch a seed of 64 random bits, and a script one of far fewer.
_UNSEEDED = seed if (seed := torch.initial_seed()) >> 48 else None
_NEVER_SEEDED = (
    "Run got reseed=False, and the script has not seeded torch. So each start builds other initial weights and random "
    "splits, and the run can be neither repeated nor replayed. Call torch.manual_seed at the top, or drop reseed=False."
)
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()


class FoundGenerator:
    """Until something draws from it, it has no state, since the script may well have left it unseeded."""

    def __init__(self, generator: Any) -> None:
        self.generator, self._first = generator, randomness.generator_state(generator)
        self._mark = checksum(self._first)

    def state_dict(self) -> dict[str, Any]:
        if checksum(state := randomness.generator_state(self.generator)) == self._mark:
            return {}
        is_python = isinstance(self.generator, random.Random)
        return {"state": [state[0], np.array(state[1]), state[2]] if is_python else state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if isinstance(state := saved.get("state", self._first), list):
            state = state[0], tuple(state[1].tolist()), state[2]
        randomness.set_generator_state(self.generator, state)


class FoundCount:
    """The attribute by which a sampler or a prepared loader knows which pass it is."""

    def __init__(self, holder: Any, name: str) -> None:
        self._holder, self._name = holder, name

    def state_dict(self) -> dict[str, int]:
        return {self._name: getattr(self._holder, self._name)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        setattr(self._holder, self._name, state[self._name])


class OwnDraws:
    """Looks at the script's variables as each loop opens."""

    def __init__(self, tracked: Registry, warn: Callable[[str], None]) -> None:
        self._tracked, self._warn = tracked, warn
        self._adopted: dict[str, Any] = {}
        self._left_by_loops: dict[int, Any] = {}  # A resume skips those loops, and so will not have these.

    def adopt(self, epoch: tuple[int, int] | None) -> None:
        """`epoch` is the stage and the epoch that the loop lies in, if any."""
        tracked = self._tracked
        if torch.initial_seed() == _UNSEEDED:
            self._warn(_NEVER_SEEDED)
        known = set(map(id, self._adopted.values())) | set(self._left_by_loops)
        for path, value in self._search():
            if isinstance(value, DistributedDataParallel):
                if epoch is None:
                    tracked.buckets.adopt_if_new(value)
            elif id(value) not in known:
                self._adopted[path] = value
                for suffix, part in _parts_of(value).items():
                    tracked.track(name := PREFIX + (path + suffix).replace("@", "_"), part, epoch)
                    tracked.read_by_data.add(name)  # so that the lines of an epoch see it as they did

    def after_loop(self) -> None:
        adopted = set(map(id, self._adopted.values()))
        found = (value for _, value in self._search() if not isinstance(value, DistributedDataParallel))
        self._left_by_loops = {id(value): value for value in found if id(value) not in adopted}

    def _search(self) -> Iterator[tuple[str, Any]]:
        """Generators, loaders, samplers and DDP wrappers, each once. What the script tracks looks after its own."""
        members = self._tracked.members
        own = [x for name, x in members.items() if not name.startswith(PREFIX) and module_of(x) is None]
        seen = {id(x): x for x in (*own, *(getattr(x, "value", None) for x in own))}
        queue = deque((path, x, 0) for path, x in (*self._tracked.modules().items(), *frame_variables()))
        while queue and len(seen) < MAX_OBJECTS:
            path, value, depth = queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                if _is_wanted(value):
                    yield path, value
                queue += ((path + step, x, depth + 1) for step, x in (_children(value) if depth < MAX_DEPTH else ()))


def _is_loader(value: Any) -> bool:
    return issubclass(type(value), DataLoader) or is_prepared(value)


def _counts_epochs(value: Any) -> bool:
    return hasattr(type(value), "set_epoch") and type((attributes_of(value) or {}).get("epoch")) is int


def _is_wanted(value: Any) -> bool:
    is_ddp = issubclass(type(value), DistributedDataParallel)
    return is_ddp or _is_loader(value) or _counts_epochs(value) or bool(generators_in(value, depth=0))


def _parts_of(value: Any) -> dict[str, Any]:
    if not _is_loader(value):
        return {".epoch": FoundCount(value, "epoch")} if _counts_epochs(value) else {"": FoundGenerator(value)}
    parts: dict[str, Any] = {".iteration": FoundCount(value, "iteration")} if is_prepared(value) else {}
    workers = persistent_workers_of(value)
    return parts if workers is None else parts | {"": workers}


def _children(value: Any) -> Iterable[tuple[str, Any]]:
    """A library's objects are not entered, except where they hold the script's data."""
    kind = type(value)
    if _is_loader(value):
        within = [(f".{name}{path}", x) for name in PARTS for path, x in generators_in(getattr(value, name))]
        layers = layers_of(value.sampler if value.batch_sampler is None else value.batch_sampler)
        return [*within, *((f".sampler{depth}", x) for depth, x in enumerate(layers) if _counts_epochs(x))]
    if issubclass(kind, torch.nn.Module):
        return [
            (f".{name}.{key}".replace("..", "."), x)
            for name, layer in value.named_modules()
            for key, x in [("ddp", layer), *vars(layer).items()]
            if key not in _OF_EVERY_MODULE and issubclass(type(x), (DistributedDataParallel, *randomness.GENERATORS))
        ]
    if kind in (list, tuple, dict):
        items = (value.items() if kind is dict else enumerate(value)) if len(value) <= MAX_ENTRIES else ()
        return [(f"[{key}]", x) for key, x in items if type(key) in (str, int)]
    module = sys.modules.get(kind.__module__)
    if kind in (SimpleNamespace, argparse.Namespace) or (module and source_of(vars(module)) != "library"):
        return [(f".{key}", x) for key, x in (attributes_of(value) or {}).items()]
    return ()
