"""The mistakes of a first port, one for each value of the argument."""

import sys

import torch
from torchmetrics import MeanMetric

import steadyloop as sl

mistake = sys.argv[1]
early_model = torch.nn.Linear(2, 1)  # as in an earlier cell of a notebook

with sl.Run("run") as run:
    model = early_model if mistake == "early-model" else torch.nn.Linear(2, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, opt=opt)
    metric, ahead = MeanMetric(), torch.randn(4, 2)
    for _ in run.steps(4):
        loss = model(ahead if mistake == "prefetch" else torch.randn(4, 2)).square().mean()
        if mistake == "prefetch":  # as in nanoGPT
            ahead = torch.randn(4, 2)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if mistake == "metric":
            metric.update(loss.detach())
            run.log(mean=metric.compute())
