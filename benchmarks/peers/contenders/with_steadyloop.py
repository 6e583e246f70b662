"""steadyloop, as in its README."""

from job import Job
from torch.nn.functional import cross_entropy

from steadyloop import Loader, Run, Stepper


def main(job: Job) -> None:
    if job.pieces:  # for one row
        in_pieces(job)
        return
    with Run(job.folder, save_every=job.save_every, stall_limit=job.timeout, progress=False) as run:
        model = run.parallel(job.model())
        optimizer = job.optimizer(model)
        scheduler = job.scheduler(optimizer)  # for one row
        run.track(model=model, optimizer=optimizer)
        train = Loader(job.train, job.batch_size, shuffle=True, num_workers=job.workers, seed_each=job.seed_each)
        valid = Loader(job.valid, job.batch_size)
        for _ in run.epochs(job.epochs):
            for x, y in run.batches(train):
                loss = cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if scheduler:  # for one row
                    scheduler.step()
                run.log(loss=loss)
            run.evaluate(model, valid, lambda model, batch: {"loss": cross_entropy(model(batch[0]), batch[1])})


def in_pieces(job: Job) -> None:  # for one row
    with Run(job.folder, save_every=job.save_every, progress=False) as run:
        model = run.parallel(job.model())
        optimizer = job.optimizer(model)
        stepper = Stepper(model, optimizer, pieces=job.pieces)
        run.track(model=model, optimizer=optimizer, stepper=stepper)
        train = Loader(job.train, job.batch_size, shuffle=True, num_workers=job.workers, seed_each=job.seed_each)
        for _ in run.epochs(job.epochs):
            for batch in run.batches(train):
                run.log(loss=stepper(lambda piece: cross_entropy(model(piece[0]), piece[1]), batch))


def accumulate(job: Job, pieces: int) -> None:
    with Run(job.folder, progress=False) as run:
        model = run.parallel(job.model())
        optimizer = job.optimizer(model)
        run.track(model=model, optimizer=optimizer)
        stepper = Stepper(model, optimizer, micro_batch=job.batch_size)
        for batch in run.batches(Loader(job.train, job.batch_size * pieces)):
            stepper(lambda piece: cross_entropy(model(piece[0]), piece[1]), batch)
