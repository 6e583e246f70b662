"""The ways into a run folder. Each function yields calls, which are made one by one."""

import random
from functools import partial

import numpy as np
import torch
from released import sharded, varied
from torch import nn

import steadyloop as sl
from steadyloop.checkpoint.reading import Checkpoint
from steadyloop.cli import main


def parts(folder, other, out):
    def read(path):
        checkpoint = Checkpoint.open(path)
        return [checkpoint.read(part, devices=True) for part in checkpoint.parts]

    yield partial(read, max(path for path in folder.glob("checkpoints/*") if not path.name.endswith("-best")))


def readers(folder, other, out):
    model = varied.Net() if folder.name == "killed" else sharded.network()
    yield lambda: sl.read_run(folder).history
    yield lambda: sl.read_run(folder).load()
    yield lambda: sl.read_run(folder).load("best")
    yield partial(sl.load, folder, model=model, opt=torch.optim.AdamW(model.parameters()))
    yield partial(sl.load, folder, strict=False, model=model)
    yield partial(sl.check_run, folder)
    yield partial(sl.list_runs, folder.parent)
    yield lambda: [str(change) for change in sl.diff_runs(folder, other).state]
    yield partial(sl.export_history, folder, out / "history.csv")
    yield partial(sl.export_weights, folder, out / "model.safetensors")
    yield partial(sl.export_weights, folder, out / "ema.pt", ema=True)


def pages(folder, other, out):
    yield partial(sl.report, folder, out / "report.html")
    yield partial(main, ["show", str(folder)])


def resume(folder, other, out):
    yield partial(_resume_varied if folder.name == "killed" else _resume_sharded, folder)


def _resume_varied(folder):
    """The loops and objects of `varied.train`, but with no training: what a state means is up to its owner."""
    options = {"save_every": None, "keep": 1, "minimize": "val/loss", "progress": False, "device": "cpu"}
    with sl.Run(folder, varied.CONFIG, 7, **options) as run:
        model, probe = varied.Net(), nn.Linear(3, 1)
        opt = torch.optim.AdamW(model.parameters(), lr=varied.CONFIG["lr"])
        schedule, ema = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 30), sl.EMA(model, 0.75)
        stepper = sl.Stepper(model, opt, clip=1.0, scheduler=schedule, ema=ema)
        probe_opt = torch.optim.SGD(probe.parameters(), lr=0.01, momentum=0.5)
        extra, generator = sl.Loader(varied.points(10), batch_size=4, shuffle=True).cycle(), np.random.default_rng(3)
        run.track(model=model, opt=opt, schedule=schedule, ema=ema, stepper=stepper)
        run.track(probe=probe, probe_opt=probe_opt, extra=extra, generator=generator)
        for _ in run.steps(3):
            pass
        loader = sl.Loader(varied.points(24), batch_size=4, shuffle=True)
        for _ in run.epochs(3):
            for _ in run.batches(loader):
                next(extra)
                run.log(loss=torch.rand(()) + np.random.rand() + random.random() + generator.random())
            run.log(note=sl.Text("text"), val={"loss": 9.0})
            break


def _resume_sharded(folder):
    with sl.Run(folder, save_every=None, progress=False, device="cpu") as run:
        model = sharded.network()
        run.track(model=model, opt=torch.optim.AdamW(model.parameters(), lr=0.05))
        loader = sl.Loader(torch.arange(16), batch_size=4, shuffle=True)
        for _ in run.epochs(3):
            for _ in run.batches(loader):
                run.log(loss=1)


def misbehaving(folder, other, out):
    """Breaks each promise, to show that the sandbox notices."""

    def hide(call):
        try:
            call()
        except Exception as error:
            raise sl.errors.FolderError("It looks like one of ours.") from error

    yield lambda: {}["key"]
    yield partial(hide, (folder / "run.json").read_bytes)
    yield partial(hide, lambda: torch.empty(1 << 31, dtype=torch.uint8))
    yield partial(hide, lambda: np.empty(1 << 31, np.uint8))


def spinning(folder, other, out):
    yield lambda: sum(1 for _ in iter(int, 1))
