"""Find where two histories part, and which tensors and values of two states differ."""

from __future__ import annotations

import dataclasses
import filecmp
import itertools
import math
import os
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from steadyloop.folder.history import read_batches
from steadyloop.folder.media import media_path

if TYPE_CHECKING:
    import torch

_CHUNK = 1 << 22  # elements widened to 64 bits at a time


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to write out an integer of thousands of digits.
        return super().repr_int(x, level) if x.bit_length() <= 2048 else f"<an integer of {x.bit_length():,} bits>"


_brief = _Brief().repr


@dataclass(frozen=True)
class Parting:
    """The first value on which two histories disagree. A side that lacks the name is None.

    Where one history has ended and the other goes on, the name is "step".
    """

    step: int
    name: str
    a: Any
    b: Any

    def __str__(self) -> str:
        if self.name == "step" and None in (self.a, self.b):
            return f"only {'B' if self.a is None else 'A'} goes on, with a row at step {self.step}"
        if isinstance(self.a, dict) and self.a == self.b:
            return f"at step {self.step}, the content of {self.name} ({self.a['path']}) differs"
        a, b = ("not logged" if value is None else repr(value) for value in (self.a, self.b))
        return f"at step {self.step}, {self.name} is {a} in A and {b} in B"


def first_parting(folder_a: str | os.PathLike[str], folder_b: str | os.PathLike[str]) -> Parting | None:
    """Read two histories side by side, in constant memory, up to the first difference. None if there is none.

    `time` and names under `perf/` do not count, NaN equals NaN, and media is compared by its content.
    """
    folders = Path(folder_a).expanduser(), Path(folder_b).expanduser()
    for a, b in itertools.zip_longest(*(itertools.chain.from_iterable(_comparable_rows(x)) for x in folders)):
        if a == b and type(a) is dict:
            continue
        if a is None or b is None:
            return Parting((a or b)["step"], "step", a and a["step"], b and b["step"])
        for name in {"step": None, **a, **b}:
            if not _same_cell(a.get(name), b.get(name), folders):
                return Parting(min(a["step"], b["step"]), name, a.get(name), b.get(name))
    return None


class _WithMedia(dict[str, Any]):
    """A row that may differ from an equal one, by the content of a file."""


def _comparable_rows(folder: Path) -> Iterator[list[Any]]:
    for rows, is_plain in read_batches(folder):
        timings = {name for name in set().union(*rows) if name == "time" or name.startswith("perf/")}
        for name in timings:
            for row in rows:
                row.pop(name, None)
        if min(map(len, rows)) <= 2:  # A row of nothing but timings may exist in one run alone.
            rows[:] = [row for row in rows if len(row) > 1 + ("epoch" in row)]
        yield rows if is_plain else [_WithMedia(row) if dict in map(type, row.values()) else row for row in rows]


def _same_cell(a: Any, b: Any, folders: tuple[Path, Path]) -> bool:
    if not (isinstance(a, dict) and isinstance(b, dict)):
        return bool(a == b or (a != a and b != b))
    if (a["media"], a.get("caption")) != (b["media"], b.get("caption")):
        return False
    files = media_path(folders[0], a), media_path(folders[1], b)
    filecmp.clear_cache()  # It trusts sizes and times.
    try:
        return filecmp.cmp(*files, shallow=False)
    except OSError:
        return False


@dataclass(frozen=True)
class StateDifference:
    """One tensor or plain value on which two states disagree."""

    path: str  # keys and indices joined by dots, such as "opt.state.0.exp_avg"
    detail: str
    largest: float | None = None  # the largest absolute difference, where both sides are numbers of one shape

    def __str__(self) -> str:
        return f"{self.path}: {self.detail}"


def tensor_differences(state_a: Any, state_b: Any) -> list[StateDifference]:
    """Compare two nested states, such as those of `read_run(folder).load()`. Tensors must agree bit for bit.

    >>> import torch
    >>> a, b = ({"model": {"w": torch.tensor([1.0, x])}} for x in (2.0, 2.5))
    >>> print(*tensor_differences(a, b))
    model.w: 1 of 2 values differ, by up to 0.5 (largest magnitude 2.5)
    """
    return list(_walk(state_a, state_b, ()))


