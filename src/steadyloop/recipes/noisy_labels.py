"""Learn from wrong labels, with a teacher that a small clean set trains to correct them.

    steadyloop train noisy-labels --folder runs/noisy-labels

A student trains on the teacher's labels. The teacher never sees which labels are wrong: it is judged by how well the
student would do on the clean set after one step on its labels, and learns from the gradient through that step.
`--method plain` and `--method clean` train the same student for as many steps with no teacher.

This is a small relative of "Meta Label Correction for Noisy Label Learning" (Zheng, Awadallah and Dumais, 2021).

The default data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad
from torch.utils.data import TensorDataset

import steadyloop as sl


@dataclass(frozen=True)
class Config:
    """Learn from wrong labels, with a teacher that a small clean set trains to correct them."""

    data: Path | None = sl.setting(None, "IDX files, a folder per class, or an .npz file; digits by default")
    clean_data: Path | None = sl.setting(None, "images with checked labels, for the clean, validation and test sets")
    size: int | None = sl.setting(None, "resize the images to this many pixels a side", low=1)
    method: Literal["meta", "plain", "clean"] = sl.setting("meta", "with the teacher, without, or on the clean set")
    noise: float = sl.setting(0.5, "share of the training labels to corrupt; 0 if yours are noisy", low=0, high=1)
    clean_share: float = sl.setting(0.05, "share of each class kept clean, without clean_data", low=0, high=0.5)
    epochs: int = sl.setting(40, "passes over the training set; raise it to train a run further", low=1)
    epoch_steps: int = sl.setting(50, "the most steps in an epoch; 0 for whole passes", low=0)
    batch_size: int = sl.setting(64, "noisy images in a step, and as many clean ones, over all processes", low=1)
    width: int = sl.setting(16, "channels of the student's first layer", low=1)
    lr: float = sl.setting(0.05, "peak learning rate of the student", low=0)
    teacher_lr: float = sl.setting(0.01, "learning rate of the teacher; 0 freezes it", low=0)
    clean_weight: float = sl.setting(1.0, "weight of the clean batch in the student's own loss", low=0)
    threads: int = sl.setting(1, "CPU threads of each process", low=1)
    seed: int = sl.setting(0, "seed of the clean set, the noise, the weights and the order", low=0, high=2**32 - 1)


def choose_clean(labels: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Mark `share` of each class at random, and at least one example of it."""
    chosen = torch.zeros(len(labels), dtype=torch.bool)
    order = torch.randperm(len(labels), generator=generator)
    for rows in (order[labels[order] == label] for label in range(int(labels.max()) + 1)):
        chosen[rows[: max(1, round(share * len(rows)))]] = True
    return chosen


def corrupt(labels: Tensor, count: int, classes: int, generator: torch.Generator) -> Tensor:
    """Move `count` of the labels, each to one of the other classes."""
    rows = torch.randperm(len(labels), generator=generator)[:count]
    given = labels.clone()
    given[rows] = (labels[rows] + torch.randint(1, classes, rows.shape, generator=generator)) % classes
    return given


def read_data(cfg: Config) -> tuple[TensorDataset, sl.datasets.Splits]:
    """Give the noisy set of (images, given labels, labels before corruption), and the sets that can be trusted."""
    data = sl.datasets.read_images(cfg.data, size=cfg.size)
    images, labels = data.train.tensors
    generator = torch.Generator().manual_seed(cfg.seed)
    if cfg.clean_data is None:
        chosen = choose_clean(labels, cfg.clean_share, generator)
        if chosen.all():
            raise sl.errors.DataError("The clean set takes every training image. Add images, or give --clean-data.")
        clean = sl.datasets.Splits(TensorDataset(images[chosen], labels[chosen]), data.valid, data.test, data.classes)
        images, labels = images[~chosen], labels[~chosen]
    else:
        clean = sl.datasets.read_images(cfg.clean_data, size=cfg.size)
        if clean.classes != data.classes:
            raise sl.errors.DataError(
                f"--clean-data has the classes {clean.classes}, but --data has {data.classes}. Give both the same."
            )
        if (shape := clean.train.tensors[0].shape[1:]) != images.shape[1:]:
            raise sl.errors.DataError(
                f"--clean-data has images of shape {tuple(shape)}, but --data of {tuple(images.shape[1:])}. "
                "Give both the same channels, and set --size."
            )
    given = corrupt(labels, round(cfg.noise * len(data.train)), len(data.classes), generator)
    return TensorDataset(images, given, labels), clean


class Student(nn.Module):
    """A small convolutional network. It has no BatchNorm, whose statistics the trial step would disturb."""

    def __init__(self, shape: torch.Size, classes: int, width: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.body = nn.Sequential()
        while not self.body or max(rows, columns) > 7:
            self.body.extend([nn.Conv2d(channels, width, 3, stride=2, padding=1), nn.GroupNorm(1, width), nn.ReLU()])
            channels, width, rows, columns = width, 2 * width, (rows + 1) // 2, (columns + 1) // 2
        self.body.extend([nn.Flatten(), nn.Linear(channels * rows * columns, 128), nn.LayerNorm(128), nn.ReLU()])
        self.head = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(2 * images - 1))
        return logits


