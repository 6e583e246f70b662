"""The floor for a step: index_select on tensors, with no logging, checks or checkpoints."""

import torch
from job import Job
from torch.nn.functional import cross_entropy


def main(job: Job) -> None:
    model = job.model().to(job.device)
    optimizer = job.optimizer(model)
    inputs, targets = job.train.tensors
    for indices in torch.randperm(len(inputs)).split(job.batch_size):
        x, y = inputs.index_select(0, indices), targets.index_select(0, indices)
        if job.device != "cpu":
            x, y = x.to(job.device), y.to(job.device)
        loss = cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    job.valid[0]  # The clock stops when evaluation begins.
