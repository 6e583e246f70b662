"""Find the tensors in a model's arguments and results, and the memory behind them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Each tensor in nested mappings, sequences, dataclasses and distributions, once."""
    pending = [value]
    seen: dict[int, Any] = {}
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, Mapping):
            pending.extend(item.values())
        elif isinstance(item, (list, tuple)):
            pending.extend(item)
        elif isinstance(item, Distribution):
            pending.extend(vars(item).values())
        elif dataclasses.is_dataclass(item):
            pending.extend(getattr(item, field.name, None) for field in dataclasses.fields(item))


def storages_in(value: Any) -> list[torch.UntypedStorage]:
    """The storages of the dense tensors in a value. Views of one tensor give the same object."""
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]
