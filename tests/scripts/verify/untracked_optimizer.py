"""Mistake: the optimizer is not tracked. The script logs nothing."""

import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    run.track(model=model)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            update(model, opt, x, y)
