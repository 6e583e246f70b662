"""Say what a plain object consists of, and name the parts that a script's set-up has given it."""

from __future__ import annotations

import argparse
import datetime
import dis
import enum
import functools
import itertools
import logging
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from steadyloop.checkpoint import classes
from steadyloop.checkpoint.decoding import CONSTANTS
from steadyloop.checkpoint.digests import is_dense
from steadyloop.randomness import GENERATORS

MAX_DEPTH = 48  # as stored, where a container takes two levels
MAX_NAMED = 1024  # The items of a longer container are data, and never the set-up's.
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
MAPPINGS = (dict, OrderedDict, defaultdict)
BASES = (object, types.SimpleNamespace, tuple, list, deque, set, bytearray, *MAPPINGS)
_VALUES = (
    *(np.generic, np.dtype, torch.Size, torch.dtype, torch.device, torch.layout, enum.Enum, PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone, complex, range, slice, frozenset),
)
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
_FIXED = (*_CALLABLES, type, types.ModuleType, np.ufunc, re.Pattern, logging.Logger)
_CAPTURED = (*GENERATORS, list, dict, set, deque, np.ndarray, torch.Tensor)
_CONSTANTS = frozenset(map(id, CONSTANTS.values()))
_T = TypeVar("_T")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# RecordEpisodeStatistics' readings of a clock, which mean nothing in another process.
_GYMNASIUM_CLOCKS = frozenset({"episode_start_time", "episode_start_times", "time_queue"})


def _cached(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return functools.lru_cache(maxsize=1024)(function)


@_cached
def role_of(cls: type) -> str:
    """How its instances are saved. A `fixed` one, such as a function, can only be the one that the set-up made."""
    if cls in PLAIN or issubclass(cls, _VALUES):
        return "value"
    if cls in (np.ndarray, np.memmap) or issubclass(cls, torch.Tensor):
        return "array"
    if cls in GENERATORS:
        return "generator"
    if all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return "stateful"
    if issubclass(cls, _FIXED) or str(cls.__module__).startswith(("steadyloop.run.", "steadyloop.data.")):
        return "fixed"
    return "object" if base_of(cls) in BASES else "native"


@_cached
def base_of(cls: type) -> Any:
    """The nearest class that is not written in Python. No attribute shows what that one holds."""
    for base in cls.__mro__:
        is_built_in = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        if is_built_in or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            return base
    return object


def is_value(value: Any) -> bool:
    """Whether it cannot change, and the encoder takes it as it is."""
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_value, value))
    return role_of(type(value)) == "value" or id(value) in _CONSTANTS


def is_clock(cls: type, name: str) -> bool:
    return name in _GYMNASIUM_CLOCKS and any(str(x.__module__).startswith("gymnasium.") for x in cls.__mro__)


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, or what a function carries along that may change."""
    if isinstance(value, types.FunctionType):
        return {name: cell.cell_contents for name, cell in cells_of(value).items()}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, (types.MethodType, types.BuiltinFunctionType)):
        return {} if isinstance(value.__self__, (type, types.ModuleType)) else {"__self__": value.__self__}
    if role_of(type(value)) not in ("object", "stateful"):
        return {}
    return {name: x for name, x in classes.attributes(value).items() if not is_clock(type(value), name)}


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables of its closure that it assigns, and those that hold a container, an array or a generator."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {
        name: cell
        for name, cell in cells
        if cell != types.CellType()
        and (isinstance(cell.cell_contents, _CAPTURED) or name in _assigned(function.__code__))
    }


@functools.lru_cache(maxsize=256)
def _assigned(code: types.CodeType) -> set[str]:
    return {x.argval for x in dis.get_instructions(code) if x.opname == "STORE_DEREF"}


def items_of(value: Any) -> tuple[int, Iterable[tuple[Any, Any]]]:
    """How many items a container has, and each with its key or index. None of a subclass's code runs."""
    base = base_of(type(value))
    if base in MAPPINGS:
        return base.__len__(value), base.items(value)
    if base in (tuple, list, deque):
        return base.__len__(value), enumerate(base.__iter__(value))
    return (value.size, enumerate(value.flat)) if base is np.ndarray and value.dtype == object else (0, ())


def walk(root: Any, excluded: re.Pattern[str] | None, ends: int = 0) -> Iterator[tuple[str, Any]]:
    """Each part under its first path, at a cost that no long container adds to: of those it takes only the `ends`."""
    seen: dict[int, Any] = {}
    stack = [("", root, 0)]
    while stack:
        path, value, depth = stack.pop()
        role = role_of(type(value))
        if id(value) in seen or depth > MAX_DEPTH or (excluded and excluded.fullmatch(path)):
            continue
        yield path, value
        if role == "value" or (role == "stateful" and path):
            continue
        if not isinstance(value, tuple):
            seen[id(value)] = value
        count, items = items_of(value)
        if count > (2 * ends or MAX_NAMED):
            items = [*itertools.islice(items, ends), *_last_items(value, count, ends)]
        children = [(f"{path}.{name}", x, depth + 1) for name, x in fields_of(value).items()]
        children += [(f"{path}[{key!r}]", x, depth + 1) for key, x in items if is_value(key)]
        stack += reversed(children)


