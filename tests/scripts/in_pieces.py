"""Train with Stepper(pieces=). Usage: in_pieces.py ROOT SCENARIO[:STEP_TO_DIE_AT]..."""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

import steadyloop as sl

PIECES = int(os.environ.get("PIECES", 8))
BAD_SAMPLE = int(os.environ.get("BAD_SAMPLE", -1))


class Texts:
    """Of 2 to 7 tokens, with one replaced at random."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = (torch.arange(2 + index % 6) * 3 + index) % 11
        tokens[random.randrange(len(tokens))] = int(torch.randint(11, ()))
        return tokens, torch.full(tokens.shape, float("nan") if index == BAD_SAMPLE else 1.0)


def padded(samples):
    tokens, scales = (pad_sequence(list(field), batch_first=True) for field in zip(*samples, strict=True))
    targets = tokens.roll(1, 1).masked_fill((scales == 0) | (torch.rand(tokens.shape) < 0.2), -100)
    return {"tokens": tokens, "scales": scales, "targets": targets, "noise": np.random.rand()}


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(11, 24), nn.Linear(24, 11)
        self.body = nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24), nn.GELU(), nn.Dropout(0.2))

    def forward(self, batch):
        x = self.table(batch["tokens"]) * batch["scales"].unsqueeze(-1)
        return self.out(self.body(x + batch["noise"] * torch.randn_like(x) * random.random()))


def token_loss(model, batch):
    logits, targets = model(batch).flatten(0, 1).float(), batch["targets"].flatten()
    return sl.Mean(functional.cross_entropy(logits, targets, reduction="sum"), (targets != -100).sum())


def language(run, alive, precision="bf16", workers=0, micro_batch=None):
    """Batches of 19, 19 and 3, so the last leaves most pieces empty and some ranks idle."""
    model = run.parallel(Language())
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule, ema = torch.optim.lr_scheduler.ExponentialLR(opt, 0.97), sl.EMA(model, 0.9)
    helpers = {"scheduler": schedule, "ema": ema, "micro_batch": micro_batch}
    stepper = sl.Stepper(model, opt, pieces=PIECES, clip=0.5, precision=precision, **helpers)
    run.track(model=model, opt=opt, schedule=schedule, ema=ema, stepper=stepper)
    train = sl.Loader(Texts(41), 19, shuffle=True, collate_fn=padded, num_workers=workers)
    for _ in run.epochs(5):
        for batch in run.batches(train):
            alive()
            loss = stepper(lambda piece: token_loss(model, piece), batch)
            run.log(loss=loss, norm=stepper.grad_norm, lr=schedule.get_last_lr()[0], skipped=stepper.skipped)
        run.evaluate(ema.module, sl.Loader(Texts(13), 9, collate_fn=padded), lambda m, x: {"loss": token_loss(m, x)})


def halves(run, alive):
    language(run, alive, "fp16", workers=run.world_size % 2)


class Vision(nn.Module):
    """With buffers that a pass changes, a generator of its own, and parameters that few passes use, or none."""

    def __init__(self):
        super().__init__()
        self.convolve, self.norm = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)
        self.out = nn.utils.parametrizations.spectral_norm(nn.Linear(36, 3))
        self.seldom, self.never, self.rng = nn.Linear(36, 36), nn.Linear(2, 2), np.random.default_rng(3)

    def forward(self, x):
        x = self.norm(self.convolve(x)).relu().flatten(1)
        return self.out(self.seldom(x) if self.rng.random() < 0.05 else x)


def images(count):
    return torch.randn(count, 1, 5, 5, generator=torch.Generator().manual_seed(count)), torch.arange(count) % 3


def vision(run, alive):
    """The script unpacks and changes its batches, and adds one of another size from a second loader."""
    model, scale, noise = run.parallel(Vision()), torch.ones((), device=run.device), torch.Generator().manual_seed(1)
    opt = torch.optim.AdamW([*model.parameters(), scale.requires_grad_()], lr=0.01)
    unlabelled = sl.Loader(images(50)[0], 17, shuffle=True).cycle()
    run.track(unlabelled=unlabelled, model=model, scale=scale, noise=noise, opt=opt)
    stepper = sl.Stepper(model, opt, pieces=PIECES)
    run.track(stepper=stepper)

    def loss_fn(piece):
        (x, y), other = piece
        x = x + 0.1 * torch.randn(x.shape, generator=noise).to(x.device)
        return functional.cross_entropy(model(x) * scale, y) + 0.1 * model(other).square().mean()

    for _ in run.epochs(3):
        for x, y in run.batches(sl.Loader(images(33), 12, shuffle=True)):
            alive()
            run.log(loss=stepper(loss_fn, ((x / 2, y), next(unlabelled))))
    outputs = run.predict(model, sl.Loader(images(11)[0], 7), lambda m, x: m.convolve(x).sum((1, 2, 3)))
    run.log({f"out{index}": value for index, value in enumerate(outputs)})


def by_hand(run, alive):
    """Batches that the script draws, for two steppers, one of which draws its own."""
    maker, critic = (run.parallel(nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, x))) for x in (3, 1))
    optimizers = [torch.optim.Adam(x.parameters(), lr=0.01) for x in (maker, critic)]
    make = sl.Stepper(maker, optimizers[0], pieces=PIECES)
    judge = sl.Stepper(critic, optimizers[1], pieces=PIECES, micro_batch=2)
    run.track(maker=maker, critic=critic, opt0=optimizers[0], opt1=optimizers[1], make=make, judge=judge)

    def made():
        return critic(maker(torch.randn(4, 3, device=run.device))).sigmoid().mean()

    for _ in run.steps(9):
        alive()
        real = torch.randn(21, 3).to(run.device) + 2
        run.log(judged=judge(lambda x: made() - critic(x).sigmoid().mean(), real), made=make(lambda _: -made(), None))


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.randn(3) + index for index in range(23))


def plain(run, alive, loader, change=lambda x: x, momentum=0.9):
    model = run.parallel(nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, 1)))
    opt = torch.optim.SGD(model.parameters(), lr=0.001, momentum=momentum)
    stepper = sl.Stepper(model, opt, pieces=PIECES)
    run.track(model=model, opt=opt, stepper=stepper)
    for x in run.batches(loader, steps=7):
        alive()
        run.log(loss=stepper(lambda x: model(x).square().mean(), change(x)))


def stream(run, alive):
    plain(run, alive, sl.Loader(Stream(), 10, collate_fn=lambda rows: torch.stack(rows) * random.random()))


def ready_made(run, alive):
    plain(run, alive, [torch.randn(size, 3) for size in (9, 2, 20)])


def dropping(run, alive):
    def collate(rows):
        kept = [row for row in rows if row[0] > -0.3]
        return torch.stack(kept) if kept else None

    plain(run, alive, sl.Loader(list(torch.randn(40, 3)), 20, collate_fn=collate, seed_each="batch"))


def centred(run, alive):
    """A mistake: the batch's mean is that of one rank's share."""
    plain(
        run, alive, sl.Loader(torch.randn(64, 3), 16), lambda x: x - x.mean(), momentum=0
    )  # Only the weights show it.


def own_batches(run, alive):
    """A mistake: each rank makes another batch."""
    model = run.parallel(nn.Linear(3, 1))
    stepper = sl.Stepper(model, torch.optim.SGD(model.parameters(), lr=0.1), pieces=PIECES)
    run.track(model=model, opt=stepper.optimizer, stepper=stepper)
    for _ in run.steps(2):
        stepper(lambda x: model(x).mean(), torch.ones(8, 3) * run.rank)


def sharded(run, alive):
    model = run.parallel(nn.Linear(3, 1), shard=True)
    sl.Stepper(model, torch.optim.SGD(model.parameters(), lr=0.1), pieces=PIECES)


def main(root, name, die=None):
    with sl.Run(Path(root, name), save_every=4, deterministic=True, progress=False) as run:

        def alive():
            if str(run.step) == die:
                sl.read_run(run.folder)  # Waits for the checkpoint,
                run.mean("loss" if name != "by_hand" else "made")  # and has the rows written.
                run.gather(None)
                os.kill(os.getpid(), signal.SIGKILL)

        globals()[name](run, alive)


if __name__ == "__main__":
    if "GROUP" in os.environ:  # NCCL allows one rank on a GPU.
        torch.distributed.init_process_group(os.environ["GROUP"])
    for scenario in sys.argv[2:]:
        main(sys.argv[1], *scenario.split(":"))
