"""Find the state that a script holds outside its checkpoints, by the names of its variables."""

from __future__ import annotations

import contextlib
import inspect
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from steadyloop.checkpoint.modules import module_of
from steadyloop.checkpoint.objects import Bundle, all_members, state_of
from steadyloop.checkpoint.optimizers import local_optimizer
from steadyloop.checks.checksums import checksum
from steadyloop.checks.libraries import source_of
from steadyloop.checks.references import CONTAINERS, Search, attribute_parts, held_by
from steadyloop.data.cycle import Cycle
from steadyloop.data.sampler_state import Stateful
from steadyloop.metrics.torch_metrics import is_metric, metric_states
from steadyloop.optim.stepper import Stepper
from steadyloop.randomness import GENERATORS

MAX_FINDS = 500  # objects of each kind
MAX_VALUES = 5000
MAX_IN_PACKAGE = 5000  # objects, from the globals of one imported package
_WRAPPERS = tuple(str(Path(__file__).parent.parent / name) for name in ("run", "checks", "classic"))
_PRIVATE = re.compile(r"\._")
Variables = list[tuple[str, Any]]


class VariableScanner:
    """Looks again and again, and notices which objects have changed since the last look."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Any, str]] = {}  # Holding each object keeps its id from being used again.

    def look(self, tracked: dict[str, Any]) -> dict[str, Any]:
        """The script's stateful `objects` other than the tracked ones, its plain `values` and its `seeds`.

        `limits` says where the search was cut short.
        """
        members = _members(tracked)
        global_generators = [getattr(draw, "__self__", None) for draw in (random.random, np.random.get_state)]
        held = held_by(tracked)
        known = set(map(id, [*_with_parts(members), *tracked.values(), *global_generators, torch.default_generator]))
        for module in filter(lambda found: found is not None, map(module_of, members)):
            known.update(map(id, _contents(module)))
        objects: dict[str, Any] = {}
        values: dict[str, str] = {}
        seeds: dict[str, int] = {}
        now, search = {}, Search(saved=set(map(id, attribute_parts(tracked.values()))))
        counts: Counter[str] = Counter()
        for name, value, is_private in _reachable(search):
            if not is_private and (plain := _plain(name, value, known)) is not None:
                if len(values) < MAX_VALUES:
                    values.setdefault(*plain)
                else:
                    search.hit(f"{MAX_VALUES:,} numbers", name)
            kind = _kind_of(value)
            if kind == "generator" and (seed := _seed_of(value)) is not None:
                seeds[name] = seed
            if kind is None or id(value) in known or name in objects:
                continue
            if is_private and kind in ("tensor", "object"):
                continue
            if counts[kind] >= MAX_FINDS:
                search.hit(f"{MAX_FINDS} objects of a kind", name)
                continue
            with contextlib.suppress(Exception):  # A state_dict that nobody meant to be called may fail.
                if (state := _state(value, known)) is not None:
                    digest = checksum(state, sampled=True)
                    now[id(value)] = value, digest
                    counts[kind] += 1
                    objects[name] = {
                        "kind": kind,
                        "type": type(value).__name__,
                        "state": digest,
                        "held": id(value) in held,
                        "changed": self._last.get(id(value), now[id(value)])[1] != digest,
                    }
        self._last = now
        return {"objects": objects, "values": values, "seeds": seeds, "limits": search.limits}


def untracked_objects(tracked: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The name and the kind of each stateful object in the script's variables that is not itself tracked."""
    members = _members(tracked)
    known = {id(x) for found in map(module_of, members) if found is not None for x in _contents(found)}
    known.update(map(id, _with_parts(members)))
    for name, value in Search().walk(frame_variables()):
        if id(value) not in known and (kind := _kind_of(value)) not in (None, "tensor", "generator"):
            contents = _contents(value) if isinstance(value, nn.Module) else []
            is_new = not contents or any(isinstance(x, torch.Tensor) and id(x) not in known for x in contents)
            has_tracked = any(isinstance(x, torch.Tensor) and id(x) in known for x in contents)
            if is_new and not has_tracked:  # Otherwise its own parts come up by themselves.
                known.update(map(id, contents))
                yield name, str(kind), value


def _members(tracked: dict[str, Any]) -> list[Any]:
    return [*all_members(tracked).values(), *attribute_parts(tracked.values())]


def _with_parts(members: list[Any]) -> list[Any]:
    """With the objects for which they stand: ZeRO's local optimizer, and a sampler that the run has found."""
    inner = (local_optimizer(x) for x in members if isinstance(x, Optimizer))
    return [*members, *inner, *(x.owner for x in members if type(x) is Stateful)]


