"""Train on noisy and clean labels in the manner of meta label correction. Arguments: rank, size, runid, log file."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from steadyloop import classic as utils

rank, world_size, runid = map(int, sys.argv[1:4])
utils.ddp_setup(rank, world_size, runid)
logger = utils.get_logger(sys.argv[4], rank)

torch.manual_seed(0)
points = torch.randn(384, 4)
labels = points[:, :3].argmax(1)
noisy = torch.where(torch.rand(384) < 0.1, torch.randint(3, (384,)), labels)
silver, gold = TensorDataset(points[:256], noisy[:256]), TensorDataset(points[256:288], labels[256:288])
silver_loader = DataLoader(silver, batch_size=16, sampler=DistributedSampler(silver))
gold_batches = utils.DataIterator(DataLoader(gold, batch_size=8, sampler=DistributedSampler(gold)))
test_loader = DataLoader(TensorDataset(points[288:], labels[288:]), batch_size=40)

# DDP sends BatchNorm's buffers in each forward pass, so evaluating through it on one rank would hang.
net = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3))
model = torch.nn.parallel.DistributedDataParallel(utils.tocuda(rank, net))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

history = []
for epoch in range(8):
    if rank == 0:
        history.append(utils.evaluate(rank, model, test_loader))
        logger.info(f"Epoch {epoch} starts at accuracy {history[-1]:.3f}")
    silver_loader.sampler.set_epoch(epoch)
    for batch in silver_loader:
        inputs, targets = utils.tocuda(rank, [torch.cat(pair) for pair in zip(batch, next(gold_batches), strict=True)])
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
logger.warning(f"Rank {rank} is done")
