"""steadyloop, as in its README."""

from job import Job
from torch.nn.functional import cross_entropy

from steadyloop import Loader, Run, Stepper


def main(job: Job) -> None:
    with Run(job.folder, save_every=job.save_every, progress=False) as run:
        model = run.parallel(job.model())
        optimizer = job.optimizer(model)
        run.track(model=model, optimizer=optimizer)
        train = Loader(job.train, job.batch_size, shuffle=True, num_workers=job.workers, seed_each=job.seed_each)
        valid = Loader(job.valid, job.batch_size)
        for _ in run.epochs(job.epochs):
            for x, y in run.batches(train):
                loss = cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            run.evaluate(model, valid, lambda model, batch: {"loss": cross_entropy(model(batch[0]), batch[1])})


def accumulate(job: Job, pieces: int) -> None:
    with Run(job.folder, progress=False) as run:
        model = run.parallel(job.model())
        optimizer = job.optimizer(model)
        run.track(model=model, optimizer=optimizer)
        stepper = Stepper(model, optimizer, micro_batch=job.batch_size)
        for batch in run.batches(Loader(job.train, job.batch_size * pieces)):
            stepper(lambda piece: cross_entropy(model(piece[0]), piece[1]), batch)
