"""Train a tiny classifier in the manner of DeiT, alone or under a launcher."""

import argparse
import logging

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from steadyloop import classic as utils

args = argparse.Namespace(dist_url="env://", world_size=1, epochs=4)
utils.init_distributed_mode(args)
logging.basicConfig(level=logging.INFO if utils.is_main_process() else logging.WARNING)

torch.manual_seed(0)
points = torch.randn(128, 4)
data = TensorDataset(points, points[:, :3].argmax(1))
sampler = DistributedSampler(data, num_replicas=utils.get_world_size(), rank=utils.get_rank())
loader = DataLoader(data, batch_size=16, sampler=sampler)
model = torch.nn.Linear(4, 3)
if args.distributed:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

history = []
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    metric_logger = utils.MetricLogger(delimiter="  ")
    metric_logger.add_meter("lr", utils.SmoothedValue(window_size=1, fmt="{value:.6f}"))
    for samples, targets in metric_logger.log_every(loader, 10, f"Epoch: [{epoch}]"):
        outputs = model(samples)
        loss = F.cross_entropy(outputs, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        metric_logger.update(loss=loss, lr=optimizer.param_groups[0]["lr"])
        metric_logger.meters["acc1"].update((outputs.argmax(1) == targets).float().mean(), n=len(targets))
    metric_logger.synchronize_between_processes()
    print("Averaged stats:", metric_logger)
    history.append({name: meter.global_avg for name, meter in metric_logger.meters.items()})
