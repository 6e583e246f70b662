"""A run with dropout and BatchNorm that sleeps through its first SLURM allocation, and is quick anywhere else."""

import os
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import steadyloop as sl


def main(folder, pause=0.0):
    pause = 0.0 if os.environ.get("SLURM_RESTART_COUNT") else float(pause)
    # Only a signal saves mid-run, and a requeue must not take fresh=True as a wish to start over.
    with sl.Run(folder, save_every=10_000, fresh=True, progress=False, device="cpu") as run:
        model = run.parallel(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        run.track(model=model, opt=optimizer)
        points = torch.randn(80, 8)
        loader = sl.Loader(TensorDataset(points, points[:, :3].argmax(1)), batch_size=8, shuffle=True)
        print(f"rank {run.rank} of {run.world_size}", flush=True)
        for _ in run.epochs(8):
            for x, y in run.batches(loader):
                loss = functional.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
                time.sleep(pause)
            run.evaluate(model, loader, lambda model, batch: {"acc": sl.accuracy(model(batch[0]), batch[1])})


if __name__ == "__main__":
    main(*sys.argv[1:])
