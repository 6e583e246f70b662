"""Train a small vision transformer on handwritten digits.

    steadyloop train image --folder runs/image

Kill it at any moment and repeat the command: it ends with the weights and history of an unbroken run.

The 1,797 images of 8 x 8 pixels are scikit-learn's copy of the test part of "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository. They are
split by image, not by writer, so the accuracy is that on new digits from known hands.
"""

from __future__ import annotations

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import steadyloop as sl
from steadyloop.errors import import_extra
from steadyloop.recipes.settings import ImageConfig as Config

SIZE, PATCH, CLASSES = 8, 4, 10


def load_digits() -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """Give the training, validation and test sets: 3, 1 and 1 of every 5 images of each digit."""
    digits = import_extra("sklearn.datasets", "recipes").load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    by_digit = labels.argsort(stable=True)
    fold = torch.arange(len(labels)) % 5
    train, valid, test = (
        TensorDataset(images[rows], labels[rows])
        for rows in (by_digit[fold < 3], by_digit[fold == 3], by_digit[fold == 4])
    )
    return train, valid, test


def augment(images: Tensor, strength: float) -> Tensor:
    """Turn, zoom and shift each image a little, all in one call."""
    turn, zoom, right, down = strength * (2 * torch.rand(4, len(images), device=images.device) - 1)
    cos, sin = (1 + 0.1 * zoom) * torch.cos(0.2 * turn), (1 + 0.1 * zoom) * torch.sin(0.2 * turn)
    matrices = torch.stack([cos, -sin, 0.12 * right, sin, cos, 0.12 * down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


class VisionTransformer(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        # The patches overlap by half, which makes nine of them.
        self.patches = nn.Conv2d(1, cfg.width, PATCH, stride=PATCH // 2)
        self.positions = nn.Parameter(0.2 * torch.randn((2 * SIZE // PATCH - 1) ** 2, cfg.width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    cfg.width, cfg.heads, 2 * cfg.width, cfg.dropout, batch_first=True, norm_first=True
                )
                for _ in range(cfg.depth)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(cfg.width), nn.Linear(cfg.width, CLASSES))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(2 * images - 1).flatten(2).transpose(1, 2) + self.positions
        logits: Tensor = self.head(self.layers(tokens).mean(dim=1))
        return logits


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor | sl.Mean]:
    images, labels = batch
    logits = model(images)
    return {"acc": sl.accuracy(logits, labels), "loss": F.cross_entropy(logits, labels)}


def train(cfg: Config, folder: str | Path = "runs/image", *, fresh: bool = False) -> None:
    train_set, valid_set, test_set = load_digits()
    # More threads gain little at this size, and a fixed count keeps a resume exact on other cores.
    torch.set_num_threads(1)

    with sl.Run(
        folder, cfg, cfg.seed, save_every="2s", allow_change=["epochs"], fresh=fresh, deterministic=True
    ) as run:
        loader = sl.Loader(train_set, batch_size=cfg.batch_size, shuffle=True)
        valid = sl.Loader(valid_set, batch_size=512)
        steps = cfg.epochs * len(loader)

        def warmup_then_cosine(step: int) -> float:
            if step < cfg.warmup:
                return (step + 1) / cfg.warmup
            return (1 + math.cos(math.pi * (step - cfg.warmup) / max(1, steps - cfg.warmup))) / 2

        model = run.parallel(VisionTransformer(cfg))
        opt = torch.optim.AdamW(model.parameters(), lr=cfg.lr, weight_decay=cfg.weight_decay)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, warmup_then_cosine)
        run.track(model=model, opt=opt, schedule=schedule)

        for _epoch in run.epochs(cfg.epochs):
            for images, labels in run.batches(loader):
                logits = model(augment(images, cfg.augment))
                loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss, acc=sl.accuracy(logits, labels), lr=schedule.get_last_lr()[0])
                schedule.step()
            run.evaluate(model, valid, score)

        test = run.evaluate(model, sl.Loader(test_set, batch_size=512), score, name="test")
        run.print(f"test/acc {test['acc']:.2%} on {len(test_set)} held-out digits. The run is in {folder}")