def _last_items(value: Any, count: int, ends: int) -> Iterable[tuple[Any, Any]]:
    if (base := base_of(type(value))) in MAPPINGS:
        return itertools.islice(reversed(base.items(value)), ends)
    last = deque.__reversed__(value) if base is deque else None
    get = value.item if base is np.ndarray else functools.partial(base.__getitem__, value)
    return [(index, next(last) if last else get(index)) for index in range(count - 1, count - 1 - ends, -1)]


def class_name(cls: type) -> str:
    fields = getattr(cls, "_fields", None) if issubclass(cls, tuple) else None
    return f"{cls.__module__}:{cls.__qualname__}" + (f"({','.join(fields)})" if fields else "")


def memory_of(array: Any) -> int:
    """A number that the views of one array or tensor have in common."""
    if isinstance(array, np.ndarray):
        return id(array if array.base is None else array.base)
    return array.untyped_storage().data_ptr() if type(array) is nn.Parameter or is_dense(array) else id(array)


def seed_sequence(generator: Any) -> np.random.SeedSequence | None:
    bits = getattr(generator, "bit_generator", None)
    sequence = getattr(bits, "seed_seq", getattr(bits, "_seed_seq", None))  # It is public from NumPy 1.25 on.
    return sequence if isinstance(sequence, np.random.SeedSequence) else None


def _reading(value: Any) -> str | None:
    """The content of what may differ between equal runs, as long as they leave it alone. None for anything else.

    A config names its run's folder. And gymnasium lets the system seed the generators of spaces that nobody samples.
    """
    if type(value) is argparse.Namespace:
        is_plain = all(is_value(tuple(x) if type(x) is list else x) for x in vars(value).values())
        return repr(value) if is_plain else None
    if str(type(value).__module__).startswith("omegaconf."):
        return repr(value)
    sequence = seed_sequence(value) if type(value) is np.random.Generator else None
    if sequence is None or not isinstance(sequence.entropy, int) or sequence.entropy < 1 << 64:
        return None
    is_unused = repr(type(value.bit_generator)(sequence).state) == repr(value.bit_generator.state)
    return "unused" if is_unused and not sequence.n_children_spawned else None


class SetUp:
    """The parts that exist before training, by the paths at which they were then.

    The next start builds them again, and the script may have other names for them, so they are restored in place.
    One that training has replaced must stay as it is: it may be a constant.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.parts: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.classes: dict[str, type] = {}
        self.arrays: dict[int, Any] = {}  # the largest contiguous one in each memory
        self.forms: dict[int, Any] = {}  # an array's shape, or the names of an object's attributes
        self._readings: dict[int, str] = {}
        for path, part in (*parts.items(), *(x for item in parts.items() for x in _within_module(*item))):
            self.parts[path] = part
            if id(part) not in self.paths:
                self._add(path, part)

    def _add(self, path: str, part: Any) -> None:
        role, cls = role_of(type(part)), part if isinstance(part, type) else type(part)
        if cls not in self.classes.values():
            name = class_name(cls)
            self.classes[name if name not in self.classes else f"{name}#{path}"] = cls
        if role == "value" or isinstance(part, tuple) or id(part) in _CONSTANTS:
            return
        self.paths[id(part)] = path
        if (reading := _reading(part)) is not None:
            self._readings[id(part)] = reading
        if role == "object":
            self.forms[id(part)] = list(fields_of(part))
        elif role == "array" and not nn.parameter.is_lazy(part):
            self.forms[id(part)] = list(part.shape)
            if _is_contiguous(part) and part.nbytes > getattr(self.arrays.get(memory_of(part)), "nbytes", 0):
                self.arrays[memory_of(part)] = part

    def is_untouched(self, part: Any) -> bool:
        """Whether it is a config or an unseeded generator that is still as the set-up made it."""
        return id(part) in self._readings and self._readings[id(part)] == _reading(part)


def _is_contiguous(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.flags.c_contiguous) and not array.dtype.hasobject
    return is_dense(array.detach()) and bool(array.is_contiguous())


def _within_module(path: str, module: Any) -> Iterator[tuple[str, Any]]:
    """What training may come to refer to, or to copy along with the module."""
    if isinstance(module, nn.Module):
        for prefix, layer in module.named_modules(prefix=f"{path}/"):
            fixed = {name: x for name, x in vars(layer).items() if role_of(type(x)) == "fixed"}
            yield prefix, layer
            for name, x in (*layer._parameters.items(), *layer._buffers.items(), *fixed.items()):
                yield f"{prefix}.{name}", x
