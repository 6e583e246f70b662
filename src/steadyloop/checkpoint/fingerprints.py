"""Reduce a state or a batch to a fingerprint of fixed size, without waiting for a GPU."""

from __future__ import annotations

import dataclasses
import itertools
import math
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypedDict

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from steadyloop.checkpoint.schema import FINGERPRINT, Each, check
from steadyloop.checkpoint.shards import local

SAMPLED_TENSORS, SAMPLE_EACH = 8, 8
MAX_LEAVES, MAX_DEPTH, MAX_VALUES = 20_000, 8, 8
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PARTS = (torch.Tensor, np.ndarray, Mapping, list, tuple, int, float, str, bytes)
_ENDS = 256
_COPIED_BYTES = 16 << 20


class Fingerprint(TypedDict):
    kind: str  # the object's class
    bits: int  # a checksum of its tensors and arrays
    plain: int  # a checksum of its numbers and text
    sample: list[str]  # some elements, spread over its tensors. As text, since JSON has no NaN.
    values: dict[str, str]  # its first few numbers, by name
    eps: float  # the precision of the coarsest sampled tensor


def stored_prints(value: Any) -> dict[str, Fingerprint]:
    """Fingerprints by name, as read from a file. Anything else counts as none, since it is never worth a refusal."""
    try:
        check(value, Each(str, FINGERPRINT), "it")
        np.array([number for found in value.values() for number in found["sample"]], dtype=float)
    except ValueError:
        return {}
    return dict(value)


