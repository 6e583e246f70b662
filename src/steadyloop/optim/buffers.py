"""Give every piece of a batch the same buffers to begin with, and keep those that the first piece leaves.

That is what DDP does with as many ranks as there are pieces: BatchNorm's running statistics are rank 0's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from steadyloop.errors import UsageError


class Buffers:
    """The buffers that these modules save, during one step. `is_reused` says that this rank has several pieces."""

    def __init__(self, modules: Iterable[nn.Module], is_reused: bool) -> None:
        layers = {id(layer): layer for module in modules for layer in module.modules() if layer._buffers}
        self._places = [
            (layer, name, x.shape)
            for layer in layers.values()
            for name, x in layer._buffers.items()
            if x is not None and name not in getattr(layer, "_non_persistent_buffers_set", ()) and _is_writable(x)
        ]
        self._before = self._copies() if is_reused else []
        self._kept: list[torch.Tensor] = []

    def _live(self) -> list[torch.Tensor]:
        """Looked up each time, since a module may assign a new tensor. Through `data`, as the kernels write them."""
        live: list[Any] = [layer._buffers[name] for layer, name, _ in self._places]
        for (layer, name, shape), buffer in zip(self._places, live, strict=True):
            if buffer is None or buffer.shape != shape:
                raise UsageError(
                    f"With pieces, a buffer must keep its shape, and {type(layer).__name__}.{name} has changed it. If "
                    "it is a cache, register it with persistent=False. Otherwise call the model once before the loop."
                )
        return [buffer.data for buffer in live]

    def _copies(self) -> list[torch.Tensor]:
        return [buffer.clone() for buffer in self._live()]

    def _put(self, values: Iterable[torch.Tensor]) -> None:
        for buffer, value in zip(self._live(), values, strict=False):
            buffer.copy_(value)

    def after_piece(self, is_first: bool) -> None:
        if is_first and self._before:
            self._kept = self._copies()
        self._put(self._before)

    def finish(self, processes: int, device: torch.device) -> None:
        self._put(self._kept)
        if processes > 1 and self._places:  # The widest come first, so that each begins at a multiple of its width.
            live = sorted(self._live(), key=lambda buffer: -buffer.element_size())
            packed = torch.cat([buffer.to(device).reshape(-1).view(torch.uint8) for buffer in live])
            dist.broadcast(packed, src=0)
            for buffer, part in zip(live, packed.split([buffer.nbytes for buffer in live]), strict=True):
                buffer.copy_(part.view(buffer.dtype).view(buffer.shape))


def _is_writable(buffer: torch.Tensor) -> bool:
    if buffer.layout != torch.strided or buffer.is_quantized:
        return False
    if nn.parameter.is_lazy(buffer):
        raise UsageError("With pieces, a lazy module must have its shapes. Call the model once before the loop.")
    return all(stride or size <= 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))
