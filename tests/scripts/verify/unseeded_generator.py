"""Mistake: a generator has no seed. Tracking it does not mend that."""

import numpy as np
import torch
from shared import loader, net, update

import steadyloop as sl

with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    rng = np.random.default_rng()
    run.track(model=model, opt=opt, rng=rng)
    train = loader()
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            x = x * rng.uniform(0.5, 1.5)
            run.log(loss=update(model, opt, x, y))
