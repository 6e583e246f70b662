"""Mistake: a scheduler that steps once an epoch is not tracked."""

import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda epoch: 0.5**epoch)
    run.track(model=model, opt=opt)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            run.log(loss=update(model, opt, x, y))
        schedule.step()
