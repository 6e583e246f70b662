"""Turn a graph of plain objects into a tree of data that the encoder takes. `refilling` reverses this.

Values, plain tuples, and the arrays that training has made stand for themselves. Anything else is a node: a dict of
its attributes, with its items under ITEMS and these marks. The root lists the kinds, so that a node needs only a
number, and a long list of nodes is packed by column.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from steadyloop.checkpoint import anatomy, classes
from steadyloop.checkpoint.anatomy import MAPPINGS, MAX_DEPTH, PLAIN, SetUp, base_of, is_value, role_of
from steadyloop.checkpoint.inner import is_stepped
from steadyloop.checkpoint.objects import state_of
from steadyloop.checkpoint.packing import MIN_ITEMS
from steadyloop.distributed.parallel import is_sharded
from steadyloop.errors import UnstorableError

KIND, KINDS = "@", "@kinds"
WAS = "@was"  # its path in the set-up
NUMBER = "@number"  # of an object that is met again, as a node of the kind "same"
GONE = "@gone"  # the set-up's attributes that training has deleted
STATE, FORM = "@state", "@form"
ITEMS = "[]"
_LATE = "training has made it, and a resume could not. Make it before the loop"
_LATE_CODE = "training has put it there, and checkpoints hold no code. Let the object hold it before the loop"
_SHARDED = "it is sharded. Pass it to run.track by itself"


class Flattener:
    def __init__(self, name: str, set_up: SetUp, excluded: re.Pattern[str] | None) -> None:
        self._name, self._set_up, self._excluded = name, set_up, excluded
        self._class_names = {cls: name for name, cls in set_up.classes.items()}
        self._kinds: dict[str | type, int] = {}
        self._buildable: set[type] = set()
        self._nodes: dict[int, dict[str, Any]] = {}
        self._shared = 0

    def whole(self, root: Any) -> dict[str, Any]:
        node = self._node(root, "", 0)
        names = [x if isinstance(x, str) else self._class_names.get(x) or anatomy.class_name(x) for x in self._kinds]
        return {**node, KINDS: names}

    def _kind(self, kind: str | type) -> int:
        return self._kinds.setdefault(kind, len(self._kinds))

    def _node(self, value: Any, path: str, depth: int) -> Any:
        if self._excluded and self._excluded.fullmatch(path):
            return {KIND: self._kind("excluded")}
        cls, key = type(value), id(value)
        role, was = role_of(cls), self._set_up.paths.get(key)
        if role == "array" and was is None and (cls is not np.ndarray or value.dtype != object):
            return self._new_array(value, path, depth)
        if role == "value" or (role in ("fixed", "native") and is_value(value)):
            return self._key(value, path) if cls is frozenset else value
        if (first := self._nodes.get(key)) is not None:
            if NUMBER not in first:
                first[NUMBER], self._shared = self._shared, self._shared + 1
            return {KIND: self._kind("same"), STATE: first[NUMBER]}
        if depth > MAX_DEPTH:
            self._refuse(value, path, f"it is nested more than {MAX_DEPTH} levels deep. Keep such a chain in a list")
        if cls is tuple:
            return tuple(self._items(value, path, depth + 1))
        node: dict[str, Any] = {KIND: 0} if was is None else {KIND: 0, WAS: was}
        if not isinstance(value, tuple):  # Whether equal tuples are one is up to the interpreter.
            self._nodes[key] = node
        if was is not None and path and self._set_up.is_untouched(value):
            node[KIND] = self._kind("untouched")
        else:
            is_opened = role == "stateful" and (was is None or not path)
            node[KIND] = self._kind(self._fill(node, "object" if is_opened else role, value, path, depth + 1))
        return node

    def _fill(self, node: dict[str, Any], role: str, value: Any, path: str, depth: int) -> str | type:
        """Give the node its content, and return its kind."""
        is_new = WAS not in node
        if role == "object":
            return self._object(node, value, path, depth)
        if role == "native":
            self._refuse(value, path, "its state is not in attributes, as with a file, an iterator or a native library")
        if role == "fixed":
            if is_new:
                self._refuse(value, path, _LATE_CODE)
            node |= self._fields(value, path, depth)
        elif role == "generator":
            node[STATE] = state_of(value)
            if isinstance(value, torch.Generator):
                node[FORM] = value.device.type
            elif (sequence := anatomy.seed_sequence(value)) is not None:
                node[FORM] = sequence.state if is_new else {"n_children_spawned": sequence.n_children_spawned}
            return type(value)
        elif role == "stateful":
            groups = getattr(value, "param_groups", ())
            tensors = value.parameters() if isinstance(value, nn.Module) else (x for g in groups for x in g["params"])
            if any(map(is_sharded, tensors)):
                self._refuse(value, path, _SHARDED)
            node[STATE] = state_of(value)
        elif isinstance(value, np.ndarray) and value.dtype == object:
            node |= {FORM: list(value.shape), ITEMS: self._items(value, path, depth + 1)}
            return "objects"
        elif is_sharded(value):
            self._refuse(value, path, _SHARDED)
        else:
            data = np.asarray(value) if isinstance(value, np.ndarray) else value
            node |= {FORM: self._set_up.forms.get(id(value)), "values": data}
        return role

    def _object(self, node: dict[str, Any], value: Any, path: str, depth: int) -> type:
        cls = type(value)
        base = base_of(cls)
        if WAS not in node and cls not in self._buildable:
            self._require_buildable(value, path)
        if base is not cls or base in MAPPINGS or hasattr(value, "__dict__"):
            node |= self._fields(value, path, depth)
        if WAS in node and (gone := [x for x in self._set_up.forms.get(id(value), ()) if x not in node]):
            node[GONE] = [name for name in gone if not self._is_excluded(f"{path}.{name}")]
        if base in MAPPINGS:
            keys = (key if type(key) in PLAIN else self._key(key, path) for key in base.keys(value))
            node[ITEMS] = dict(zip(keys, self._items(value, path, depth + 1), strict=True))
        elif base in (tuple, list, deque):
            node[ITEMS] = self._items(value, path, depth + 1)
            if base is deque:
                node[FORM] = value.maxlen
        elif base is set:
            node[ITEMS] = {self._key(member, path) for member in set.__iter__(value)}
        elif base is bytearray:
            node[ITEMS] = bytes(value)
        return cls

    def _require_buildable(self, value: Any, path: str) -> None:
        cls = type(value)
        if is_stepped(value) or base_of(cls) not in anatomy.BASES:
            self._refuse(value, path, _LATE)
        if classes.has_finalizer(cls):
            self._refuse(value, path, "training has made it, and its class has a __del__. Make it before the loop")
        if cls not in self._class_names and classes.find_class(cls.__module__, cls.__qualname__) is not cls:
            self._refuse(value, path, "its class cannot be found by name. Define it at the top level of a module")
        self._buildable.add(cls)

    def _is_excluded(self, path: str) -> bool:
        return bool(self._excluded and self._excluded.fullmatch(path))

    def _fields(self, value: Any, path: str, depth: int) -> dict[str, Any]:
        fields = anatomy.fields_of(value)
        if self._excluded:
            fields = {name: x for name, x in fields.items() if not self._is_excluded(f"{path}.{name}")}
        for name, x in fields.items():
            if type(name) is not str or name[:1] in "@[":
                self._refuse(value, path, f"it has an attribute called {name!r}. Rename that")
            if type(x) not in PLAIN:
                fields[name] = self._node(x, f"{path}.{name}", depth)
        return fields

    def _items(self, value: Any, path: str, depth: int) -> list[Any]:
        count, items = anatomy.items_of(value)
        if count >= MIN_ITEMS and type(value) in (list, deque) and (rows := self._rows(value, path, depth)):
            return rows
        plain = () if self._excluded else PLAIN
        return [x if type(x) in plain else self._node(x, f"{path}[{key!r}]", depth) for key, x in items]

    def _rows(self, rows: Any, path: str, depth: int) -> list[Any] | None:
        """The same nodes sooner, for a buffer of tuples of one class that hold only numbers and arrays of their own."""
        cls = type(rows[0])
        if base_of(cls) is not tuple or hasattr(rows[0], "__dict__") or set(map(type, rows)) != {cls}:
            return None
        if self._excluded and re.search(r"\[|\*", self._excluded.pattern):  # It may name something within them.
            return None
        leaves = list(itertools.chain.from_iterable(map(tuple.__iter__, rows)))
        kinds = set(map(type, leaves)) - PLAIN
        if not all(x in (np.ndarray, torch.Tensor) or issubclass(x, np.generic) for x in kinds):
            return None
        arrays = [x for x in leaves if type(x) is np.ndarray or type(x) is torch.Tensor]
        if (
            any(type(x) is np.ndarray and x.dtype.hasobject for x in arrays)
            or not self._set_up.paths.keys().isdisjoint(map(id, arrays))
            or (self._set_up.arrays and not self._set_up.arrays.keys().isdisjoint(map(anatomy.memory_of, arrays)))
        ):
            return None
        first = self._node(rows[0], f"{path}[0]", depth)
        return list(rows) if cls is tuple else [{KIND: first[KIND], ITEMS: list(tuple.__iter__(x))} for x in rows]

    def _key(self, key: Any, path: str) -> Any:
        if not is_value(key):
            self._refuse(key, path, "it is or has a key or member that is no plain value. Use numbers, text or tuples")
        return key

    def _new_array(self, array: Any, path: str, depth: int) -> Any:
        """The encoder keeps the identity of these. A view of one of the set-up's arrays must stay a view."""
        if type(array) not in (np.ndarray, torch.Tensor, nn.Parameter) and not hasattr(array, "is_stored_as_tensor"):
            self._refuse(array, path, _LATE)
        whole = self._set_up.arrays.get(anatomy.memory_of(array)) if self._set_up.arrays else None
        if whole is None or whole.dtype != array.dtype or not array.nbytes:
            return array
        if isinstance(array, np.ndarray):
            offset, strides, unit = array.ctypes.data - whole.ctypes.data, array.strides, 1
        else:
            offset, strides, unit = array.storage_offset() - whole.storage_offset(), array.stride(), array.itemsize
        spans = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        low, high = offset + sum(min(x, 0) for x in spans), offset + sum(max(x, 0) for x in spans)
        if low < 0 or high * unit >= whole.nbytes:
            return array
        form = [offset, list(array.shape), list(strides)]
        return {KIND: self._kind("view"), FORM: form, "base": self._node(whole, f"{path}.base", depth + 1)}

    def _refuse(self, value: Any, path: str, reason: str) -> NoReturn:
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise UnstorableError(
            f"Cannot store {self._name}{path}, of type {kind}: {reason}. If a resume does not need its state, leave it "
            f"out with sl.attributes(..., exclude=[{path.removeprefix('.')!r}]). Otherwise give the object that "
            "holds it state_dict and load_state_dict methods."
        )
