"""Train with an EMA and two optimizers under DDP and FSDP2, unbroken and resumed. Usage: ema_on_ranks.py FOLDER"""

import contextlib
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import steadyloop as sl
from steadyloop.errors import UsageError


def score(model, batch):
    return {"loss": model(batch[0]).square().mean()}


def train(folder, shard, steps):
    with sl.Run(folder, {"steps": steps}, allow_change="steps", progress=False, device="cpu") as run:
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
        model.register_parameter("unused", nn.Parameter(torch.ones(3), requires_grad=False))
        model = run.parallel(model, shard=shard)
        plain = sl.unwrap(model)
        optimizer = sl.Optimizers(torch.optim.AdamW(plain[index].parameters(), lr=0.1) for index in (0, 2))
        scheduler = sl.Schedulers(sl.WarmupCosine(member, 1, 6) for member in optimizer)
        ema = sl.EMA(model, 0.3, warmup=True)
        run.track(model=model, opt=optimizer, scheduler=scheduler, ema=ema)
        loader = sl.Loader(TensorDataset(torch.linspace(-1, 1, 32).view(8, 4)), batch_size=4)
        for batch in run.batches(loader, steps=steps):
            optimizer.zero_grad()
            score(model, batch)["loss"].backward()
            optimizer.step()
            scheduler.step()
            ema.update()
            run.evaluate(model, loader, score, "before")
            with ema.applied():
                run.evaluate(model, loader, score, "applied")
            run.evaluate(model, loader, score, "after")
            with contextlib.suppress(UsageError):
                run.evaluate(ema.module, loader, score, "module")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, shard in {"ddp": False, "fsdp": True}.items():
        train(root / f"{name}-unbroken", shard, 5)
        train(root / name, shard, 2)
        train(root / name, shard, 5)
