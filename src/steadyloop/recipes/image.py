"""Train a small vision transformer on images.

    steadyloop train image --folder runs/image

A small relative of DeiT (Touvron et al., 2021): mixup and cutmix, label smoothing, averaged weights, a warm-up and a
cosine schedule. With --distill a convolutional teacher is trained first, and an extra token learns its answers.

The default data are 1,797 digits of 8 x 8 pixels: scikit-learn's copy of the test part of "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import steadyloop as sl


@dataclass(frozen=True)
class Config:
    """Train a small vision transformer on images."""

    data: Path | None = sl.setting(None, "IDX files, a folder for each class, or a .npz; handwritten digits by default")
    size: int | None = sl.setting(None, "the side that the images are resized to", low=1)
    epochs: int = sl.setting(40, "passes over the training images; raise it to train a run further", low=1)
    epoch_steps: int = sl.setting(100, "the most steps in an epoch; 0 for whole passes over a large set", low=0)
    batch_size: int = sl.setting(64, "images in a step, over all ranks", low=1)
    lr: float = sl.setting(3e-3, "peak learning rate", low=0)
    weight_decay: float = sl.setting(0.05, "AdamW's weight decay", low=0)
    warmup: int = sl.setting(80, "steps over which the learning rate rises", low=0)
    grid: int = sl.setting(3, "patches along each side, which overlap by half", low=1, high=64)
    width: int = sl.setting(64, "features of a patch, a multiple of --heads", low=1, high=4096)
    depth: int = sl.setting(2, "transformer layers", low=1, high=256)
    heads: int = sl.setting(4, "attention heads", low=1)
    dropout: float = sl.setting(0.0, "dropout within the layers", low=0, high=1)
    augment: float = sl.setting(1.0, "strength of the random turns, zooms and shifts; 0 for none", low=0, high=5)
    augmented: float = sl.setting(0.3, "share of the batches that are turned, zoomed and shifted", low=0, high=1)
    mixup: float = sl.setting(0.1, "share of the batches that are blended with mixup", low=0, high=1)
    cutmix: float = sl.setting(0.1, "share of the batches that are patched with cutmix", low=0, high=1)
    smoothing: float = sl.setting(0.1, "label smoothing", low=0, high=1)
    ema: float = sl.setting(0.99, "decay of the averaged weights, which are the ones evaluated", low=0, high=1)
    distill: bool = sl.setting(False, "train a convolutional teacher first, and add a distillation token")
    teacher_epochs: int = sl.setting(15, "the teacher's epochs", low=1)
    threads: int = sl.setting(1, "CPU threads of each process; raise it for a larger model", low=1)
    seed: int = sl.setting(0, "seed of the weights, the order and the augmentation", low=0, high=2**32 - 1)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise sl.errors.UsageError(f"width is {self.width} and heads is {self.heads}. Make width a multiple of it.")


def load_digits() -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """The default training, validation and test sets, for scripts that import this one."""
    data = sl.datasets.read_images()
    return data.train, data.valid, data.test


def augment(images: Tensor, strength: float) -> Tensor:
    """Turn, zoom and shift each image a little, all in one call."""
    turn, zoom, right, down = strength * (2 * torch.rand(4, len(images), device=images.device) - 1)
    cos, sin = (1 + 0.1 * zoom) * torch.cos(0.2 * turn), (1 + 0.1 * zoom) * torch.sin(0.2 * turn)
    matrices = torch.stack([cos, -sin, 0.12 * right, sin, cos, 0.12 * down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


class VisionTransformer(nn.Module):
    def __init__(self, cfg: Config, shape: Sequence[int] = (1, 8, 8), classes: int = 10) -> None:
        super().__init__()
        channels, height, width = shape
        down, across = math.ceil(height / (cfg.grid + 1)), math.ceil(width / (cfg.grid + 1))
        self.padding = (0, across * (cfg.grid + 1) - width, 0, down * (cfg.grid + 1) - height)
        self.patches = nn.Conv2d(channels, cfg.width, (2 * down, 2 * across), stride=(down, across))
        self.positions = nn.Parameter(0.2 * torch.randn(cfg.grid**2, cfg.width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    cfg.width, cfg.heads, 2 * cfg.width, cfg.dropout, batch_first=True, norm_first=True
                )
                for _ in range(cfg.depth)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(cfg.width), nn.Linear(cfg.width, classes))
        self.distill = cfg.distill
        if cfg.distill:
            self.token = nn.Parameter(0.2 * torch.randn(1, 1, cfg.width))
            self.token_head = nn.Sequential(nn.LayerNorm(cfg.width), nn.Linear(cfg.width, classes))

    def no_weight_decay(self) -> list[str]:
        return ["positions", "token"] if self.distill else ["positions"]

    def forward(self, images: Tensor, each_head: bool = False) -> Tensor:
        """The mean of the heads' logits, or with `each_head` all of them, stacked."""
        tokens = self.patches(2 * F.pad(images, self.padding) - 1).flatten(2).transpose(1, 2) + self.positions
        if self.distill:
            tokens = self.layers(torch.cat([self.token.expand(len(images), -1, -1), tokens], dim=1))
            logits = torch.stack([self.head(tokens[:, 1:].mean(dim=1)), self.token_head(tokens[:, 0])])
        else:
            logits = self.head(self.layers(tokens).mean(dim=1)).unsqueeze(0)
        return logits if each_head else logits.mean(dim=0)


