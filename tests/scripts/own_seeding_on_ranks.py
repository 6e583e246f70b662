"""Under reseed=False, `run.parallel` and `run.evaluate` against the plain code. It takes a folder."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import steadyloop as sl

dist.init_process_group("gloo")
values = torch.arange(10.0)
loaders = [DataLoader(values, size, sampler=DistributedSampler(values)) for size in (3, 4)] + [DataLoader(values, 4)]
loaders.append(DataLoader(values[dist.get_rank() :: 3], 4))  # divided by the script itself


def train(wrap, steps, evaluate):
    torch.manual_seed(dist.get_rank())
    model = wrap(nn.Sequential(nn.Linear(8, 33), nn.Dropout(0.1), nn.Linear(33, 1)))
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for _ in steps(model, opt):
        opt.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        opt.step()
        for loader in loaders:
            evaluate(model, loader)
    return list(model.parameters())


def steps(model, opt):
    run.track(model=model, opt=opt)
    return run.steps(4)


def evaluate(model, loader):
    assert run.evaluate(model, loader, lambda _, x: {"mean": x.mean(), "each": x}) == pytest.approx(
        {"mean": 4.5, "each": 4.5}
    )
    assert run.predict(model, DataLoader(values, 4, generator=torch.Generator()), lambda _, x: x).equal(values)


expected = train(nn.parallel.DistributedDataParallel, lambda *_: range(4), lambda _, loader: list(loader))
with sl.Run(sys.argv[1], reseed=False, progress=False) as run:
    found = train(run.parallel, steps, evaluate)
assert all(map(torch.equal, found, expected))
dist.barrier()
dist.destroy_process_group()
