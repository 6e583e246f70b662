"""Accelerate, with torchdata's stateful loader."""

from itertools import islice

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from job import Job
from torch.distributed import monitored_barrier
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


def main(job: Job) -> None:
    data = DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True, use_stateful_dataloader=True)
    # The oldest checkpoint is deleted before the new one is written, so a limit of 1 would be unsafe.
    project = ProjectConfiguration(str(job.folder), automatic_checkpoint_naming=True, total_limit=2)
    cpu = job.device == "cpu"
    accelerator = Accelerator(cpu=cpu, dataloader_config=data, project_config=project, log_with="tensorboard")
    accelerator.init_trackers("logs")
    set_seed(0)
    model = job.model()
    # With a generator of its own, starting a loader leaves the restored one alone.
    train = DataLoader(job.train, job.batch_size, shuffle=True, num_workers=job.workers, generator=torch.Generator())
    valid = DataLoader(job.valid, job.batch_size, generator=torch.Generator())
    model, optimizer, train, valid = accelerator.prepare(model, job.optimizer(model), train, valid)
    scheduler = job.scheduler(optimizer.optimizer)  # for one row
    if saved := [int(path.name.split("_")[1]) for path in job.folder.glob("checkpoints/*")]:
        accelerator.load_state()
        project.iteration = max(saved) + 1
    step = project.iteration * job.save_every
    for epoch in range(step // len(train), job.epochs):
        train.set_epoch(epoch)
        model.train()
        for x, y in train:
            loss = cross_entropy(model(x), y)
            if job.timeout:  # for one row
                monitored_barrier(timeout=job.timeout)
            if not loss.isfinite():
                raise FloatingPointError(f"The loss is {loss}")
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            if scheduler:  # for one row
                scheduler.step()
            step += 1
            if step % job.log_every == 0:
                accelerator.log({"loss": loss.item()}, step)
            if step % job.save_every == 0:
                accelerator.save_state()
        model.eval()
        with torch.no_grad():
            losses = [accelerator.gather_for_metrics(cross_entropy(model(x), y, reduction="none")) for x, y in valid]
        accelerator.log({"val/loss": torch.cat(losses).mean().item()}, step)
    accelerator.end_training()


def accumulate(job: Job, pieces: int) -> None:
    """The recipe of Accelerate's guide for samples of variable size: count the window, then divide by the count."""
    accelerator = Accelerator(cpu=job.device == "cpu", gradient_accumulation_steps=pieces)
    model = job.model()
    model, optimizer, train = accelerator.prepare(model, job.optimizer(model), DataLoader(job.train, job.batch_size))
    batches = iter(train)
    while window := list(islice(batches, pieces)):
        count = accelerator.gather(torch.tensor([sum(len(y) for _, y in window)], device=accelerator.device)).sum()
        for x, y in window:
            loss = cross_entropy(model(x), y, reduction="sum")
            accelerator.backward(loss * pieces * accelerator.num_processes / count)
        optimizer.step()
        optimizer.zero_grad()