def _walk(a: Any, b: Any, keys: tuple[Any, ...]) -> Iterator[StateDifference]:
    import numpy
    import torch

    def found(detail: str, largest: float | None = None, *more: Any) -> StateDifference:
        steps = (_brief(key) if type(key) in (int, tuple) else str(key) for key in (*keys, *more))
        return StateDifference(".".join(steps), detail, largest)

    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if result := _compare_tensors(a.detach().cpu(), b.detach().cpu()):
            yield found(*result)
    elif isinstance(a, Mapping) and isinstance(b, Mapping):
        for key in {**a, **b}:
            if key in a and key in b:
                yield from _walk(a[key], b[key], (*keys, key))
            else:
                yield found(f"only in {'A' if key in a else 'B'}", None, key)
        # An EMA's count of updates travels there.
        if hasattr(a, "_metadata") and hasattr(b, "_metadata"):
            yield from _walk(a._metadata, b._metadata, (*keys, "_metadata"))
    elif type(a) is not type(b):
        yield found(f"{_brief(a)} ({type(a).__name__}) in A, {_brief(b)} ({type(b).__name__}) in B")
    elif isinstance(a, numpy.ndarray):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            yield found(f"{a.dtype} {list(a.shape)} in A, {b.dtype} {list(b.shape)} in B")
        elif a.tobytes() != b.tobytes():
            try:
                pair = torch.from_numpy(a.copy()), torch.from_numpy(b.copy())
            except (TypeError, ValueError):  # text, records, or another byte order
                yield found("the arrays differ")
            else:
                yield from _walk(*pair, keys)
    elif isinstance(a, (list, tuple, deque)):
        if len(a) != len(b):
            yield found(f"{len(a)} items in A, {len(b)} in B")
        else:
            for index, items in enumerate(zip(a, b, strict=True)):
                yield from _walk(*items, (*keys, index))
    elif dataclasses.is_dataclass(a):
        for field in dataclasses.fields(a):
            yield from _walk(getattr(a, field.name, None), getattr(b, field.name, None), (*keys, field.name))
    elif isinstance(a, SimpleNamespace) or type(a).__name__ == "Namespace":
        yield from _walk(vars(a), vars(b), keys)
    elif a != b and (a == a or b == b):
        gap = float(abs(a - b)) if isinstance(a, (float, numpy.floating)) else None
        yield found(f"{_brief(a)} in A, {_brief(b)} in B", gap)


def _compare_tensors(a: torch.Tensor, b: torch.Tensor) -> tuple[str, float | None] | None:
    import torch

    from steadyloop.checkpoint.blocks import is_vast
    from steadyloop.checkpoint.snapshot import Snapshotter

    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"{a.dtype} {list(a.shape)} in A, {b.dtype} {list(b.shape)} in B".replace("torch.", ""), None
    if is_vast(a) or is_vast(b):
        snapshot = Snapshotter().take({"a": a, "b": b})
        same = snapshot.digest("a") == snapshot.digest("b")
        return None if same else ("the stored values differ, and are too many to compare when written out", None)
    if a.is_quantized:
        a, b = a.dequantize(), b.dequantize()
    if not a.numel():
        return None
    count, largest, scale = 0, 0.0, 0.0
    wide = torch.complex128 if a.is_complex() else torch.float64
    chunks = (tensor.to_dense().resolve_conj().resolve_neg().reshape(-1).split(_CHUNK) for tensor in (a, b))
    for x, y in zip(*chunks, strict=True):
        bits = [z.clone(memory_format=torch.contiguous_format).view(torch.uint8).view(len(z), -1) for z in (x, y)]
        unequal = (bits[0] != bits[1]).any(dim=1)
        count += int(unequal.sum())
        x, y = x.to(wide), y.to(wide)
        scale = max(scale, *(float(z.abs().nan_to_num(0.0, 0.0).max()) for z in (x, y)))
        if unequal.any():
            largest = max(largest, float((x - y)[unequal].abs().nan_to_num(math.inf, math.inf).max()))
    if not count:
        return None
    return f"{count:,} of {a.numel():,} values differ, by up to {largest:.3g} (largest magnitude {scale:.3g})", largest
