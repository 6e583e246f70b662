"""The cost of a Run under DDP. Usage: torchrun --standalone --nproc-per-node 2 benchmarks/ranks.py"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from core import BATCH, setup, update
from measure import interleaved, report
from torch.nn.parallel import DistributedDataParallel

import steadyloop as sl

STEPS = 1500


def main(root: Path) -> None:
    model, optimizer, data = setup(STEPS * BATCH * sl.world_size())
    (inputs, targets), other = data.tensors, torch.tensor(0.5)

    def by_hand(reduce: bool) -> float:
        ddp, rows = DistributedDataParallel(model), []
        dist.barrier()
        start = time.perf_counter()
        for indices in torch.randperm(len(data))[sl.rank() :: sl.world_size()].split(BATCH):
            loss = update(ddp, optimizer, inputs.index_select(0, indices), targets.index_select(0, indices))
            if reduce:
                values = torch.stack([loss.detach(), other, torch.tensor(0.01)])
                dist.all_reduce(values)
                rows.append((values / sl.world_size()).tolist())
        return time.perf_counter() - start

    def ours() -> float:
        with sl.Run(tempfile.mkdtemp(dir=root) if sl.is_main() else root, progress=False, device="cpu") as run:
            ddp = run.parallel(model)
            run.track(model=ddp, opt=optimizer)
            start = time.perf_counter()
            for x, y in run.batches(sl.Loader(data, BATCH * run.world_size, shuffle=True)):
                run.log(loss=update(ddp, optimizer, x, y), other=other, lr=0.01)
            return time.perf_counter() - start

    times = interleaved({"bare": lambda: by_hand(False), "usual": lambda: by_hand(True), "ours": ours}, rounds=7)
    if sl.is_main():
        report("step against a bare DDP loop", times["ours"], times["bare"], 1.1, "us", 1e6 / STEPS)
        report("step against all-reducing the metrics", times["ours"], times["usual"], 1.0, "us", 1e6 / STEPS)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
    dist.destroy_process_group()
