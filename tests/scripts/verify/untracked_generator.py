"""Mistake: a seeded generator is not tracked."""

import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    noise = torch.Generator().manual_seed(3)
    run.track(model=model, opt=opt)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            x = x + torch.randn(x.shape, generator=noise)
            run.log(loss=update(model, opt, x, y))
