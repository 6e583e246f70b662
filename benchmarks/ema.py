"""EMA.update against torch's AveragedModel with its fused averaging. Usage: python benchmarks/ema.py"""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
from measure import interleaved, report
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import steadyloop as sl

STEPS = 20


def timed(update: Callable[[], object]) -> float:
    start = time.process_time()
    for _ in range(STEPS):
        update()
    return time.process_time() - start


def compare(name: str, model: nn.Module) -> None:
    ema = sl.EMA(model, 0.999)
    _ = ema.module  # From here on each update keeps this copy current too.
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
    variants = {"ours": lambda: timed(ema.update), "torch": lambda: timed(lambda: theirs.update_parameters(model))}
    times = interleaved(variants, rounds=15)
    size = sl.count_parameters(model)
    report(f"EMA.update, {name} ({size:,} parameters)", times["ours"], times["torch"], 1.0, "us", 1e6 / STEPS)


def main() -> None:
    compare("MLP", nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 128), nn.Linear(128, 10)))
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)) for _ in range(50)]
    compare("50 convolutions with BatchNorm", nn.Sequential(*blocks))
    compare("transformer", nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(12))))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
