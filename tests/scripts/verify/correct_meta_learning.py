"""Correct: two stages with no loader and no log, and a throw-away model and optimizer in each step of the second."""

import copy

import torch
from shared import X, Y, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = net()
    opt = torch.optim.Adam(model.parameters())
    run.track(model=model, opt=opt)
    for _ in run.steps():
        update(model, opt, X, Y)
    for _ in run.steps(1000):
        fast = copy.deepcopy(model)
        inner = torch.optim.Adam(fast.parameters(), lr=0.01)
        for task in torch.randint(20, (2, 4)):
            update(fast, inner, X[task], Y[task])
        with torch.no_grad():
            for slow, adapted in zip(model.parameters(), fast.parameters(), strict=True):
                slow.lerp_(adapted, 0.5)