class Taken:
    """A fingerprint whose parts may still be on their way from a device.

    `whole` covers every element. Otherwise it covers a sample of a few tensors, at a cost that does not grow.
    `ordered` also notices rows that have changed places.
    """

    def __init__(self, kind: str, value: Any, *, whole: bool = True, ordered: bool = False) -> None:
        self._kind, self._eps = kind, 0.0
        leaves = list(itertools.islice(_leaves(value, "", 0, ordered), MAX_LEAVES))
        self._plain = [(name, leaf) for name, leaf in leaves if isinstance(leaf, str)]
        arrays = [leaf for _, leaf in leaves if not isinstance(leaf, str)]
        # A step count would drown the other values of a sample.
        wide = [array for array in arrays if array.ndim] or arrays
        chosen = _readable(wide[:: -(-len(wide) // SAMPLED_TENSORS) or 1])
        tensors = _readable(arrays) if whole else chosen
        self._shapes = [len(arrays), *(tuple(tensor.shape) for tensor in tensors)]
        with torch.no_grad():
            self._samples = [_spread(tensor, SAMPLE_EACH) for tensor in chosen]
            self._sums = [_sums(tensor, ordered) for tensor in tensors] if whole else []
            self._sums += [_spread(tensor, 256) for tensor in chosen] if ordered or not whole else []
        self._eps = max((torch.finfo(x.dtype).eps for x in self._samples if x.is_floating_point()), default=0.0)

    @property
    def is_ready(self) -> bool:
        """Whether `read` will not wait."""
        return all(tensor.is_cpu for tensor in (*self._samples, *self._sums))

    def read(self) -> Fingerprint:
        parts = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in (*self._samples, *self._sums)]
        for device in {tensor.device for tensor in (*self._samples, *self._sums) if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        bits = zlib.crc32(repr(self._shapes).encode())
        for part in parts:
            bits = zlib.crc32(part.reshape(-1).view(torch.uint8).numpy().data, bits)
        samples = (part.double().tolist() for part in parts[: len(self._samples)])
        return Fingerprint(
            kind=self._kind,
            bits=bits,
            plain=zlib.crc32(ascii(sorted(self._plain)).encode()),
            sample=[f"{number:.9g}" for sample in samples for number in sample],
            values={name[-60:]: text[:60] for name, text in self._plain[:MAX_VALUES]},
            eps=self._eps,
        )


def _leaves(value: Any, path: str, depth: int, is_batch: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        yield path, value
    elif isinstance(value, (int, float, np.number, np.bool_)):
        yield path, str(value)
    elif isinstance(value, (str, PurePath)):  # A node's own scratch folder is part of many a file's name.
        yield path, ascii(PurePath(value).name if str(value).startswith("/") else str(value))
    elif isinstance(value, bytes):
        yield path, f"#{zlib.crc32(value):08x}"
    elif depth < MAX_DEPTH:
        for key, item in _children(value, is_batch):
            yield from _leaves(item, f"{path}.{key}" if path else str(key), depth + 1, is_batch)


def _children(value: Any, is_batch: bool) -> Iterable[tuple[Any, Any]]:
    """None of the user's code runs for this, since a lazy mapping may draw random numbers."""
    if isinstance(value, (list, tuple, deque)):
        if len(value) > 2 * _ENDS and not is_batch:  # A replay buffer changes at its ends.
            last = zip(range(len(value) - 1, len(value) - 1 - _ENDS, -1), reversed(value), strict=False)
            return [*zip(range(_ENDS), value, strict=False), *last]
        return enumerate(value)
    if isinstance(value, dict):
        items: Iterable[tuple[Any, Any]] = itertools.islice(dict.items(value), MAX_LEAVES)
    elif isinstance(value, Mapping) or (is_batch and not callable(value)):
        # Such as a BatchEncoding, a graph or a dataclass. Other objects within it may lead to the whole dataset.
        attributes = getattr(value, "__dict__", {}).items()
        items = ((key, x) for key, x in attributes if isinstance(x, _PARTS) or dataclasses.is_dataclass(x))
    else:
        return ()
    return sorted(((key, x) for key, x in items if isinstance(key, (str, int))), key=lambda item: str(item[0]))


def _readable(arrays: Iterable[Any]) -> list[torch.Tensor]:
    return [tensor for array in arrays for tensor in _dense(array) if tensor.numel()]


def _dense(value: torch.Tensor | np.ndarray[Any, Any]) -> Sequence[torch.Tensor]:
    """Plain real tensors that hold the value. None for a kind whose elements cannot be read as words."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf" or value.itemsize > 8 or not value.dtype.isnative:
            return []
        shares = value.flags.writeable and all(step > 0 and step % value.itemsize == 0 for step in value.strides)
        if isinstance(value, np.memmap) or not shares:
            return [torch.from_numpy(np.array(value, order="C"))] if value.nbytes <= _COPIED_BYTES else []
        return [torch.from_numpy(value)]
    if is_lazy(value) or value.is_meta or value.is_nested or value.is_quantized:
        return []
    tensor = local(value.detach())
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return []
    return [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.resolve_neg()]


def _spread(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """A copy of up to `count` elements, the same ones at any memory layout."""
    if tensor.numel() <= 64 * count or tensor.is_contiguous():
        flat = tensor.reshape(-1)
        step = -(-len(flat) // count)
        picked = flat[:: step + 1 if step > 1 and step % 2 == 0 else step]  # An odd step reaches all columns.
        return picked.new_empty(picked.shape).copy_(picked)
    step = -(-tensor.numel() // count)
    positions = torch.arange(0, tensor.numel(), step + 1 - step % 2, device=tensor.device)
    sizes = [(math.prod(tensor.shape[axis + 1 :]), size) for axis, size in enumerate(tensor.shape)]
    return tensor[tuple(positions // below % size for below, size in sizes)]


def _sums(tensor: torch.Tensor, by_row: bool) -> torch.Tensor:
    """Sums of whole numbers wrap around, and so do not depend on the order in which a device adds them."""
    words = tensor.view(_WORDS[tensor.element_size()])
    if by_row and words.dim() == 1:
        return words.new_empty(words.shape).copy_(words)
    return words.sum(tuple(range(int(by_row), words.dim())), dtype=words.dtype)


def is_near(one: Fingerprint, other: Fingerprint, before: Fingerprint | None = None) -> float | None:
    """The relative difference of two samples, if rounding explains it. `before` is the state ahead of their step."""
    ours, theirs, start = (np.array((x or {"sample": []})["sample"], dtype=float) for x in (one, other, before))
    if ours.shape != theirs.shape:
        return None
    finite = np.isfinite(ours) & np.isfinite(theirs)
    gap, size = float(np.linalg.norm((ours - theirs)[finite])), float(np.linalg.norm(ours[finite]))
    allowed = max(4 * one["eps"], 1e-4 if before is None else 0.0) * size
    if before is not None:  # An update is small beside the weights, so only its own size tells a wrong one.
        update = (ours - start)[finite] if start.shape == ours.shape else ours[finite]
        allowed += 0.1 * float(np.linalg.norm(np.nan_to_num(update)))
    return gap / (size or 1.0) if gap <= allowed else None
