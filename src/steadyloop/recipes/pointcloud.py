"""Classify point clouds with a small point transformer.

    steadyloop train pointcloud --folder runs/pointcloud

Farthest-point sampling picks centres all over a cloud, and each centre's nearest neighbours become one token. The
tokens are sorted into clusters by their features, wherever in space they lie, and attend only within their cluster.
This is a small relative of PointConT: "Point Cloud Classification Using Content-based Transformer via Clustering in
Feature Space" by Yahui Liu, Bin Tian, Yisheng Lv, Lingxi Li and Fei-Yue Wang (2023).

The default data are generated: spheres, cubes, cylinders, cones, pyramids and tori, stretched, turned and blurred.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import steadyloop as sl

WAVES = 16
REACH = 6.0


@dataclass(frozen=True)
class Config:
    """Classify point clouds with a small point transformer."""

    data: Path | None = sl.setting(None, "an .npz file or a folder of ModelNet40's HDF5 files; shapes by default")
    epochs: int = sl.setting(40, "passes over the training set; raise it to train a run further", low=1)
    epoch_steps: int = sl.setting(40, "the most steps in an epoch; 0 for whole passes", low=0)
    batch_size: int = sl.setting(32, "clouds in a step, over all processes", low=1)
    lr: float = sl.setting(5e-3, "peak learning rate", low=0)
    weight_decay: float = sl.setting(0.05, "AdamW's weight decay", low=0)
    points: int = sl.setting(192, "points that the model sees of a cloud, drawn anew at each step", low=2)
    views: int = sl.setting(8, "draws of points that vote on each cloud in the final evaluation", low=1)
    patches: int = sl.setting(48, "centres that farthest-point sampling picks, each a token", low=2)
    neighbours: int = sl.setting(9, "points in a patch", low=1)
    clusters: int = sl.setting(4, "groups of similar tokens that attention stays within; a power of two", low=1)
    width: int = sl.setting(48, "features of a point and of a token", low=1)
    depth: int = sl.setting(1, "attention layers", low=1)
    heads: int = sl.setting(2, "attention heads", low=1)
    dropout: float = sl.setting(0.2, "share of the pooled features dropped in training", low=0, high=1)
    jitter: float = sl.setting(0.01, "noise on each point, in standard deviations of the data", low=0)
    shift: float = sl.setting(0.03, "noise on each cloud's position, in the same unit", low=0)
    smoothing: float = sl.setting(0.1, "label smoothing", low=0, high=1)
    threads: int = sl.setting(1, "CPU threads of each process", low=1)
    seed: int = sl.setting(0, "seed of the weights, the order and the augmentation", low=0, high=2**32 - 1)

    def __post_init__(self) -> None:
        for name, count in ("patches", self.patches), ("neighbours", self.neighbours):
            if count > self.points:
                raise sl.errors.UsageError(f"{name} is {count}, but points is only {self.points}. Raise points.")
        if self.clusters.bit_count() != 1 or self.patches % self.clusters:
            raise sl.errors.UsageError(
                f"clusters is {self.clusters}. Give a power of two that divides patches ({self.patches})."
            )
        if self.width % self.heads:
            raise sl.errors.UsageError(f"width is {self.width}. Give a multiple of heads ({self.heads}).")


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick rows of each cloud: `values` (B, N, C) and `index` (B, ...) give (B, ..., C)."""
    clouds, rows, channels = values.shape
    starts = rows * torch.arange(clouds, device=index.device).unsqueeze(1)
    return values.flatten(0, 1).index_select(0, (index.flatten(1) + starts).flatten()).view(*index.shape, channels)


