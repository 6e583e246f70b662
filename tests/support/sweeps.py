"""Small trials, and workers that are forked from the test so that torch is imported once."""

import contextlib
import json
import multiprocessing
import os
import signal
import time

import optuna
import torch
from optuna.storages.journal import JournalFileBackend
from support.processes import TIMEOUT, free_port

import steadyloop as sl
from steadyloop.tuning.summary import read_sweep
from steadyloop.tuning.sweep import sweep

SPACE = {"x": (0.0, 1.0)}


def descend(params, folder, at_epoch=lambda run: None, epochs=3):
    """A noisy walk towards x, whose result depends on every step and on the RNG."""
    with sl.Run(folder, params, save_every=1, minimize="val/gap", progress=False) as run:
        weight = torch.zeros(1)
        run.track(weight=weight)
        for _ in run.epochs(epochs):
            for _ in run.steps(1):
                weight += 0.5 * (params["x"] - weight) + 0.01 * torch.rand(1)
            at_epoch(run)
            run.log({"val/gap": (weight - 0.3).abs()})


def quick(params, folder):
    with sl.Run(folder, maximize="score", progress=False) as run:
        run.log(score=params["x"])


def number_of(folder):
    return int(folder.name.rpartition("-")[2])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def work(train, folder, trials, space=SPACE, **options):
    return sweep(train, space, folder, trials, **{"progress": False, "pruner": None} | options)


def study_of(folder):
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "study.journal")))
    return optuna.load_study(study_name=read_sweep(folder).study, storage=storage)


def states(folder):
    return [trial.state for trial in read_sweep(folder).trials]


def history(folder):
    rows = sl.read_run(folder).history
    return [{name: row[name] for name in row if name != "time" and not name.startswith("perf/")} for row in rows]


def note(path, *values):
    with path.open("a") as file:
        file.write(json.dumps(values) + "\n")


def notes(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def forked(*actions):
    processes = [multiprocessing.get_context("fork").Process(target=action) for action in actions]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def ends_of(processes):
    for process in processes:
        process.join(TIMEOUT)
    return [process.exitcode for process in processes]


def exit_codes(*actions):
    with forked(*actions) as processes:
        return ends_of(processes)


def on_two_ranks(action):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def rank(number):
        os.environ.update(job, RANK=number, LOCAL_RANK=number)
        action()

    return exit_codes(lambda: rank("0"), lambda: rank("1"))
