"""Put a tree from `flattening` back into the objects. It imports nothing, and calls no constructor of the user's."""

from __future__ import annotations

import random
import re
import types
from collections import deque
from collections.abc import Container, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from steadyloop.checkpoint import anatomy, classes
from steadyloop.checkpoint.anatomy import MAPPINGS, MAX_NAMED, SetUp, base_of, role_of
from steadyloop.checkpoint.blocks import available_device, is_vast
from steadyloop.checkpoint.flattening import FORM, GONE, ITEMS, KIND, KINDS, NUMBER, STATE, WAS
from steadyloop.checkpoint.objects import load_state
from steadyloop.errors import CheckpointError
from steadyloop.randomness import GENERATORS

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
_NESTED = (dict, tuple)


class Refiller:
    """The states of the inner objects with the ids `others` are not loaded, but put in `left`."""

    def __init__(self, name: str, set_up: SetUp, excluded: re.Pattern[str] | None, others: Container[int]) -> None:
        self._name, self._set_up, self._excluded, self._others = name, set_up, excluded, others
        self.left: dict[int, Any] = {}
        self._shared: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self._classes: dict[str, type] = {}
        self._read_only: list[tuple[str, Any, Any]] = []

    def whole(self, state: Any, root: Any) -> None:
        if not isinstance(state, Mapping) or KINDS not in state or state.get(WAS) != "":
            raise CheckpointError("it was not saved through sl.attributes")
        self._kinds = state[KINDS]
        self._value(dict(state), root, "")
        for path, live, saved in self._read_only:  # They may be views of what has been restored since.
            if live.tobytes() != saved.tobytes():
                self._refuse(path, "is read-only, and was saved with other values")

    def _value(self, node: Any, here: Any, path: str) -> Any:
        """`here` is what the object has at this path now."""
        if type(node) is tuple:
            return tuple(self._items(node, here, path))
        if type(node) is not dict:
            return node
        kind = self._kinds[node[KIND]]
        if kind == "excluded":
            return here
        if kind == "same":
            return self._shared[node[STATE]]
        if kind == "view":
            return _view(self._value(node["base"], None, f"{path}.base"), *node[FORM])
        live = self._counterpart(node, kind, here, path) if WAS in node else None
        if live is None and (live := self._blank(node, kind, path)) is tuple:
            live = tuple.__new__(self._class(kind, path), self._items(node[ITEMS], here, path))
        if NUMBER in node:
            self._shared[node[NUMBER]] = live
        self._fill(live, node, kind, live if WAS in node else here, path)
        return live

    def _counterpart(self, node: dict[str, Any], kind: str, here: Any, path: str) -> Any:
        """The object that this start's set-up has made in place of the saved one, if any."""
        live = self._set_up.parts.get(node[WAS], here)
        if role_of(type(live)) == "value" or id(live) in self._claimed:
            return None
        self._claimed.add(id(live))
        role, name = role_of(type(live)), anatomy.class_name(type(live)).partition(":")[2]
        if kind not in ("untouched", "objects" if role == "array" and live.dtype == object else role):
            saved = kind.partition(":")[2].partition("#")[0]
            if saved != name:
                self._refuse(path, f"was saved as {saved or kind!r}, and is now a {name}")
        return live

    def _class(self, kind: str, path: str) -> Any:
        if kind not in self._classes:
            module, _, name = kind.partition(":")
            cls = self._set_up.classes.get(kind) or classes.find_class(module, name.partition("(")[0])
            if cls is None or anatomy.class_name(cls) != kind.partition("#")[0]:
                self._refuse(path, f"is a {module}.{name}, and no such class is loaded. Import or define it first")
            is_plain = role_of(cls) in ("object", "stateful") and base_of(cls) in anatomy.BASES
            if cls not in GENERATORS and (not is_plain or classes.has_finalizer(cls)):
                self._refuse(path, f"is a {module}.{name}, which cannot be made without running its code")
            self._classes[kind] = cls
        return self._classes[kind]

    def _blank(self, node: dict[str, Any], kind: str, path: str) -> Any:
        """A new object to fill. For a tuple, which cannot be filled, that type."""
        if kind == "array":
            return node["values"]
        if kind == "objects":
            return np.empty(len(node[ITEMS]), object).reshape(node[FORM]).copy()
        if ":" not in kind:
            self._refuse(path, "was made by the set-up, which no longer makes it")
        cls = self._class(kind, path)
        if cls in GENERATORS:
            return _generator(cls, node)
        if (base := base_of(cls)) is tuple:
            return tuple
        blank = base.__new__(cls)
        if base is deque:
            deque.__init__(blank, (), node[FORM])
        return blank

    def _fill(self, live: Any, node: dict[str, Any], kind: str, here: Any, path: str) -> None:
        if kind == "array":
            self._fill_array(live, node, path)
        elif kind == "objects":
            self._require_same(path, "shape", node[FORM], list(live.shape))
            for index, item in enumerate(self._items(node[ITEMS], here, path)):
                live[np.unravel_index(index, live.shape)] = item
        elif kind == "stateful" and id(live) in self._others:
            self.left[id(live)] = node[STATE]
        elif kind == "stateful" or (kind != "untouched" and type(live) in GENERATORS):
            try:
                load_state(live, node[STATE])
            except CheckpointError as error:
                self._refuse(path, f"cannot be loaded: {error}")
            if (sequence := anatomy.seed_sequence(live) if FORM in node else None) is not None:
                spawned = {"n_children_spawned": node[FORM]["n_children_spawned"]}
                sequence.__init__(**sequence.state | spawned)  # type: ignore[misc]  # It has no setter.
        elif kind == "fixed":
            cells = anatomy.cells_of(live) if isinstance(live, types.FunctionType) else {}
            for name, value in self._fields(node, anatomy.fields_of(live), path).items():
                if name in cells:
                    cells[name].cell_contents = value
        elif kind != "untouched":
            self._fill_object(live, node, here, path)

    def _fill_array(self, live: Any, node: dict[str, Any], path: str) -> None:
        saved = node["values"]
        if live is saved:
            return
        if (
            isinstance(live, torch.Tensor)
            and list(live.shape) == node[FORM] != list(saved.shape)
            and not is_vast(saved)
        ):
            live.grad, live.data = None, torch.empty_like(saved, device=live.device)  # Training has resized it.
        self._require_same(path, "shape", list(saved.shape), list(live.shape))
        self._require_same(path, "dtype", saved.dtype, live.dtype)
        if isinstance(live, np.ndarray):
            if live.flags.writeable:
                live[...] = saved
            else:
                self._read_only.append((path, live, saved))
        elif live.layout != torch.strided or 0 not in live.stride() or not torch.equal(live, saved.to(live.device)):
            with torch.inference_mode(live.is_inference()):
                live.detach().copy_(saved)

    def _fill_object(self, live: Any, node: dict[str, Any], here: Any, path: str) -> None:
        base, cls = base_of(type(live)), type(live)
        before = classes.attributes(here) if type(here) is cls else {}
        fields = self._fields(node, before, path)
        # An attribute that the checkpoint knows nothing of is new in the script, and stays as the set-up made it.
        added = set(self._set_up.forms.get(id(live), ())).difference(node.get(GONE, ())) if before else ()
        for name, value in before.items():
            if name not in fields and (name in added or anatomy.is_clock(cls, name) or self._skips(path, name)):
                fields[name] = value
        if fields or before:
            classes.replace_attributes(live, fields)
        if base is deque:
            self._require_same(path, "maxlen", node[FORM], live.maxlen)
        if base in MAPPINGS:
            items = self._items(node[ITEMS], here, path)
            base.clear(live)
            for key, item in zip(node[ITEMS], items, strict=True):
                base.__setitem__(live, key, item)
        elif base in (list, deque, set, bytearray):
            items = self._items(node[ITEMS], here, path) if base in (list, deque) else node[ITEMS]
            base.clear(live)
            (set.update if base is set else base.extend)(live, items)

    def _skips(self, path: str, name: str) -> bool:
        return bool(self._excluded and self._excluded.fullmatch(f"{path}.{name}"))

    def _fields(self, node: dict[str, Any], before: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {
            name: self._value(x, before.get(name), f"{path}.{name}") if type(x) in _NESTED else x
            for name, x in node.items()
            if name[0] not in "@[" and not self._skips(path, name)
        }

    def _items(self, nodes: Any, here: Any, path: str) -> list[Any]:
        count, items = anatomy.items_of(here) if here is not None else (0, ())
        before = dict(items) if count <= MAX_NAMED or self._excluded else {}
        pairs = nodes.items() if type(nodes) is dict else enumerate(nodes)
        return [self._value(x, before.get(key), f"{path}[{key!r}]") if type(x) in _NESTED else x for key, x in pairs]

    def _require_same(self, path: str, what: str, saved: Any, now: Any) -> None:
        if saved != now:
            self._refuse(path, f"was saved with the {what} {saved}, and now has {now}")

    def _refuse(self, path: str, problem: str) -> NoReturn:
        raise CheckpointError(f"{self._name}{path} {problem}")


def _generator(cls: type, node: dict[str, Any]) -> Any:
    if cls is random.Random:
        return random.Random(0)
    if cls is torch.Generator:
        return torch.Generator(available_device(node[FORM]))
    seed = node.get(FORM, {})
    sequence = np.random.SeedSequence(seed.get("entropy", 0), spawn_key=seed.get("spawn_key", ()))
    return cls(_BIT_GENERATORS[node[STATE]["bit_generator"]](sequence))


def _view(whole: Any, offset: int, shape: list[int], strides: list[int]) -> Any:
    """Both libraries check that it stays within the memory."""
    if isinstance(whole, torch.Tensor):
        return whole.detach().as_strided(shape, strides, whole.storage_offset() + offset)
    if whole.dtype.hasobject or offset < 0:
        raise ValueError("a view lies outside the numbers of its array")
    return np.ndarray(shape, whole.dtype, whole, offset, strides)
