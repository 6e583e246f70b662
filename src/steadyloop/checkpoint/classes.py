"""Find and refill a user's named tuples, enums and dataclasses without importing or running their code."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any


def find_class(module: str, name: str) -> type | None:
    """Look among loaded modules, through their dicts: a lazy module's `__getattr__` would import."""
    found: Any = sys.modules.get(module)
    for piece in name.split("."):
        if issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(piece)
        elif issubclass(type(found), type):
            found = vars(found).get(piece)
        else:
            return None
    return found if issubclass(type(found), type) else None


def has_finalizer(cls: type) -> bool:
    return inspect.getattr_static(cls, "__del__", None) is not None


def kind_of(cls: type) -> str | None:
    """Which of the three kinds this is, or None if building one could run the class's own code."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if has_finalizer(cls):
        return None
    if issubclass(cls, tuple):
        named = isinstance(inspect.getattr_static(cls, "_fields", None), tuple)
        inherited = all(getattr(cls, name) is getattr(tuple, name) for name in ("__hash__", "__eq__"))
        return "namedtuple" if named and inherited else None
    if not isinstance(inspect.getattr_static(cls, "__dataclass_fields__", None), dict):
        return None
    try:
        object.__new__(cls)
    except TypeError:  # A base written in C, such as dict, has content that no attribute shows.
        return None
    return "dataclass"


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> dict[str, Any]:
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType) and name != "__dict__"}


def attributes(instance: Any) -> dict[str, Any]:
    """Everything an instance holds, in slots or in its dict."""
    cls: type = type(instance)
    slotted = {name: getattr(instance, name) for name in _slots(cls) if hasattr(instance, name)}
    return {**slotted, **getattr(instance, "__dict__", {})}


def attribute_names(cls: type) -> Callable[[Any], tuple[str, ...]]:
    """A quick way to the keys of `attributes`, for many instances."""
    if _slots(cls):
        return lambda instance: tuple(attributes(instance))
    return lambda instance: tuple(getattr(instance, "__dict__", ()))


def getter(cls: type, name: str) -> Callable[[Any], Any]:
    """A quick way to one value of `attributes`."""
    return _slots(cls)[name].__get__ if name in _slots(cls) else lambda instance: vars(instance)[name]


def refill(cls: type, values: dict[str, Any]) -> object:
    """Undo `attributes`, bypassing `__init__`, `__setattr__` and properties."""
    instance: object = object.__new__(cls)
    _set_attributes(instance, values)
    return instance


def replace_attributes(instance: object, values: dict[str, Any]) -> None:
    """As `refill`, for an instance that exists. It loses the attributes that are not among the values."""
    cls: type = type(instance)
    for name in _slots(cls).keys() - values.keys():
        with contextlib.suppress(AttributeError):  # It was not set.
            _slots(cls)[name].__delete__(instance)
    if cls.__dictoffset__:
        object.__getattribute__(instance, "__dict__").clear()
    _set_attributes(instance, values)


def _set_attributes(instance: object, values: dict[str, Any]) -> None:
    cls: type = type(instance)
    slots = _slots(cls)
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            object.__getattribute__(instance, "__dict__")[name] = value
