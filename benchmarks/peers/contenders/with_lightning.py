"""Lightning's Trainer, with torchdata's stateful loader and a checkpoint every few steps."""

import lightning
import torch
from job import Job
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.distributed import monitored_barrier
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from torchmetrics import MeanMetric


class Classifier(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.model, self.mean = job, job.model(), MeanMetric()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = cross_entropy(self.model(batch[0]), batch[1])
        if self.job.timeout:  # for one row
            monitored_barrier(timeout=self.job.timeout)
        if not loss.isfinite():  # Much cheaper than detect_anomaly or SpikeDetection.
            raise FloatingPointError(f"The loss is {loss}")
        if (self.global_step + 1) % self.job.log_every == 0:
            self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        # A metric object, since sync_dist=True rounds the count down when the ranks' shares differ.
        self.mean.update(cross_entropy(self.model(batch[0]), batch[1], reduction="none"))
        self.log("val/loss", self.mean)

    def configure_optimizers(self) -> torch.optim.Optimizer | dict:
        if self.job.scheduled:  # for one row
            optimizer = self.job.optimizer(self.model)
            schedule = {"scheduler": self.job.scheduler(optimizer), "interval": "step"}
            return {"optimizer": optimizer, "lr_scheduler": schedule}
        return self.job.optimizer(self.model)

    def train_dataloader(self) -> DataLoader:
        job, world = self.job, self.trainer.world_size
        sampler = StatefulDistributedSampler(job.train, world, self.global_rank)
        sampler.set_epoch(self.current_epoch)  # On a resume, workers start before the Trainer sets it.
        # With a generator of its own, starting the loader leaves the restored one alone.
        options = {"sampler": sampler, "num_workers": job.workers, "generator": torch.Generator()}
        return StatefulDataLoader(job.train, job.batch_size // world, **options)

    def val_dataloader(self) -> DataLoader:
        job, world = self.job, self.trainer.world_size
        # The sampler that the Trainer would add pads an odd-sized set.
        return DataLoader(job.valid, job.batch_size // world, sampler=range(self.global_rank, len(job.valid), world))

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        checkpoint["rng"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint: dict) -> None:
        torch.set_rng_state(checkpoint["rng"])


def main(job: Job) -> None:
    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=job.processes,
        max_epochs=job.epochs,
        callbacks=ModelCheckpoint(job.folder, every_n_train_steps=job.save_every, save_top_k=0, save_last=True),
        plugins=AsyncCheckpointIO() if job.background else None,
        logger=TensorBoardLogger(job.folder, version=0),
        log_every_n_steps=job.log_every,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(job), ckpt_path="last")


def accumulate(job: Job, pieces: int) -> None:
    trainer = lightning.Trainer(
        accelerator=job.device, max_epochs=1, accumulate_grad_batches=pieces, limit_val_batches=0, barebones=True
    )
    trainer.fit(Classifier(job))
