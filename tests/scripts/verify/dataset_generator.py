"""Mistake: the dataset keeps a generator in a closure, where Loader cannot key it."""

import numpy as np
import torch
from shared import X, Y, net, update

import steadyloop as sl


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.jitter = lambda: rng.normal()

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.jitter(), Y[index]


with sl.Run("runs/a") as run:
    model = run.parallel(net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.05)
    run.track(model=model, opt=opt)
    train = sl.Loader(Noisy(), batch_size=4, shuffle=True)
    for _ in run.epochs(3):
        for x, y in run.batches(train):
            run.log(loss=update(model, opt, x, y))
