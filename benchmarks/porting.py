"""A ported script's step under reseed=False, against the original's. Usage: python benchmarks/porting.py"""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from measure import interleaved, report
from torch import nn
from torch.utils.data import DataLoader, Dataset

import steadyloop as sl

BATCH, BATCHES, EPOCHS = 64, 100, 20


class Flipped(Dataset[tuple[torch.Tensor, int]]):
    """Cheap augmentation, beside which any cost of ours shows."""

    def __init__(self) -> None:
        self.x = torch.randn(BATCH * BATCHES, 64)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return (self.x[index].flip(0) if torch.rand(()) < 0.5 else self.x[index]), index % 10


def train(is_ported: bool, **options: Any) -> float:
    torch.manual_seed(0)
    loader = DataLoader(Flipped(), BATCH, shuffle=True, **options)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def loop(epochs: Iterable[int], batches: Callable[[Any], Iterable[Any]], log: Callable[[Any], object]) -> float:
        start = time.perf_counter()
        for _ in epochs:
            for x, y in batches(loader):
                loss = nn.functional.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                log(loss)
        return (time.perf_counter() - start) / (EPOCHS * BATCHES)

    if not is_ported:
        return loop(range(EPOCHS), iter, torch.Tensor.item)
    with tempfile.TemporaryDirectory() as folder, sl.Run(folder, reseed=False, progress=False, device="cpu") as run:
        run.track(model=model, opt=optimizer)
        return loop(run.epochs(EPOCHS), run.batches, lambda loss: run.log(loss=loss))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, options in {
        "no workers": {},
        "two workers": {"num_workers": 2},
        "two persistent workers": {"num_workers": 2, "persistent_workers": True},
    }.items():
        found = interleaved({x: functools.partial(train, x == "port", **options) for x in ("port", "original")}, 7)
        report(f"a step with {name}, against the original's", found["port"], found["original"], 1.1, "us", 1e6)