@torch.no_grad()
def farthest_points(clouds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pick centres, each the farthest from those before. Also give their squared distances to every point.

    The first is the farthest from the mean, so the order of the points does not matter.
    """
    axes = clouds.transpose(1, 2).contiguous()
    gap = (axes - axes.mean(dim=2, keepdim=True)).square().sum(dim=1)
    centres: list[Tensor] = []
    distances: list[Tensor] = []
    for number in range(count):
        centres.append(gap.argmax(dim=1))
        centre = axes.gather(2, centres[-1].view(-1, 1, 1).expand(-1, 3, 1))
        distances.append((axes - centre).square().sum(dim=1))
        gap = torch.minimum(gap, distances[-1]) if number else distances[-1]
    return torch.stack(centres, dim=1), torch.stack(distances, dim=1)


@torch.no_grad()
def cluster_order(features: Tensor, clusters: int) -> Tensor:
    """Order each cloud's tokens so that equal runs of them are clusters, by halving every group again and again."""
    clouds, tokens, channels = features.shape
    order = torch.arange(tokens, device=features.device).repeat(clouds, 1)
    size = tokens
    while size > tokens // clusters:
        groups = take(features, order).view(-1, size, channels)
        groups = groups - groups.mean(dim=1, keepdim=True)
        # From the outermost token, one step of power iteration turns towards the direction of widest spread.
        outermost = take(groups, groups.square().sum(dim=2).argmax(dim=1, keepdim=True))
        direction = groups.mT @ (groups @ outermost.mT)
        ranks = (groups @ direction).squeeze(2).argsort(dim=1, stable=True)
        order = order.view(-1, size).gather(1, ranks).view(clouds, tokens)
        size //= 2
    return order


class ClusterAttention(nn.Module):
    """A transformer layer in which a token sees only the tokens of its cluster."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.clusters = cfg.clusters
        self.layer = nn.TransformerEncoderLayer(
            cfg.width, cfg.heads, 2 * cfg.width, dropout=0.0, batch_first=True, norm_first=True
        )

    def forward(self, tokens: Tensor) -> Tensor:
        order = cluster_order(self.layer.norm1(tokens), self.clusters)
        groups = take(tokens, order).view(len(tokens) * self.clusters, -1, tokens.shape[2])
        return take(self.layer(groups).view_as(tokens), order.argsort(dim=1))


class Dense(nn.Module):
    """The same small layer on every point or token."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return F.relu(self.norm(self.linear(rows.flatten(0, 1)))).view(*rows.shape[:2], -1)


class PointTransformer(nn.Module):
    mean: Tensor
    spread: Tensor
    waves: Tensor

    def __init__(self, cfg: Config, classes: int, training_clouds: Tensor) -> None:
        super().__init__()
        self.cfg, width = cfg, cfg.width
        # One centre and one scale for the whole set: where a cloud lies, and its size, can tell its class.
        variance, mean = torch.var_mean(training_clouds, dim=(0, 1))
        self.register_buffer("mean", mean)
        self.register_buffer("spread", variance.mean().sqrt().clamp(min=torch.finfo(mean.dtype).tiny))
        self.register_buffer("waves", torch.randn(3, WAVES) * torch.logspace(-1, 0, WAVES))
        self.point = nn.Sequential(Dense(3 + 2 * WAVES, width), Dense(width, width))
        self.offset = nn.Linear(3, width)
        self.patch = Dense(3 * width + 1, width)
        self.attention = nn.Sequential(*(ClusterAttention(cfg) for _ in range(cfg.depth)))
        self.widen = Dense(width, 2 * width)
        self.head = nn.Sequential(
            nn.LayerNorm(5 * width),
            nn.Dropout(cfg.dropout),
            nn.Linear(5 * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, classes),
        )

    def forward(self, clouds: Tensor) -> Tensor:
        # Sampling always picks a stray point, which unclamped would swamp the maximum over the tokens.
        clouds = ((clouds - self.mean) / self.spread).clamp(-REACH, REACH)
        phases = clouds @ self.waves
        features = self.point(torch.cat([clouds, phases.sin(), phases.cos()], dim=2))

        centres, distances = farthest_points(clouds, self.cfg.patches)
        distances, members = distances.topk(self.cfg.neighbours, largest=False, sorted=False)
        offsets = take(clouds, members) - take(clouds, centres).unsqueeze(2)
        patches = F.relu(take(features, members) + self.offset(4 * offsets))
        # The centres are spread evenly, so only a patch's radius shows how dense the cloud is there.
        radius = (distances.mean(dim=2, keepdim=True) + 1e-3).sqrt().log()
        tokens = torch.cat([patches.max(dim=2).values, patches.mean(dim=2), take(features, centres), radius], dim=2)

        tokens = self.widen(self.attention(self.patch(tokens)))
        logits: Tensor = self.head(torch.cat([tokens.max(dim=1).values, tokens.mean(dim=1), features.mean(dim=1)], 1))
        return logits


def draw(noise: Tensor, points: int) -> Tensor:
    """Turn each row of random numbers into `points` indices, which repeat only if the row is shorter than that."""
    return noise.argsort(dim=1)[:, torch.arange(points, device=noise.device) % noise.shape[1]]


def augment(clouds: Tensor, cfg: Config, spread: Tensor) -> Tensor:
    """Keep some of each cloud's points, and move them a little. Nothing is turned, as direction may tell the class."""
    clouds = take(clouds, draw(torch.rand_like(clouds[:, :, 0]), cfg.points))
    return clouds + spread * (cfg.jitter * torch.randn_like(clouds) + cfg.shift * torch.randn_like(clouds[:, :1]))


def score(model: nn.Module, batch: tuple[Tensor, Tensor], views: Tensor) -> dict[str, Tensor | sl.Mean]:
    """Average the logits over `views`, rows of point indices. A whole cloud would be denser than any in training."""
    clouds, labels = batch
    logits = torch.stack([model(clouds[:, view]) for view in views]).mean(dim=0)
    return {"acc": sl.accuracy(logits, labels), "loss": F.cross_entropy(logits, labels)}


def train(cfg: Config, folder: str | Path = "runs/pointcloud", *, fresh: bool = False) -> None:
    data = sl.datasets.read_point_clouds(cfg.data, points=cfg.points * cfg.views)
    training_clouds = data.train.tensors[0]
    torch.set_num_threads(cfg.threads)

    with sl.Run(
        folder, cfg, cfg.seed, save_every="10s", allow_change=["epochs", "threads"], fresh=fresh, deterministic=True
    ) as run:
        # A last batch of a few clouds would upset the batch statistics just before each evaluation.
        loader = sl.Loader(data.train, min(cfg.batch_size, len(data.train)), shuffle=True, drop_last=True)
        valid, test = sl.Loader(data.valid, batch_size=64), sl.Loader(data.test, batch_size=64)
        steps = min(len(loader), cfg.epoch_steps or len(loader))
        views = draw(torch.rand(cfg.views, training_clouds.shape[1]), cfg.points).to(run.device)

        net = PointTransformer(cfg, len(data.classes), training_clouds)
        cost = sl.profile(net, training_clouds[:1, views[0].cpu()])
        run.print(f"{cost.params:,} parameters, {cost.macs:,} MACs for one view of {cfg.points} points")

        model = run.parallel(net)
        opt = torch.optim.AdamW(sl.decay_groups(model, cfg.weight_decay), lr=cfg.lr, fused=True)
        schedule = sl.WarmupCosine(opt, warmup=steps, total=cfg.epochs * steps)
        run.track(model=model, opt=opt, schedule=schedule)

        for _epoch in run.epochs(cfg.epochs):
            for clouds, labels in run.batches(loader, steps=steps):
                logits = model(augment(clouds, cfg, net.spread))
                loss = F.cross_entropy(logits, labels, label_smoothing=cfg.smoothing)
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss, acc=sl.accuracy(logits, labels), lr=schedule.get_last_lr()[0])
                schedule.step()
            run.evaluate(model, valid, partial(score, views=views[:1]))

        run.evaluate(model, valid, partial(score, views=views), name="val/voted")
        result = run.evaluate(model, test, partial(score, views=views), name="test")
        run.print(f"test/acc {result['acc']:.2%} on {len(data.test):,} held-out clouds. The run is in {folder}")


if __name__ == "__main__":
    sl.command_line(train, Config, folder="runs/pointcloud")
