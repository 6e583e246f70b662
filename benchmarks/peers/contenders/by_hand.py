"""A careful loop on torch alone, with the usual DataLoader."""

import json
import os

import torch
from job import Job
from torch import distributed
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


def main(job: Job) -> None:
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    model = parallel = job.model().to(job.device)
    if world > 1:
        distributed.init_process_group("gloo" if job.device == "cpu" else "nccl")
        parallel = DistributedDataParallel(model)
    optimizer = job.optimizer(model)
    scheduler = job.scheduler(optimizer)  # for one row
    sampler = DistributedSampler(job.train, world, rank)
    batches = BatchSampler(sampler, job.batch_size // world, drop_last=False)
    valid = DataLoader(job.valid, job.batch_size // world, sampler=range(rank, len(job.valid), world))
    job.folder.mkdir(exist_ok=True)
    path, step = job.folder / "last.pt", 0
    history = (job.folder / "metrics.jsonl" if rank == 0 else job.folder / f"rank{rank}.log").open("a", buffering=1)
    if path.exists():
        state = torch.load(path, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        step = state["step"]
        history.truncate(state["history"])
    for epoch in range(step // len(batches), job.epochs):
        sampler.set_epoch(epoch)
        rest = list(batches)[step % len(batches) :]
        # With a generator of its own, starting the loader leaves the restored one alone.
        generator = torch.Generator().manual_seed(epoch * world + rank)
        model.train()
        for x, y in DataLoader(job.train, batch_sampler=rest, num_workers=job.workers, generator=generator):
            loss = cross_entropy(parallel(x.to(job.device)), y.to(job.device))
            if job.timeout:  # for one row
                distributed.monitored_barrier(timeout=job.timeout)
            if not loss.isfinite():
                raise FloatingPointError(f"The loss is {loss}")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if scheduler:  # for one row
                scheduler.step()
            step += 1
            if step % job.log_every == 0:
                print(json.dumps({"step": step, "loss": loss.item()}), file=history)
            if step % job.save_every == 0 and rank == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save({**state, "rng": torch.get_rng_state(), "history": history.tell()}, path.with_suffix(".tmp"))
                path.with_suffix(".tmp").replace(path)
        model.eval()
        total = torch.zeros((), device=job.device)
        with torch.no_grad():
            for x, y in valid:
                total += cross_entropy(model(x.to(job.device)), y.to(job.device), reduction="sum")
        if world > 1:
            distributed.all_reduce(total)
        print(json.dumps({"step": step, "val/loss": total.item() / len(job.valid)}), file=history)
    if world > 1:
        distributed.destroy_process_group()


def accumulate(job: Job, pieces: int) -> None:
    model = job.model()
    optimizer = job.optimizer(model)
    for x, y in DataLoader(job.train, job.batch_size * pieces):
        optimizer.zero_grad()
        for inputs, targets in zip(x.split(job.batch_size), y.split(job.batch_size), strict=True):
            (cross_entropy(model(inputs), targets, reduction="sum") / len(x)).backward()
        optimizer.step()
