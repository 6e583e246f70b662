"""A run whose model is sharded. It stays as it is, since `format-1/sharded` and `format-1/finished` must fit it.

Usage: sharded.py FOLDER [STEP TO BE KILLED AT]
"""

import os
import signal
import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

import steadyloop as sl


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))  # Five rows split unevenly; one leaves none.


def train(folder, killed_at=None):
    with sl.Run(folder, save_every=6, keep=1, progress=False, device="cpu") as run:
        model = run.parallel(network(), shard=True)
        opt = torch.optim.AdamW(model.parameters(), lr=0.05)
        run.track(model=model, opt=opt)
        index = torch.arange(16)
        inputs = (index[:, None] * torch.tensor([3, 5, 7]) % 11 - 5) / 4
        loader = sl.Loader(TensorDataset(index, inputs), batch_size=4, shuffle=True)
        for _ in run.epochs(3):
            for samples, x in run.batches(loader):
                if run.step == killed_at:
                    sl.read_run(folder)  # Waits for the save.
                    run.gather(None)
                    os.kill(os.getpid(), signal.SIGKILL)
                loss = (model(x) - x[:, :1]).square().mean()
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss, exact={"samples": samples.square().double().mean()})


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
