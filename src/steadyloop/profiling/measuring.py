"""Measure the time and the memory that one pass takes."""

from __future__ import annotations

import statistics
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steadyloop.profiling.tensors import storages_in

_WARM_UP = 2


def median_seconds(prepare: Callable[[], Callable[[], None]], devices: Collection[torch.device], repeats: int) -> float:
    """The median duration of a pass. `prepare` returns the pass to run, and is not timed."""

    def now() -> float:
        for device in devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
        return time.perf_counter()

    seconds = []
    for _ in range(_WARM_UP + repeats):
        one_pass = prepare()
        start = now()
        one_pass()
        seconds.append(now() - start)
    return statistics.median(seconds[_WARM_UP:])


class MemoryMeter(TorchDispatchMode):
    """The most bytes held at once by tensors made in the block. Needs no allocator, so it works on any device."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._held = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        known = {id(storage): storage for storage in storages_in((args, kwargs))}
        for storage in storages_in(result):
            if id(storage) not in known:
                known[id(storage)] = storage
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._held)
        return result

    def _release(self, size: int) -> None:
        self._held -= size
