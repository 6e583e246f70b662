"""One Accelerate script, with plain loops or a run's. Each rank writes what it ended with, and what each step saw.

Arguments: a folder, and a JSON object of options. With `kill`, each start dies after it has saved that many steps.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steadyloop as sl


class Net(nn.Module):
    """`rare` is used by the first batch of a group alone."""

    def __init__(self, dropout, unused):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 1))
        self.rare = nn.Linear(4, 1) if unused else None

    def forward(self, x, is_first=False):
        return self.layers(x) + (self.rare(x) if is_first and self.rare else 0)


class Ragged:
    batches = ((0, 1), (2, 3, 4), (5, 6), (7, 8, 9, 10), (11, 12), (13, 14), (15, 16, 17), (18, 19), (20, 21, 22))

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return map(list, self.batches)


def train(folder, plain=False, die=None, dropout=0.0, unused=False, scaler=False, steps=None, loader=(), **settings):
    options = {"save_every": 1, "progress": False, "device": "cpu", "reseed": settings.pop("reseed", True)}
    accelerator = Accelerator(
        cpu=True,
        mixed_precision="bf16",
        gradient_accumulation_steps=3,
        dataloader_config=DataLoaderConfiguration(**settings),
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=unused)],
    )
    if scaler:  # Accelerate makes one only on a GPU. This one overflows now and then.
        accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**126, growth_factor=64, growth_interval=1)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(23, 4), torch.randn(23, 1) * 4, torch.arange(23))
    loader = DataLoader(
        data, **({"batch_sampler": Ragged()} if loader == "ragged" else {"batch_size": 3, **dict(loader)})
    )
    model = Net(dropout, unused)
    opt = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    model, opt, loader, scheduler = accelerator.prepare(model, opt, loader, scheduler)

    with contextlib.nullcontext() if plain else sl.Run(folder, **options) as run:
        if run:
            run.track(model=model, opt=opt, scheduler=scheduler)
        state = run.state if run else {}
        state["seen"] = []

        def batches():
            if run and steps:
                yield from run.batches(loader, steps)
            for _ in () if run and steps else run.epochs(2) if run else range(2):
                yield from run.batches(loader) if run else loader

        for x, y, indices in batches():
            if die:
                die(run)
            with accelerator.accumulate(model):
                loss = (model(x, accelerator.step % 3 == 1) - y).square().mean()
                accelerator.backward(loss)
                opt.step()
                scheduler.step()
                opt.zero_grad()
            state["seen"].append([indices.tolist(), accelerator.sync_gradients, opt.step_was_skipped, loss.item()])
        found = {"seen": state["seen"], "weights": dict(model.state_dict()), "lr": scheduler.get_last_lr()}
        if run:
            found["evaluated"] = run.predict(model, loader, lambda _, batch: batch[2]).tolist()
    return found


def every(count, die):
    """Dies after a start has made that many steps."""
    calls = iter(range(count + 1))

    def check(run):
        if next(calls) == count:
            sl.read_run(run.folder)  # Waits for the checkpoint.
            run.gather(None)
            die()

    return check


if __name__ == "__main__":
    root, rank = Path(sys.argv[1]), os.environ.get("RANK", "0")
    for name, options in json.loads(sys.argv[2]).items():
        if count := options.pop("kill", None):
            options["die"] = every(count, lambda: os.kill(os.getpid(), signal.SIGKILL))
        torch.save(train(root / name, **options), root / f"{name}-{rank}.pt")
    if torch.distributed.is_initialized():  # torch can hang as it frees a group whose last collective is under way.
        torch.distributed.barrier()
