"""The data, model and update that the scripts in this folder have in common."""

import torch
from torch import nn
from torch.nn import functional

import steadyloop as sl

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(1))
Y = torch.arange(20) % 3


def loader():
    return sl.Loader((X, Y), batch_size=4, shuffle=True)


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3))


def update(model, optimizer, x, y):
    loss = functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def score(model, batch):
    return {"loss": functional.cross_entropy(model(batch[0]), batch[1])}
