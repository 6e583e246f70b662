"""Compute a metric between an epoch's two loops. Started alone, it leaves within the second."""

import sys

import torch
from torchmetrics.classification import BinaryAUROC

import steadyloop as sl

generator = torch.Generator().manual_seed(0)
data = torch.rand(36, generator=generator), torch.randint(2, (36,), generator=generator)

with sl.Run(sys.argv[1], save_every=1, progress=False) as run:
    metric = BinaryAUROC()
    run.track(metric=metric)
    for _ in run.epochs(1):
        for scores, labels in run.batches(sl.Loader(data, 6)):
            metric.update(scores, labels)
        print(f"AUROC {metric.compute():.6f}")
        metric.reset()
        for index in run.steps(4):
            if run.world_size == 1 and index == 2:
                sys.exit(0)
