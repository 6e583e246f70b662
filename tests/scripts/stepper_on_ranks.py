"""Train with a Stepper on each rank's slices, and by hand on the whole batches. Saves both results."""

import copy
import itertools
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import steadyloop as sl

# In batches of 5, 5 and 1, so that the ranks differ in samples, pieces and tokens, and one is left without any.
X = torch.randn(11, 3, 2, generator=torch.Generator().manual_seed(0))
MASK = torch.arange(3) < torch.tensor([1, 3, 0, 2, 3, 3, 1, 2, 0, 0, 2])[:, None]


def compare(run, shard, micro_batch, by_tokens):
    plain = nn.Sequential(nn.Linear(2, 3), nn.ReLU(inplace=True), nn.Linear(3, 1))
    plain.register_buffer("sent_at_each_step", torch.zeros(1))
    model, syncs = run.parallel(copy.deepcopy(plain), shard=shard), []
    if not shard:
        model.register_comm_hook(None, lambda state, bucket: (syncs.append(1), allreduce_hook(state, bucket))[1])
        model = torch.compile(model, backend="eager") if micro_batch == 1 else model
    stepper = sl.Stepper(model, torch.optim.SGD(model.parameters(), lr=0.5), micro_batch=micro_batch, clip=0.7)

    def loss_fn(batch):
        losses = (model(batch[0])[..., 0] - 1).square()
        if micro_batch == "auto" and run.rank == 0 and len(losses) > 1:
            raise torch.OutOfMemoryError("on one rank only")
        return sl.Mean(losses[batch[1]].sum(), batch[1].sum()) if by_tokens else losses.mean()

    found = [(stepper(loss_fn, batch), stepper.grad_norm) for batch in run.batches(sl.Loader((X, MASK), 5))]
    found.append([x.full_tensor() if shard else x.detach() for x in model.parameters()])

    expected, optimizer = [], torch.optim.SGD(plain.parameters(), lr=0.5)
    for x, mask in zip(X.split(5), MASK.split(5), strict=True):
        losses = (plain(x)[..., 0] - 1).square()
        loss = (losses[mask] if by_tokens else losses).mean()
        optimizer.zero_grad()
        loss.backward()
        expected.append((loss.detach(), nn.utils.clip_grad_norm_(plain.parameters(), 0.7)))
        optimizer.step()
    expected.append([x.detach() for x in plain.parameters()])
    return found, expected, None if shard else len(syncs)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with sl.Run(root / "run", progress=False, device="cpu") as run:
        cases = itertools.product([False, True], [None, 1, 2, "auto"], [False, True])
        results = {case: compare(run, *case) for case in cases if case[:2] != (True, "auto")}
        torch.save(results, root / f"{run.rank}.pt")