def _reachable(search: Search) -> Iterator[tuple[str, Any, bool]]:
    """Each object's path, and whether it is a library's own business. No package can use up the script's budget."""
    own, other = _package_variables()
    closed: set[str] = set()  # the paths of objects whose class is a library's
    for found in (search.walk(frame_variables()), *(search.walk(x, MAX_IN_PACKAGE) for x in own)):
        for name, value in found:
            module = sys.modules.get(str(type(value).__module__))
            if type(module) is ModuleType and source_of(vars(module)) != "own" and not _is_meter(value):
                closed.add(name)
            yield name, value, any(name[: match.start()] in closed for match in _PRIVATE.finditer(name))
    for variables in other:
        yield from ((name, x, True) for name, x in search.walk(variables, MAX_IN_PACKAGE) if "._" not in name)


def _is_meter(value: Any) -> bool:
    """Its private sums are the script's results."""
    return str(type(value).__module__).startswith("steadyloop.classic")


def frame_variables() -> Variables:
    """The locals and globals of the script's frames, innermost first."""
    spaces: dict[int, tuple[Any, str]] = {}
    frame = inspect.currentframe()
    while frame is not None:
        # The first frame outside our loops is the script's, also if that is an installed package.
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_wrapper = frame.f_code.co_filename.startswith(_WRAPPERS) or package in ("contextlib", "tqdm", "rich")
        source = "own" if not (spaces or is_wrapper) else source_of(frame.f_globals)
        if source != "library":
            for space in (locals_of(frame), frame.f_globals):
                spaces.setdefault(id(space), (space, "__" if source == "own" else "_"))
        frame = frame.f_back
    return [item for space, hidden in spaces.values() for item in _named(space, "", hidden)]


def locals_of(frame: FrameType) -> Any:
    """Before Python 3.13 a function's frame keeps the dict that it hands out, and with it what the script deletes."""
    space = frame.f_locals
    if type(space) is not dict or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return space
    copy = dict(space)
    if sys.gettrace() is None and sys.getrefcount(space) <= 3:  # Neither a debugger nor `locals()` has it.
        space.clear()
    return copy


def _package_variables() -> tuple[list[Variables], list[Variables]]:
    """The globals of each package beside the script, and the public ones of each that may be a library."""
    packages: dict[str, dict[str, Variables]] = {"own": {}, "other": {}}
    for name, module in sys.modules.copy().items():  # Another thread may import during list(...).
        space = vars(module) if type(module) is ModuleType else {}
        if space.get("__name__") != "__main__" and (source := source_of(space)) != "library":  # That has a frame.
            found = _named(space, f"{name}.", "__" if source == "own" else "_")
            packages[source].setdefault(name.partition(".")[0], []).extend(found)
    return list(packages["own"].values()), list(packages["other"].values())


def _named(space: Any, prefix: str, hidden: str) -> Variables:
    return [(f"{prefix}{name}", x) for name, x in list(space.items()) if not str(name).startswith(hidden)]


def _plain(name: str, value: Any, known: set[int]) -> tuple[str, str] | None:
    """The name and the text of a number, of None, or of a container's length."""
    kind = type(value)
    if issubclass(kind, (*CONTAINERS, set)):
        return None if issubclass(kind, tuple) else (f"len({name})", str(len(value)))
    if issubclass(kind, (np.number, np.bool_)):
        return name, repr(value.item())
    if kind is torch.Tensor and not value.dim() and not value.is_meta and id(value) not in known:
        return name, repr(value.item())
    if value is None or kind in (bool, float) or (kind is int and value.bit_length() < 256):
        return name, repr(value)
    return None


def _contents(module: Any) -> list[Any]:
    return [*module.modules(), *module.parameters(), *module.buffers()]


def _kind_of(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, GENERATORS):
        return "generator"
    if issubclass(kind, (torch.Tensor, np.ndarray)):
        return "tensor"
    if is_metric(value):
        return "metric"
    if issubclass(kind, (Stepper, Bundle)) or not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return None
    if re.search("EMA|Ema(?![a-z])|MovingAverage|AveragedModel", kind.__name__):
        return "average"
    kinds = {nn.Module: "module", Optimizer: "optimizer", torch.amp.GradScaler: "scaler", Cycle: "cycle"}
    is_scheduler = any("Scheduler" in base.__name__ for base in kind.__mro__)
    return next(
        (word for base, word in kinds.items() if issubclass(kind, base)), "scheduler" if is_scheduler else "object"
    )


def _state(value: Any, known: set[int]) -> Any:
    """What of the object's state is not known yet. A module's parts become known, and so are not listed again."""
    if not isinstance(value, nn.Module):
        return state_of(value)
    tensors = [x for x in _contents(value) if isinstance(x, torch.Tensor) and id(x) not in known]
    known.update(map(id, _contents(value)))
    return metric_states(value) if is_metric(value) else tensors or None


def _seed_of(generator: Any) -> int | None:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    bits = getattr(generator, "bit_generator", None)
    sequence = getattr(bits, "seed_seq", getattr(bits, "_seed_seq", None))  # It is public from NumPy 1.25 on.
    entropy = getattr(sequence, "entropy", None)
    return entropy if isinstance(entropy, int) else None
