"""The cost of a Stepper on a three-layer MLP. Usage: python benchmarks/stepper.py"""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
from measure import interleaved, report
from torch import nn
from torch.nn import functional

import steadyloop as sl

STEPS = 200


def timed(update: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        update()
    return time.perf_counter() - start


def main() -> None:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    x, y = torch.randn(64, 64), torch.randint(10, (64,))

    def loss_fn(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return functional.cross_entropy(model(batch[0]), batch[1])

    def whole() -> None:
        optimizer.zero_grad()
        loss_fn((x, y)).backward()
        optimizer.step()

    def in_pieces() -> None:
        optimizer.zero_grad()
        for piece in zip(x.split(16), y.split(16), strict=True):
            (loss_fn(piece) / 4).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    cases = {
        "a plain update": (whole, sl.Stepper(model, optimizer)),
        "four micro-batches and clipping": (in_pieces, sl.Stepper(model, optimizer, micro_batch=16, clip=1.0)),
    }
    for name, (by_hand, stepper) in cases.items():
        variants = {"hand": lambda f=by_hand: timed(f), "ours": lambda f=stepper: timed(lambda: f(loss_fn, (x, y)))}
        times = interleaved(variants, rounds=15)
        report(f"Stepper against {name} by hand", times["ours"], times["hand"], 1.1, "us", 1e6 / STEPS)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