def convolutional_teacher(shape: Sequence[int], classes: int) -> nn.Module:
    """Halve the image until it is at most 4 x 4, and classify what is left."""
    channels, height, width = shape
    layers: list[nn.Module] = [nn.Conv2d(channels, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()]
    channels = 16
    while max(height, width) > 4:
        wider = min(2 * channels, 128)
        layers += [nn.Conv2d(channels, wider, 3, stride=2, padding=1), nn.GroupNorm(4, wider), nn.ReLU()]
        channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, classes))


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor | sl.Mean]:
    images, labels = batch
    logits = model(images)
    return {"acc": sl.accuracy(logits, labels), "loss": F.cross_entropy(logits, labels)}


def train(cfg: Config, folder: str | Path = "runs/image", *, fresh: bool = False) -> None:
    data = sl.datasets.read_images(cfg.data, size=cfg.size)
    shape, classes = data.train[0][0].shape, len(data.classes)
    torch.set_num_threads(cfg.threads)  # A fixed count keeps a resume exact on a machine with more cores.

    with sl.Run(
        folder, cfg, cfg.seed, save_every="2s", allow_change=["epochs", "threads"], fresh=fresh, deterministic=True
    ) as run:
        loader = sl.Loader(data.train, batch_size=cfg.batch_size, shuffle=True)
        valid = sl.Loader(data.valid, batch_size=512)
        steps = min(len(loader), cfg.epoch_steps or len(loader))
        if steps < len(loader):
            run.print(f"An epoch is {steps} of a pass's {len(loader)} steps. For whole passes, add --epoch-steps 0.")

        if cfg.distill:
            teacher = run.parallel(convolutional_teacher(shape, classes))
            teacher_opt = torch.optim.AdamW(sl.decay_groups(teacher, cfg.weight_decay), lr=cfg.lr)
            teacher_schedule = sl.WarmupCosine(teacher_opt, warmup=0, total=cfg.teacher_epochs * steps)
            run.track(teacher=teacher, teacher_opt=teacher_opt, teacher_schedule=teacher_schedule)
            for _epoch in run.epochs(cfg.teacher_epochs):
                for images, labels in run.batches(loader, steps):
                    if torch.rand(()) < cfg.augmented:
                        images = augment(images, cfg.augment)
                    loss = F.cross_entropy(teacher(images), labels)
                    teacher_opt.zero_grad()
                    loss.backward()
                    teacher_opt.step()
                    teacher_schedule.step()
                    run.log({"teacher/loss": loss})
                run.evaluate(teacher, valid, score, name="teacher/val")
            teacher = sl.unwrap(teacher).eval()

        model = run.parallel(VisionTransformer(cfg, shape, classes))
        opt = torch.optim.AdamW(sl.decay_groups(model, cfg.weight_decay), lr=cfg.lr, fused=True)
        schedule = sl.WarmupCosine(opt, warmup=min(cfg.warmup, cfg.epochs * steps), total=cfg.epochs * steps)
        ema = sl.EMA(model, decay=cfg.ema, warmup=True)
        run.track(model=model, opt=opt, schedule=schedule, ema=ema)

        for _epoch in run.epochs(cfg.epochs):
            for images, labels in run.batches(loader, steps):
                target = labels
                if torch.rand(()) < cfg.augmented:
                    images = augment(images, cfg.augment)
                if torch.rand(()) < cfg.mixup:
                    images, target = sl.losses.mixup(images, target, classes, alpha=0.8)
                if torch.rand(()) < cfg.cutmix:
                    images, target = sl.losses.cutmix(images, target, classes, alpha=1.0)

                logits = model(images, each_head=True)
                loss = sl.losses.cross_entropy(logits[0], target, smoothing=cfg.smoothing)
                if cfg.distill:
                    with torch.no_grad():
                        answers = teacher(images).argmax(dim=1)
                    loss = (loss + F.cross_entropy(logits[1], answers)) / 2
                opt.zero_grad()
                loss.backward()
                opt.step()
                ema.update()
                run.log(loss=loss, acc=sl.accuracy(logits[0], labels), lr=schedule.get_last_lr()[0])
                schedule.step()
            run.evaluate(ema.module, valid, score)

        test = run.evaluate(ema.module, sl.Loader(data.test, batch_size=512), score, name="test")
        run.print(f"test/acc {test['acc']:.2%} on {len(data.test)} held-out images. The run is in {folder}")


if __name__ == "__main__":
    sl.command_line(train, Config, folder="runs/image")
