"""Compute metrics whose states are lists after a loop, on any number of ranks. Argument: the folder."""

import sys

import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC
from torchmetrics.retrieval import RetrievalMRR

import steadyloop as sl

generator = torch.Generator().manual_seed(0)
data = torch.rand(36, generator=generator), torch.randint(2, (36,), generator=generator), torch.arange(36) % 6

with sl.Run(sys.argv[1], progress=False) as run:
    # torchmetrics gathers the first one's lists joined, and the second one's item by item.
    metrics = MetricCollection({"auroc": BinaryAUROC(), "mrr": RetrievalMRR()}, compute_groups=False)
    run.track(metrics=metrics)
    for scores, labels, queries in run.batches(sl.Loader(data, 6)):
        metrics.update(scores, labels, indexes=queries)
    print(*(f"{name}={value:.6f};" for name, value in metrics.compute().items()))
