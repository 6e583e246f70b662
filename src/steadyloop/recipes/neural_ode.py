"""Classify images with a neural ODE, trained by the adjoint method with the seminorm.

    steadyloop train neural-ode --folder runs/neural-ode

In place of a stack of residual blocks, a solver follows learned dynamics from time 0 to 1. Gradients come from a
second solve, backwards in time. The seminorm lets that one choose its steps without regard to the error in the
parameters' gradients, which saves evaluations: compare nfe/backward with that of `--seminorm false`.

This is a small relative of the classifier in "Neural Ordinary Differential Equations" (Chen, Rubanova, Bettencourt
and Duvenaud, 2018), with the seminorm of Kidger, Chen and Lyons (2021). As in the time-series code of SNOpt (Liu, Chen
and Theodorou, 2021), the dynamics have an optimizer of their own, though here a first-order one.

The default data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import steadyloop as sl


@dataclass(frozen=True)
class Config:
    """Classify images with a neural ODE, trained by the adjoint method with the seminorm."""

    data: Path | None = sl.setting(None, "IDX files, a folder per class, or an .npz file; digits by default")
    size: int | None = sl.setting(None, "resize the images to this many pixels a side", low=1)
    epochs: int = sl.setting(12, "passes over the training set; raise it to train a run further", low=1)
    epoch_steps: int = sl.setting(50, "the most steps in an epoch; 0 for whole passes", low=0)
    batch_size: int = sl.setting(64, "images in a step, over all processes", low=1)
    width: int = sl.setting(16, "channels of the ODE's state", low=2)
    seminorm: bool = sl.setting(True, "false gives the backward solve torchdiffeq's default norm")
    rtol: float = sl.setting(1e-3, "relative tolerance of both solves", low=1e-7, high=1)
    atol: float = sl.setting(1e-5, "absolute tolerance of both solves", low=1e-9, high=1)
    ode_lr: float = sl.setting(0.05, "peak learning rate of the dynamics, for SGD", low=0)
    lr: float = sl.setting(1e-2, "peak learning rate of the other layers, for AdamW", low=0)
    threads: int = sl.setting(1, "CPU threads of each process", low=1)
    seed: int = sl.setting(0, "seed of the weights and the order of the data", low=0, high=2**32 - 1)


class Dynamics(nn.Module):
    """The state's rate of change. The kinks of ReLU make the parameters' gradients costly to hold to a tolerance."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(1, width)
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.time = nn.Parameter(torch.zeros(width, 1, 1))
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, t: Tensor, state: Tensor) -> Tensor:
        rate: Tensor = self.second(F.relu(self.first(self.norm(state)) + t * self.time))
        return rate


class Classifier(nn.Module):
    def __init__(self, cfg: Config, shape: torch.Size, classes: int) -> None:
        super().__init__()
        self.cfg = cfg
        channels, height, width = shape
        # Each evaluation costs in proportion to the state's size, so the stem halves the image to 7 x 7 at most.
        self.stem = nn.Sequential(nn.Conv2d(channels, cfg.width, 3, stride=2, padding=1))
        height, width = (height + 1) // 2, (width + 1) // 2
        while max(height, width) > 7:
            self.stem.extend([nn.GroupNorm(1, cfg.width), nn.ReLU(), nn.Conv2d(cfg.width, cfg.width, 3, 2, 1)])
            height, width = (height + 1) // 2, (width + 1) // 2
        self.dynamics = Dynamics(cfg.width)
        self.head = nn.Sequential(
            nn.GroupNorm(1, cfg.width), nn.ReLU(), nn.Flatten(), nn.Linear(cfg.width * height * width, classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        cfg = self.cfg
        start = self.stem(2 * images - 1)
        end = sl.ode.odeint(self.dynamics, start, [0, 1], seminorm=cfg.seminorm, rtol=cfg.rtol, atol=cfg.atol)[-1]
        logits: Tensor = self.head(end)
        return logits


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor | sl.Mean]:
    images, labels = batch
    logits = model(images)
    return {"acc": sl.accuracy(logits, labels), "loss": F.cross_entropy(logits, labels)}


def train(cfg: Config, folder: str | Path = "runs/neural-ode", *, fresh: bool = False) -> None:
    data = sl.datasets.read_images(cfg.data, size=cfg.size)
    torch.set_num_threads(cfg.threads)

    with sl.Run(
        folder, cfg, cfg.seed, save_every="10s", allow_change=["epochs", "threads"], fresh=fresh, deterministic=True
    ) as run:
        loader = sl.Loader(data.train, batch_size=cfg.batch_size, shuffle=True)
        valid = sl.Loader(data.valid, batch_size=512)
        steps = min(len(loader), cfg.epoch_steps or len(loader))

        net = Classifier(cfg, data.train.tensors[0].shape[1:], len(data.classes))
        model = run.parallel(net)
        ode_opt = torch.optim.SGD(net.dynamics.parameters(), lr=cfg.ode_lr, momentum=0.9, weight_decay=5e-4)
        rest_opt = torch.optim.AdamW(sl.decay_groups(nn.ModuleList([net.stem, net.head]), 0.05), lr=cfg.lr)
        opt = sl.Optimizers(ode_opt, rest_opt)
        # The dynamics warm up for longer: large early steps would make them costly to solve.
        schedule = sl.Schedulers(
            sl.WarmupCosine(ode_opt, warmup=steps, total=cfg.epochs * steps),
            sl.WarmupCosine(rest_opt, warmup=steps // 4, total=cfg.epochs * steps, floor=0.01),
        )
        run.track(model=model, opt=opt, schedule=schedule)

        for _epoch in run.epochs(cfg.epochs):
            for images, labels in run.batches(loader, steps=steps):
                with sl.ode.count_evaluations(net.dynamics) as nfe:
                    logits = model(images)
                    loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
                    opt.zero_grad()
                    loss.backward()
                opt.step()
                run.log(
                    loss=loss,
                    acc=sl.accuracy(logits, labels),
                    nfe={"forward": nfe.forward, "backward": nfe.backward},
                    lr={"ode": ode_opt.param_groups[0]["lr"], "rest": rest_opt.param_groups[0]["lr"]},
                )
                schedule.step()
            run.evaluate(model, valid, score)

        test = run.evaluate(model, sl.Loader(data.test, batch_size=512), score, name="test")
        run.print(f"test/acc {test['acc']:.2%} on {len(data.test)} held-out images. The run is in {folder}")


if __name__ == "__main__":
    sl.command_line(train, Config, folder="runs/neural-ode")