class Teacher(nn.Module):
    """Turns a given label and the student's opinion into a soft label. Untrained, it believes the given label.

    One small network scores every class, so that a few clean examples are enough to train it.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.trust = math.log(2 * (classes - 1))  # Puts two thirds of the weight on the given label.
        self.hidden = nn.Linear(3, 32)
        self.out = nn.Linear(32, 1, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        given = F.one_hot(labels, logits.shape[1]).to(logits.dtype)
        opinion = logits.log_softmax(1)
        agreement = (opinion.exp() * given).sum(1, keepdim=True).expand_as(given)
        correction = self.out(self.hidden(torch.stack([given, opinion, agreement], dim=2)).tanh()).squeeze(2)
        return F.softmax(self.trust * given + correction, dim=1)


def loss_after_step(
    student: nn.Module, lr: float, images: Tensor, targets: Tensor, clean_images: Tensor, clean_labels: Tensor
) -> Tensor:
    """The clean loss after a trial step of SGD towards `targets`. Its gradient reaches them, and not the student."""

    def loss(weights: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(student, weights, inputs), labels)

    weights = {name: weight.detach() for name, weight in student.named_parameters()}
    gradients = grad(loss)(weights, images, targets)
    return loss({name: weights[name] - lr * gradients[name] for name in weights}, clean_images, clean_labels)


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor | sl.Mean]:
    images, labels = batch
    logits = model(images)
    return {"acc": sl.accuracy(logits, labels), "loss": F.cross_entropy(logits, labels)}


def train(cfg: Config, folder: str | Path = "runs/noisy-labels", *, fresh: bool = False) -> None:
    noisy, clean = read_data(cfg)
    torch.set_num_threads(cfg.threads)

    with sl.Run(
        folder, cfg, cfg.seed, save_every="10s", allow_change=["epochs", "threads"], fresh=fresh, deterministic=True
    ) as run:
        if cfg.noise == 0 and cfg.clean_data is None:
            run.print("The clean, validation and test labels are taken on trust. Give checked ones with --clean-data.")

        def shuffled(dataset: TensorDataset) -> sl.Loader:
            # A short last batch would make a jolt of a step.
            return sl.Loader(dataset, cfg.batch_size, shuffle=True, drop_last=len(dataset) > cfg.batch_size)

        loader = shuffled(noisy)
        valid = sl.Loader(clean.valid, batch_size=512)
        steps = min(len(loader), cfg.epoch_steps or len(loader))

        student = run.parallel(Student(noisy.tensors[0].shape[1:], len(clean.classes), cfg.width))
        opt = torch.optim.SGD(student.parameters(), lr=cfg.lr, momentum=0.9, weight_decay=5e-4)
        schedule = sl.WarmupCosine(opt, warmup=0, total=cfg.epochs * steps)
        run.track(student=student, opt=opt, schedule=schedule)

        if cfg.method == "meta":
            teacher = run.parallel(Teacher(len(clean.classes)))
            teacher_opt = torch.optim.Adam(teacher.parameters(), lr=cfg.teacher_lr)
            clean_batches = shuffled(clean.train).cycle()
            run.track(teacher=teacher, teacher_opt=teacher_opt, clean_batches=clean_batches)
        elif cfg.method == "plain":
            loader = shuffled(TensorDataset(*map(torch.cat, zip(noisy.tensors[:2], clean.train.tensors, strict=True))))
        else:
            loader = shuffled(clean.train)

        for _epoch in run.epochs(cfg.epochs):
            for batch in run.batches(loader, steps=steps):
                images, labels = batch[:2]
                if cfg.method == "meta":
                    clean_images, clean_labels = next(clean_batches)
                    both = student(torch.cat([images, clean_images]))
                    logits, clean_logits = both.split([len(images), len(clean_images)])
                    targets = teacher(logits.detach(), labels)

                    # Each rank tries a step on its own slices, and DDP averages the teacher's gradients.
                    meta_loss = loss_after_step(sl.unwrap(student), cfg.lr, images, targets, clean_images, clean_labels)
                    teacher_opt.zero_grad()
                    meta_loss.backward()
                    teacher_opt.step()
                    run.log(teacher={"loss": meta_loss, "kept": sl.accuracy(targets, labels)})
                    if cfg.noise:
                        run.log(teacher={"acc": sl.accuracy(targets, batch[2])})

                    loss = F.cross_entropy(logits, targets.detach())
                    loss = loss + cfg.clean_weight * F.cross_entropy(clean_logits, clean_labels)
                else:
                    loss = F.cross_entropy(student(images), labels)
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss, lr=schedule.get_last_lr()[0])
                schedule.step()
            run.evaluate(student, valid, score)

        test = run.evaluate(student, sl.Loader(clean.test, batch_size=512), score, name="test")
        run.print(f"test/acc {test['acc']:.2%} on {len(clean.test)} held-out images. The run is in {folder}")


if __name__ == "__main__":
    sl.command_line(train, Config, folder="runs/noisy-labels")
