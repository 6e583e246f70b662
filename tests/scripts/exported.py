"""Train one step under FSDP2, and leave the whole weights beside the run as a reference."""

import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import steadyloop as sl

with sl.Run(sys.argv[1], progress=False, device="cpu") as run:
    model = fully_shard(nn.Linear(4, 5), mesh=init_device_mesh("cpu", (run.world_size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, opt=optimizer)
    for _ in run.steps(1):
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if run.is_main:
        torch.save(whole, sys.argv[2])
