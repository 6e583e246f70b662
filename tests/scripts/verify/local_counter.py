"""Mistake: a local counter steers the rate."""

import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    updates = 0
    run.track(model=model, opt=opt)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            updates += 1
            opt.param_groups[0]["lr"] = 0.05 * min(1, updates / 20)
            run.log(loss=update(model, opt, x, y))
