"""Describe and rebuild blocks: the dense tensors and arrays that hold a value's bulk data."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

Block: TypeAlias = "torch.Tensor | np.ndarray[Any, Any]"

DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
QUANTIZED = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
_OPAQUE = {dtype for name, dtype in DTYPES.items() if re.fullmatch(r"bits.*|float4.*|u?int[1-7]", name)}
_ACCELERATORS = ("cuda", "mps", "xpu", "mtia", "hpu", "npu")

PIECE = "@piece"  # the key that marks a dict as one rank's piece of a sharded tensor

# An expanded tensor up to this size is stored in full, so that other tools find its logical shape.
EXPAND_LIMIT = 16 << 20
# Restoring a slice's strides allocates its gaps too. These bound what a small file can ask for.
SPAN_FACTOR = 16
SPAN_ALLOWANCE = 256 << 20


class SpanBudget:
    """Counts the memory that one value's strides reach over, beyond the data itself."""

    def __init__(self) -> None:
        self._left = SPAN_ALLOWANCE

    def admit(self, shape: Sequence[int], byte_strides: Sequence[int], stored_bytes: int) -> bool:
        reach = sum((n - 1) * abs(step) for n, step in zip(shape, byte_strides, strict=True))
        excess = 0 if 0 in shape else max(0, reach - SPAN_FACTOR * stored_bytes)
        if excess > self._left:
            return False
        self._left -= excess
        return True


def is_vast(value: object) -> bool:
    """Whether this is an expanded or sparse tensor that would take far more memory than it has, if written out."""
    if not isinstance(value, torch.Tensor) or (dense := value.numel() * value.itemsize) <= SPAN_ALLOWANCE:
        return False
    held = math.prod(collapsed_shape(value.shape, value.stride())) if value.layout == torch.strided else value._nnz()
    return dense > SPAN_FACTOR * held * value.itemsize


def dense_strides(shape: Sequence[int], strides: Sequence[int], unit: int = 1) -> list[int]:
    """Strides without gaps or overlap that keep the dimensions' order in memory."""
    result, step = [abs(s) for s in strides], unit
    for dim in sorted(range(len(shape)), key=lambda d: (abs(strides[d]) or math.inf, -d)):
        if shape[dim] > 1:
            result[dim] = step
            step *= shape[dim]
    return result


def collapsed_shape(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The shape before `expand`."""
    return [min(n, 1) if step == 0 else n for n, step in zip(shape, strides, strict=True)]


def stored_shape(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> list[int]:
    if 0 in strides and math.prod(shape) * itemsize > EXPAND_LIMIT:
        return collapsed_shape(shape, strides)
    return list(shape)


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a block travels as: torch has no copy kernels for its bit and sub-byte types."""
    return {1: torch.uint8, 2: torch.int16}[dtype.itemsize] if dtype in _OPAQUE else dtype


def restride_tensor(
    block: torch.Tensor, shape: Sequence[int], strides: Sequence[int], device: torch.device
) -> torch.Tensor:
    """Copy a block into new memory with exactly these strides."""
    result = torch.empty_strided(shape, strides, dtype=block.dtype, device=device)
    if 0 in strides:
        distinct = collapsed_shape(shape, strides)
        result.as_strided(distinct, strides).copy_(block.as_strided(distinct, block.stride()))
        return result
    return result.copy_(block)


def restride_array(block: np.ndarray[Any, Any], strides: Sequence[int], memory: Any = None) -> np.ndarray[Any, Any]:
    """Copy an array into new memory, or into the given buffer, with exactly these strides."""
    reaches = [(n - 1) * step for n, step in zip(block.shape, strides, strict=True)] if block.size else []
    if memory is None:
        memory = np.empty(sum(map(abs, reaches)) + block.itemsize, np.uint8)
    offset = -sum(reach for reach in reaches if reach < 0)
    result = np.ndarray(block.shape, block.dtype, memory, offset, tuple(strides))
    if block.nbytes:
        np.copyto(as_raw(result), as_raw(block))
    return result


def as_raw(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """View records as plain bytes, since NumPy leaves their padding uninitialised when it copies."""
    return array.view(f"V{array.itemsize}") if array.dtype.names else array


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """A NumPy dtype as JSON."""
    if dtype.subdtype:
        return {"base": describe_dtype(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
    if dtype.names is None or dtype.fields is None:
        # longlong has int64's code but is a type of its own.
        return dtype.char if dtype.char in "qQ" and dtype.isnative else dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": list(dtype.names),
        "formats": [describe_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [next(iter(field[2:]), None) for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def rebuild_dtype(node: Any) -> np.dtype[Any]:
    """Undo `describe_dtype`. Never gives a dtype that would read stored bytes as pointers."""
    dtype: np.dtype[Any]
    if isinstance(node, str):
        dtype = np.dtype(node)
    elif "base" in node:
        dtype = np.dtype((rebuild_dtype(node["base"]), tuple(node["shape"])))
    else:
        fields: Any = {key: node[key] for key in ("names", "offsets", "titles", "itemsize", "aligned")}
        fields["formats"] = [rebuild_dtype(part) for part in node["formats"]]
        if not all(title is None or isinstance(title, str) for title in fields["titles"]):
            raise ValueError("a field's title is not text")
        dtype = np.dtype(fields)
    if dtype.hasobject:
        raise ValueError("the dtype holds Python objects")
    return dtype


def available_device(kind: str) -> torch.device:
    """The current device of this type, or the CPU if this machine has none."""
    # Looked up among loaded modules: an attribute of `torch` could import one that the file names.
    backend = sys.modules.get(f"torch.{kind}") if kind in _ACCELERATORS else None
    return torch.device(kind if backend is not None and backend.is_available() else "cpu")


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0 or tensor.is_meta or tensor.is_sparse or not tensor.is_floating_point():
        return True
    values = tensor.detach() if tensor.element_size() > 1 else tensor.detach().float()
    # None of these needs a temporary as large as the tensor. The sum settles it in one pass, unless it overflows.
    return bool(values.sum().isfinite() or torch.stack([values.amin(), values.amax()]).isfinite().all())
