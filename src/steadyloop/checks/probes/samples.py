"""Find the tensors of a batch and their samples, and measure the range of each sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from steadyloop.checkpoint.shards import local
from steadyloop.data.batches import fields_of
from steadyloop.data.pieces import Unjoined

_DEEPEST = 8


class Part(NamedTuple):
    name: str
    tensor: torch.Tensor
    dim: int | None  # along which it has its samples
    places: Sequence[int] | None  # of those samples in the batch. Without a `dim`, of the one that it belongs to.


def is_readable(x: Any) -> bool:
    """Whether it is a dense tensor with values. FSDP2 frees the memory of some that keep their shape."""
    if not isinstance(x, torch.Tensor) or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_meta or x.is_quantized)
    return is_dense and x.numel() > 0 and x.untyped_storage().nbytes() > 0


def parts_of(value: Any, name: str, count: int | None, depth: int = 0) -> Iterator[Part]:
    """The tensors in a batch of `count` samples, if that is known. A loader's count also says how they are laid out."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize <= 8:
        value = torch.from_numpy(value.astype(np.float64))
    if isinstance(value, torch.Tensor):
        if is_readable(value := local(value)):
            dim = _sample_dim(value, count)
            yield Part(name, value, dim, None if dim is None else range(value.shape[dim]))
    elif type(value) is Unjoined:
        start = 0
        for piece, size in zip(value.parts, value.sizes.values(), strict=False):
            for part in parts_of(piece, name, size, depth + 1):
                yield part._replace(places=part.places and [start + place for place in part.places])
            start += size
    elif depth < _DEEPEST and (samples := _listed(value, count)) is not None:
        for place, sample in enumerate(samples):
            for part in parts_of(sample, name, 0, depth + 1):
                yield Part(part.name, part.tensor, None, [place])
    elif depth < _DEEPEST:
        for key, item in _fields(value).items():
            yield from parts_of(item, f"{name}[{key!r}]", count, depth + 1)


def _fields(value: Any) -> Any:
    if (fields := fields_of(value)) is not None:
        return fields
    if hasattr(type(value), "to_dict") and hasattr(type(value), "num_nodes"):  # a graph of PyTorch Geometric
        return value.to_dict()
    return {key: x for key, x in getattr(value, "__dict__", {}).items() if isinstance(x, torch.Tensor)}


def _sample_dim(x: torch.Tensor, count: int | None) -> int | None:
    if count is None:
        return 0 if x.ndim else None
    fitting = [dim for dim, size in enumerate(x.shape[:2]) if size == count]
    return fitting[-1 if getattr(count, "is_time_first", False) else 0] if fitting else None


def _listed(value: Any, count: int | None) -> Sequence[Any] | None:
    """The samples of what holds them one by one."""
    if isinstance(value, PackedSequence):
        return list(unpack_sequence(value))
    if hasattr(type(value), "to_data_list"):
        return list(value.to_data_list())
    if type(value) not in (list, tuple) or len(value) != count:
        return None
    are_fields = all(part.dim is not None for item in value for part in parts_of(item, "", count, _DEEPEST - 2))
    return value if getattr(count, "has_lists", False) or not are_fields else None


def measure(part: Part) -> dict[str, list[Any]]:
    """For each sample: its least and greatest finite value, and which other values it holds."""
    x = part.tensor.detach()
    x = x if x.dtype == torch.float64 else x.float()
    rows = x.reshape(1, -1) if part.dim is None else x.movedim(part.dim, 0).reshape(x.shape[part.dim], -1)
    found = {"NaN": rows.isnan(), "inf": rows.isposinf(), "-inf": rows.isneginf()}
    flags = zip(*(mask.any(1).tolist() for mask in found.values()), strict=True)
    return {
        "low": _rounded(rows.nan_to_num(math.inf, math.inf, math.inf).amin(1)),
        "high": _rounded(rows.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1)),
        "holds": [[kind for kind, flag in zip(found, row, strict=True) if flag] for row in flags],
    }


def _rounded(values: torch.Tensor) -> list[float | None]:
    return [float(f"{x:.7g}") if math.isfinite(x) else None for x in values.tolist()]
