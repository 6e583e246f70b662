"""A regression under DistributedDataParallel. Usage: torchrun --nproc-per-node 3 with_ddp.py FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import steadyloop as sl


def main(out):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    x = torch.randn(250, 8)
    data = TensorDataset(x, x.sin().sum(1, keepdim=True))
    torch.manual_seed(1 + dist.get_rank())
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 8, sampler=sampler)
    net = nn.Sequential(nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Tanh(), nn.Dropout(0.1), nn.Linear(33, 1))
    model = DistributedDataParallel(net)
    opt = torch.optim.Adam(model.parameters(), lr=0.01)
    run = sl.Run(out, reseed=False, save_every=7, device="cpu").start()
    run.track(model=model, opt=opt)
    for epoch in run.epochs(4):
        sampler.set_epoch(epoch)
        for inputs, targets in run.batches(loader):
            loss = nn.functional.mse_loss(model(inputs), targets)
            opt.zero_grad()
            loss.backward()
            opt.step()
            run.log(loss=loss)
    run.finish()
    if dist.get_rank() == 0:
        out.mkdir(parents=True, exist_ok=True)
        torch.save(net.state_dict(), out / "model.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()  # Only now, so that the DDP wrapper is not the group's last owner.
