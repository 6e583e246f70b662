"""Find the random number generators that a dataset or sampler keeps, and key them like the global ones."""

from __future__ import annotations

import logging
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from steadyloop.data import keys
from steadyloop.data.reach import attributes_of
from steadyloop.randomness import GENERATORS, forked, generator_state, lent, seed_cpu, set_generator_state

MAX_DEPTH = 8
MAX_ENTRIES = 256
MAX_OBJECTS = 10_000

_OPAQUE = (str, int, float, type(None), type, ModuleType, FunctionType, torch.Tensor, logging.Logger)


class Generators:
    """The global generators, and those reachable through the attributes of `owners`."""

    def __init__(self, *owners: object) -> None:
        self._stored = list(_find(owners))

    @property
    def seed(self) -> Callable[[int], None]:
        """Seeds them all from a key. It is called for each sample, so the usual case takes no detour."""
        return self._seed_stored_too if self._stored else seed_cpu

    def _seed_stored_too(self, key: int) -> None:
        seed_cpu(key)
        for path, generator in self._stored:
            _seed(generator, keys.for_generator(key, path))

    def stored_state(self) -> list[Any]:
        return [generator_state(generator) for _, generator in self._stored]

    def set_stored_state(self, states: list[Any]) -> None:
        for (_, generator), state in zip(self._stored, states, strict=True):
            set_generator_state(generator, state)

    def borrowed(self) -> AbstractContextManager[None]:
        """`forked` for reading samples, each of which is seeded first."""
        return self._with_stored(lent()) if self._stored else lent()

    def forked(self, key: int | None = None) -> AbstractContextManager[None]:
        """Stored generators are put back too, since the training loop may share them."""
        return self._with_stored(forked(key))

    @contextmanager
    def _with_stored(self, globals_kept: AbstractContextManager[None]) -> Iterator[None]:
        with globals_kept:
            states = self.stored_state()
            try:
                yield
            finally:
                self.set_stored_state(states)


def generators_in(owner: object, depth: int = MAX_DEPTH) -> list[tuple[str, Any]]:
    """Each with its path of attributes, such as ".transform.rng". The global ones are left out."""
    shared = [torch.default_generator, *(getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))]
    found = ((path[1:].replace("@", "_"), x) for path, x in _find((owner,), depth))
    return [(path, x) for path, x in found if not any(x is other for other in shared)]


def _find(owners: tuple[object, ...], max_depth: int = MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Name each generator by its path, so that its seed does not depend on what else is found."""
    queue: deque[tuple[str, Any, int]] = deque((str(i), owner, 0) for i, owner in enumerate(owners))
    seen: dict[int, Any] = {}
    while queue and len(seen) < MAX_OBJECTS:
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), GENERATORS):
            if not isinstance(value, random.SystemRandom):
                yield path, value
        elif depth < max_depth:
            for name, child in _children(value):
                if not issubclass(type(child), _OPAQUE):
                    queue.append((f"{path}.{name}", child, depth + 1))


def _children(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, (list, tuple)):
        return list(enumerate(value)) if len(value) <= MAX_ENTRIES else []
    if issubclass(kind, dict):
        entries = value.items() if len(value) <= MAX_ENTRIES else ()
        return [(name, child) for name, child in entries if isinstance(name, (str, int))]
    if kind is MethodType:
        return [("self", value.__self__)]
    if kind is partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    return list((attributes_of(value) or {}).items())


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        kind: Any = generator.bit_generator.__class__
        generator.bit_generator.state = kind(key).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed((key & 0xFFFFFFFF, key >> 32))
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        generator.manual_seed(key)
