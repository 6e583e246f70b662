"""Reading cheap samples, each under its own seed, against torch's DataLoader. Usage: python benchmarks/reading.py"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from measure import interleaved, report
from peers.job import Augmented, tensors
from torch.utils.data import DataLoader

import steadyloop as sl

BATCH, BATCHES = 32, 50


class AlsoDrawing(Augmented):
    """The comparison's augmentation, and a draw from a second generator."""

    draw: Callable[[], float]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.draw()
        return super().__getitem__(index)


def one_pass(loader: Iterable[object]) -> float:
    start = time.process_time()
    for _ in loader:
        pass
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    for name, draw in {"torch": None, "torch and Python": random.random, "torch and NumPy": np.random.rand}.items():
        data = (AlsoDrawing if draw else Augmented)(*tensors(BATCH * BATCHES, seed=1))
        data.draw = draw
        loaders = {"ours": sl.Loader(data, BATCH, shuffle=True), "torch": DataLoader(data, BATCH, shuffle=True)}
        times = interleaved({who: partial(one_pass, loader) for who, loader in loaders.items()}, rounds=31)
        report(f"reading with draws from {name}", times["ours"], times["torch"], 1.3, "us a batch", 1e6 / BATCHES)


if __name__ == "__main__":
    main()
