"""Lightning Fabric, with torchdata's stateful loader in the saved state, and torchmetrics."""

import torch
from job import Job
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.distributed import monitored_barrier
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from torchmetrics import MeanMetric


def main(job: Job) -> None:
    writer = AsyncCheckpointIO(TorchCheckpointIO()) if job.background else None
    logger = TensorBoardLogger(job.folder, version=0)
    fabric = Fabric(accelerator=job.device, devices=job.processes, loggers=logger, plugins=writer)
    fabric.launch()
    fabric.seed_everything(0, workers=True)
    model = job.model()
    model, optimizer = fabric.setup(model, job.optimizer(model))
    scheduler = job.scheduler(optimizer.optimizer)  # for one row
    rank, world = fabric.global_rank, fabric.world_size
    # Not through setup_dataloaders, whose wrapper would set the sampler's epoch back to 0 on a resume.
    sampler = StatefulDistributedSampler(job.train, world, rank)
    # With a generator of its own, starting the loader leaves the restored one alone.
    options = {"sampler": sampler, "num_workers": job.workers, "generator": torch.Generator()}
    train = StatefulDataLoader(job.train, job.batch_size // world, **options)
    valid = DataLoader(job.valid, job.batch_size // world, sampler=range(rank, len(job.valid), world))
    state = {"model": model, "optimizer": optimizer, "train": train, "epoch": 0, "step": 0}
    path = job.folder / "last.ckpt"
    if path.exists():
        torch.set_rng_state(fabric.load(path, state)["rng"])
    for epoch in range(state["epoch"], job.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for x, y in train:
            loss = cross_entropy(model(x.to(fabric.device)), y.to(fabric.device))
            if job.timeout:  # for one row
                monitored_barrier(timeout=job.timeout)
            if not loss.isfinite():
                raise FloatingPointError(f"The loss is {loss}")
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            if scheduler:  # for one row
                scheduler.step()
            state["step"] += 1
            if state["step"] % job.log_every == 0:
                fabric.log("loss", loss, state["step"])
            if state["step"] % job.save_every == 0:
                fabric.save(path, {**state, "epoch": epoch, "rng": torch.get_rng_state()})
        model.eval()
        mean = MeanMetric().to(fabric.device)
        with torch.no_grad():
            for x, y in valid:
                mean.update(cross_entropy(model(x.to(fabric.device)), y.to(fabric.device), reduction="none"))
        fabric.log("val/loss", mean.compute(), state["step"])
    logger.finalize("success")


def accumulate(job: Job, pieces: int) -> None:
    """The recipe of Fabric's guide, with the loss divided, and an update for the short last window."""
    fabric = Fabric(accelerator=job.device)
    model = job.model()
    model, optimizer = fabric.setup(model, job.optimizer(model))
    train = fabric.setup_dataloaders(DataLoader(job.train, job.batch_size))
    for number, (x, y) in enumerate(train, 1):
        accumulating = number % pieces != 0 and number != len(train)
        with fabric.no_backward_sync(model, enabled=accumulating):
            fabric.backward(cross_entropy(model(x), y) / pieces)
        if not accumulating:
            optimizer.step()
            optimizer.zero_grad()
