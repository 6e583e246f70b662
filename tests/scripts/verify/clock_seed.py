"""Mistake: the seed comes from the clock."""

import time

import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    torch.manual_seed(int(time.time()))
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    run.track(model=model, opt=opt)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            run.log(loss=update(model, opt, x, y))
