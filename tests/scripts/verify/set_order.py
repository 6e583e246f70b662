"""Mistake: the samples are in the order of a set of their names."""

import torch
from shared import X, Y, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    names = {f"sample-{index}" for index in range(20)}
    order = [int(name.partition("-")[2]) for name in names]
    run.track(model=model, opt=opt)
    train = sl.Loader((X[order], Y[order]), batch_size=4)
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            run.log(loss=update(model, opt, x, y))
