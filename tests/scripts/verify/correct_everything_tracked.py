"""Correct: all that the planted mistakes lose is tracked, or kept in run.state."""

import copy
import time

import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    teacher = copy.deepcopy(model).eval()
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda epoch: 0.5**epoch)
    smooth, noise = sl.EMA(model, 0.9), torch.Generator().manual_seed(3)
    run.state["seen"], began = 0, time.time()
    run.track(model=model, opt=opt, schedule=schedule, smooth=smooth, noise=noise)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            run.state["seen"] += len(x)
            x = x + torch.randn(x.shape, generator=noise) / run.state["seen"]
            run.log(loss=update(model, opt, x, y))
            smooth.update()
            run.log({"teacher": teacher(x).mean(), "perf/seconds": time.time() - began})
        schedule.step()
        run.log(mean=run.mean("loss"))
