"""A run with dropout, BatchNorm, augmentation, workers, accumulation and a scheduler, for tests to kill."""

import argparse
import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

import steadyloop as sl
from steadyloop.distributed.launch import restarted


class Augmented(Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(8) + np.random.randn() + random.gauss(0, 1)
        return self.x[index] + 0.1 * noise, self.x[index, :3].argmax()


def score(model, batch):
    x, y = batch
    return {"acc": sl.accuracy(model(x), y), "loss": functional.cross_entropy(model(x), y)}


def main(arguments=None, reached=lambda phase, step=None: None):
    """`reached` is told as the resume, each step and the ending begin."""
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--context")
    parser.add_argument("--save-every", type=int, default=3)
    parser.add_argument("--shard", action="store_true")
    parser.add_argument(
        "--die-once-at", type=int, help="the step at which the last rank kills itself, unless restarted"
    )
    args = parser.parse_args(arguments)

    print("starting", flush=True)
    with sl.Run(args.folder, save_every=args.save_every, maximize="val/acc", progress=False, device="cpu") as run:
        layers = [
            nn.Linear(8, 32, bias=False),
            nn.BatchNorm1d(32),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(32, 32, bias=False),
            nn.Linear(32, 3),
        ]
        model = run.parallel(nn.Sequential(*layers), **({"shard": True} if args.shard else {"bucket_cap_mb": 0.001}))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.epochs * 10)
        run.track(model=model, opt=optimizer, scheduler=scheduler)
        options = {"num_workers": args.workers, "multiprocessing_context": args.context}
        train = sl.Loader(Augmented(87), batch_size=9, shuffle=True, persistent_workers=bool(args.context), **options)
        valid = sl.Loader(Augmented(13), batch_size=9)
        reached("resume")
        for _ in run.epochs(args.epochs):
            for x, y in run.batches(train):
                reached("training", run.step)
                loss = functional.cross_entropy(model(x), y)
                loss.backward()
                if run.step == args.die_once_at and run.rank == run.world_size - 1 and not restarted():
                    os.kill(os.getpid(), signal.SIGKILL)
                if run.step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                run.log(loss=loss, lr=scheduler.get_last_lr()[0])
                run.print("step", run.step, flush=True)
            run.log(epoch_loss=run.mean("loss"))
            run.evaluate(model, valid, score)
        reached("ending")
        run.evaluate(model, valid, score, name="test")


if __name__ == "__main__":
    main()
