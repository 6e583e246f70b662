"""The cost of Stepper(pieces=). Usage: torchrun --standalone --nproc-per-node 2 benchmarks/pieces.py [PIECES...]"""

from __future__ import annotations

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from measure import interleaved, report
from peers.job import network, tensors
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import steadyloop as sl

PIECE, STEPS = 32, 20  # samples, and steps in a round


def by_hand(pieces: int, steps: int) -> float:
    """Plain DDP, with the pieces of each rank as micro-batches."""
    ddp = DistributedDataParallel(network("mid"))
    optimizer, own = torch.optim.SGD(ddp.parameters(), lr=0.01), pieces // sl.world_size()
    inputs, targets = tensors((steps + 2) * own * PIECE, seed=sl.rank())
    for step, rows in enumerate(torch.randperm(len(inputs)).view(-1, own, PIECE)):
        if step == 2:
            start = time.perf_counter()
        optimizer.zero_grad()
        for number, micro in enumerate(rows, 1):
            with ddp.no_sync() if number < own else contextlib.nullcontext():
                (functional.cross_entropy(ddp(inputs[micro]), targets[micro]) / own).backward()
        optimizer.step()
    return time.perf_counter() - start


def ours(root: Path, pieces: int, steps: int) -> float:
    with sl.Run(tempfile.mkdtemp(dir=root) if sl.is_main() else root, progress=False, device="cpu") as run:
        model = run.parallel(network("mid"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        stepper = sl.Stepper(model, optimizer, pieces=pieces)
        run.track(model=model, opt=optimizer, stepper=stepper)
        for batch in run.batches(
            sl.Loader(tensors((steps + 2) * pieces * PIECE, seed=1), pieces * PIECE, shuffle=True)
        ):
            if run.step == 2:
                start = time.perf_counter()
            run.log(loss=stepper(lambda piece: functional.cross_entropy(model(piece[0]), piece[1]), batch))
            seconds = time.perf_counter() - start if run.step >= 2 else 0.0
        return seconds


def peak_bytes(train: Callable[[], object]) -> int:
    """Of tensors, as torch's profiler counts them, until the end of the last optimizer step."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    end = max(event.start_ns() for event in events if event.name().startswith("Optimizer.step"))
    changes = [event.nbytes() for event in events if event.name() == "[memory]" and event.start_ns() < end]
    return int(torch.tensor(changes).cumsum(0).max())


def sent_bytes(train: Callable[[], object]) -> int:
    """What all processes of this machine have sent on loopback meanwhile."""
    dist.barrier()
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    train()
    dist.barrier()
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before


def main(root: Path, pieces: int) -> None:
    gradient, ranks = sum(x.nbytes for x in network("mid").parameters()), sl.world_size()
    sent = sent_bytes(lambda: ours(root, pieces, 10)) - sent_bytes(lambda: ours(root, pieces, 0))
    peak = torch.tensor(peak_bytes(lambda: ours(root, pieces, 1)))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if sl.is_main():
        print(f"{pieces} pieces on {ranks} ranks: a rank sends {sent / 10 / ranks / gradient:.2f} gradients a step")
        print(f"peak memory of tensors: {peak / gradient:.2f} gradients", flush=True)
    if pieces % ranks == 0:
        plain = peak_bytes(lambda: by_hand(pieces, 1))
        times = interleaved({"ddp": lambda: by_hand(pieces, STEPS), "ours": lambda: ours(root, pieces, STEPS)}, 15)
        if sl.is_main():
            print(f"the same under plain DDP: {plain / gradient:.2f} gradients")
            report(
                "step against plain DDP with the same micro-batches",
                times["ours"],
                times["ddp"],
                1.15,
                "ms",
                1e3 / STEPS,
            )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as name:
        for count in sys.argv[1:] or ["2", "8"]:
            main(Path(name), int(count))
    dist.destroy_process_group()
