"""Mistake: a second module is trained but not tracked."""

import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    stem = torch.nn.Linear(4, 4)
    opt.add_param_group({"params": stem.parameters()})
    run.track(model=model, opt=opt)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            x = stem(x)
            run.log(loss=update(model, opt, x, y))
