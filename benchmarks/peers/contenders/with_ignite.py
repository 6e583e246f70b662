"""Ignite, with its DeterministicEngine, Checkpoint and TerminateOnNan."""

import sys

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, TensorboardLogger, TerminateOnNan, global_step_from_engine
from ignite.metrics import Loss
from ignite.utils import manual_seed
from job import Job
from torch.distributed import monitored_barrier
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler


def main(job: Job) -> None:
    with idist.Parallel("gloo" if job.processes > 1 else None):
        rank, world, device = idist.get_rank(), idist.get_world_size(), idist.device()
        manual_seed(0)
        model = idist.auto_model(job.model())
        optimizer = idist.auto_optim(job.optimizer(model))
        # Also in one process: shuffle=True would draw the order from the generator that a resume has just restored.
        sampler = DistributedSampler(job.train, world, rank)
        train = DataLoader(job.train, job.batch_size // world, sampler=sampler, num_workers=job.workers)
        # The sampler that auto_dataloader would add pads an odd-sized set.
        valid = DataLoader(job.valid, job.batch_size // world, sampler=range(rank, len(job.valid), world))
        trainer = create_supervised_trainer(model, optimizer, cross_entropy, device, deterministic=True)
        evaluator = create_supervised_evaluator(model, {"loss": Loss(cross_entropy)}, device)
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(valid))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
        trainer.add_event_handler(Events.TERMINATE, lambda: sys.exit("The loss is not finite"))
        if job.timeout:  # for one row
            model.register_forward_hook(lambda *_: monitored_barrier(timeout=job.timeout))
        if scheduler := job.scheduler(optimizer):  # for one row
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
        if rank == 0:
            logger = TensorboardLogger(log_dir=job.folder / "logs")
            logged = Events.ITERATION_COMPLETED(every=job.log_every)
            logger.attach_output_handler(trainer, logged, "train", output_transform=lambda loss: {"loss": loss})
            step = global_step_from_engine(trainer, Events.ITERATION_COMPLETED)
            logger.attach_output_handler(evaluator, Events.COMPLETED, "val", "all", global_step_transform=step)
            trainer.add_event_handler(Events.COMPLETED, logger.close)
        state = {"model": model, "optimizer": optimizer, "trainer": trainer}
        # The oldest checkpoint is deleted before the new one is written, so n_saved=1 would be unsafe.
        # So would include_self: after a failed save, the restart tries to delete that checkpoint again, and crashes.
        checkpoint = Checkpoint(state, DiskSaver(job.folder, require_empty=False), n_saved=2)
        due = Events.ITERATION_COMPLETED(lambda _, step: step % job.save_every == 0 and not trainer.should_terminate)
        trainer.add_event_handler(due, checkpoint)
        if saved := sorted(job.folder.glob("checkpoint_*.pt"), key=lambda path: int(path.stem.split("_")[1])):
            newest = torch.load(saved[-1], map_location="cpu", weights_only=False)  # It holds NumPy's generator.
            Checkpoint.load_objects(state, newest)
        trainer.run(train, max_epochs=job.epochs)


def accumulate(job: Job, pieces: int) -> None:
    model = job.model()
    trainer = create_supervised_trainer(model, job.optimizer(model), cross_entropy, gradient_accumulation_steps=pieces)
    trainer.run(DataLoader(job.train, job.batch_size))
