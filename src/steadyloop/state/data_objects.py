"""Find the samplers, datasets and collators that have state, and the tracked values that they read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.encoding import copy_value, tensor_bytes
from steadyloop.checkpoint.inner import is_foreign, is_stepped
from steadyloop.checkpoint.objects import load_state, state_of
from steadyloop.data.reach import Reach, attributes_of, has_state
from steadyloop.data.sampler_state import Stateful
from steadyloop.data.samplers import layers_of
from steadyloop.data.settings import LoaderSettings
from steadyloop.randomness import GENERATORS
from steadyloop.state.saved_state import SavedState, containers_in

PREFIX = "data:"  # of the names under which they are saved
MAX_REWOUND_BYTES = 256 << 20
_MAX_LEVELS, _MAX_ENTRIES = 4, 16


def stateful_data(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Among the script's variables and within its loaders, by path. A stream's state is its loader's business."""
    for name, value in variables:
        yield from _search(name, value, 0, False)


def _search(path: str, value: Any, level: int, in_loader: bool) -> Iterator[tuple[str, Any]]:
    kind, entries = type(value), list[tuple[str, Any]]()
    if issubclass(kind, (LoaderSettings, DataLoader)):
        attributes, in_loader = vars(value), True
        entries = [(f".{key}", attributes.get(key)) for key in ("dataset", "sampler", "batch_sampler", "collate_fn")]
    elif kind in (list, tuple, dict) and len(value) <= _MAX_ENTRIES and (in_loader or level < 2):
        items = value.items() if kind is dict else enumerate(value)
        entries = [(f"[{key}]", item) for key, item in items if type(key) in (str, int) and "@" not in str(key)]
    elif not issubclass(kind, (nn.Module, IterableDataset, type, str, int, float)):
        is_data = in_loader or issubclass(kind, Dataset) or hasattr(kind, "__iter__") or "Collat" in kind.__name__
        if (
            is_data
            and has_state(value)
            and is_foreign(value)
            and not is_stepped(value)
            and not issubclass(kind, Mapping)
        ):
            yield path, value
        if is_data or path == "self":
            in_loader = in_loader or issubclass(kind, Dataset)
            entries = [(f".{key}", item) for key, item in (attributes_of(value) or {}).items()]
    for step, item in entries if level < _MAX_LEVELS else ():
        yield from _search(path + step, item, level + 1, in_loader)


def read_by(reach: Reach, tracked: Mapping[str, Any]) -> dict[str, Any]:
    """The tracked objects within a reach. A tensor counts also if a view of it is."""
    identities, memory = set(map(id, reach.values)), set(map(_memory, reach.values)) - {0}
    return {
        name: value
        for name, value in tracked.items()
        if (
            id(getattr(value, "owner", value) if name.startswith(PREFIX) else _meant(value)) in identities
            or _memory(value) in memory
        )
        and not isinstance(value, GENERATORS)
    }


def _meant(value: Any) -> Any:
    return value.value if isinstance(value, Attributes) else value


def _memory(value: Any) -> int:
    if type(value) is np.ndarray:
        return int(value.ctypes.data)
    return value.data_ptr() if type(value) is torch.Tensor and value.layout == torch.strided else 0


class _Tracked:
    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        return copy_value(state_of(self.value), "a data object")

    def load_state_dict(self, state: Any) -> None:
        load_state(self.value, state)


class _RunState:
    def __init__(self, state: dict[Any, Any]) -> None:
        self._state = state

    def state_dict(self) -> Any:
        return SavedState.of(self._state, containers_in(self._state)).stored()

    def load_state_dict(self, state: Any) -> None:
        SavedState.from_stored(state).restore(self._state)


def sampler_sources(
    loader: LoaderSettings | DataLoader[Any], tracked: Mapping[str, Any], state: dict[Any, Any]
) -> dict[str, Any]:
    """The tracked state that a loader's sampler has or reads, in the form that `Feed` takes. Each pass copies it."""
    layers = list(layers_of(loader.sampler if loader.batch_sampler is None else loader.batch_sampler))
    if not layers:
        return {}
    sources: dict[str, Any] = {}
    for name, value in read_by(reach := Reach(layers), tracked).items():
        if type(value) is Stateful:
            sources[name] = Stateful(value.owner, is_tracked=True)
        elif not any(value is layer for layer in layers) and _is_worth_copying(value):
            sources[name] = _Tracked(value)
    known = {id(source.owner) for source in sources.values() if type(source) is Stateful}
    for depth, layer in enumerate(layers):
        if id(layer) not in known and has_state(layer) and _is_worth_copying(layer):
            sources[f"@{depth}"] = Stateful(layer)
    parts = {id(state), *map(id, containers_in(state).values())}
    if state and (reach.reads_run_state or not parts.isdisjoint(map(id, reach.values))):
        sources |= {"@state": source} if _is_worth_copying(source := _RunState(state)) else {}
    return sources


def readers_among(owners: list[Any], tracked: Mapping[str, Any], whole: bool = True) -> list[Any]:
    """The tracked objects among those that this process reads through, and if `whole` the data objects within them."""
    found = read_by(Reach(owners), tracked).values()
    return [
        _Tracked(x) for x in found if (whole and type(x) is Stateful) or any(_meant(x) is owner for owner in owners)
    ]


def _is_worth_copying(value: Any) -> bool:
    try:
        return tensor_bytes(state_of(value)) <= MAX_REWOUND_BYTES
    except Exception:  # Nobody may have meant its state dict to be called, or saved.
        return False
