"""Host memory for a snapshot's blocks: what it must look like, and how to get it with few page faults."""

from __future__ import annotations

import math
import mmap
import sys
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from steadyloop.checkpoint import blocks

LARGE_BYTES = 1 << 20
_MADV_WIPEONFORK = 18  # which the mmap module does not name


class Shape(NamedTuple):
    """What a buffer must look like to be reused for a block."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    pinned: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


def shape_for(block: blocks.Block) -> Shape:
    if isinstance(block, np.ndarray):
        return Shape((max(block.nbytes, block.itemsize),), (1,), torch.uint8, False)
    # Keeping the order in memory makes the copy a memcpy. The writer reorders later, off this thread.
    strides = block.stride() if block.is_contiguous() else blocks.dense_strides(block.shape, block.stride())
    return Shape(tuple(block.shape), tuple(strides), block.dtype, block.is_cuda)


def allocate(shape: Shape) -> torch.Tensor:
    if shape.pinned:
        with suppress(RuntimeError):  # Pinned memory is scarce, and pageable memory is only slower.
            return torch.empty_strided(shape.size, shape.strides, dtype=shape.dtype, device="cpu", pin_memory=True)
    if sys.platform == "linux" and shape.nbytes >= LARGE_BYTES:
        memory = mmap.mmap(-1, shape.nbytes, flags=mmap.MAP_PRIVATE)
        # A forked loader worker gets blank pages in its place. If they shared it, the next save would copy every page.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
        return torch.frombuffer(memory, dtype=shape.dtype).as_strided(shape.size, shape.strides)
    return torch.empty_strided(shape.size, shape.strides, dtype=shape.dtype, device="cpu")


def touch(buffer: torch.Tensor) -> None:
    """Have the system provide its pages now. NumPy does that on one core, and without the GIL."""
    buffer.as_strided([buffer.numel()], [1]).view(torch.uint8).numpy()[::1024] = 0
