"""The model, data and settings that every contender is given."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

FEATURES, CLASSES = 32, 10
VALID_SAMPLES = 11


def tensors(samples: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first feature of a sample is its index over the set's length, so a batch shows which samples it holds."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(samples, FEATURES, generator=generator)
    inputs[:, 0] = torch.arange(samples) / samples
    return inputs, torch.randint(CLASSES, (samples,), generator=generator)


class Augmented(TensorDataset):
    """A random shift, flip and noise for each sample, drawn from torch's global generator as torchvision does."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = super().__getitem__(index)
        rest = x[1:].roll(int(torch.randint(4, ())))
        if torch.rand(()) < 0.5:
            rest = rest.flip(0)
        return torch.cat([x[:1], rest + 0.1 * torch.randn(FEATURES - 1)]), y


class Validation(Dataset):
    def __init__(self) -> None:
        self.inputs, self.targets = tensors(VALID_SAMPLES, seed=2)
        self.on_read: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        return VALID_SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.on_read()
        return self.inputs[index], self.targets[index]


def network(kind: str) -> nn.Module:
    if kind == "tiny":
        return nn.Linear(FEATURES, CLASSES)
    if kind == "dropout":
        return nn.Sequential(nn.Linear(FEATURES, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, CLASSES))
    if kind == "mid":
        hidden = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
        return nn.Sequential(nn.Linear(FEATURES, 1024), nn.ReLU(), *hidden, nn.Linear(1024, CLASSES))
    raise ValueError(f"There is no model {kind!r}, only tiny, dropout and mid.")


class Ballasted(nn.Module):
    """A network with unused weights, which make its checkpoints large and leave its steps short."""

    def __init__(self, net: nn.Module, mebibytes: int) -> None:
        super().__init__()
        self.net = net
        block = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(3))
        self.ballast = nn.ParameterList(block + index for index in range(mebibytes // 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)


@dataclass
class Job:
    folder: Path
    kind: str = "dropout"
    samples: int = 96
    augmented: bool = False
    batch_size: int = 8  # over all processes
    epochs: int = 3
    workers: int = 0
    save_every: int = 5
    log_every: int = 1
    ballast: int = 0  # MiB
    background: bool = False  # whether a peer uses its asynchronous checkpoint writer
    seed_each: str = "sample"  # steadyloop's option of that name
    scheduled: bool = False  # whether the script has a scheduler, which it does nothing to save
    relabelled: list[int] = field(default_factory=list)  # samples that get another label
    patience: float | None = None  # seconds to wait for a stuck rank
    pieces: int | None = None  # steadyloop's option of that name
    on_model: Callable[[nn.Module], None] = field(default=lambda net: None, repr=False)

    def __post_init__(self) -> None:
        self.folder = Path(self.folder)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.processes = int(os.environ.get("WORLD_SIZE", 1))
        self.train = (Augmented if self.augmented else TensorDataset)(*tensors(self.samples, seed=1))
        labels = self.train.tensors[1]
        labels[self.relabelled] = (labels[self.relabelled] + 1) % CLASSES
        self.valid = Validation()
        self.timeout = timedelta(seconds=self.patience) if self.patience else None

    def model(self) -> nn.Module:
        net = network(self.kind)
        self.on_model(net)
        return Ballasted(net, self.ballast) if self.ballast else net

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.kind == "dropout":
            return torch.optim.AdamW(model.parameters(), lr=0.01)
        return torch.optim.SGD(model.parameters(), lr=0.01)

    def scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler | None:
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step) if self.scheduled else None
