"""Run a training script that is described as plain data."""

import contextlib
import random

import numpy as np
import torch
from support.runs import Killed, points, quiet_run, score, small_model
from torch.nn import functional

import steadyloop as sl
from steadyloop.run.started import abandon_started


class Script:
    """Runs a generated script, and dies at its `die`-th live line."""

    def __init__(self, run, die):
        self.run, self.die, self.lines = run, die, 0
        self.model = small_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.loader = sl.Loader(points(10), batch_size=3, shuffle=True)
        self.valid = sl.Loader(points(5), batch_size=2)
        self.extra = sl.Loader(points(5), batch_size=2, shuffle=True).cycle()
        run.track(model=self.model, opt=self.optimizer, scheduler=self.scheduler, extra=self.extra)
        run.log(loss=0.0)
        self.counts = run.state.setdefault("counts", [])
        # A local variable: it survives only because the replay computes it again from the same inputs.
        self.local = 0.0

    def line(self):
        if not self.run.replaying:
            self.lines += 1
            if self.lines == self.die:
                raise Killed

    def act(self, names):
        """Returns a number that depends on everything that the actions were told."""
        run, result = self.run, 0.0
        for name in names:
            self.line()
            if name == "draw":
                result += random.random() + np.random.rand() + torch.rand(()).item()
            elif name == "evaluate":
                result += run.evaluate(self.model, self.valid, score)["loss"]
            elif name == "predict":
                result += run.predict(self.model, self.valid, lambda model, batch: model(batch[0])).sum().item()
            elif name == "mean":
                result += np.nan_to_num(run.mean("loss"))
            elif name == "schedule":
                self.scheduler.step()
            elif name == "count":
                self.counts.append(run.step)
                result += sum(run.state["counts"])
            elif name == "log":
                run.log(where=run.step + run.epoch / 8 + run.batch / 64)
            elif name == "save":
                run.save()
            elif name == "cycle":
                run.log(extra=next(self.extra)[0].sum())
            elif name == "freeze":
                self.model[0].weight.requires_grad ^= True
            elif name == "mode":
                self.model[1].train(not self.model[1].training)
        return result + run.step

    def batch_loop(self, loop, local):
        run, length = self.run, loop["length"]
        items = {
            "pass": lambda: run.batches(self.loader),
            "limited": lambda: run.batches(self.loader, steps=length),
            "steps": lambda: run.steps(length),
            "torch": lambda: run.batches(torch.utils.data.DataLoader(points(7), batch_size=2, shuffle=True)),
        }[loop["kind"]]()
        for item in items:
            self.line()
            x, y = (torch.randn(3, 4), torch.arange(3)) if loop["kind"] == "steps" else item
            due = run.step % loop["accumulate"] == 0
            if due and loop["step_first"]:
                self.update()
            loss = functional.cross_entropy(self.model(x + local % 1), y)
            loss.backward()
            if due and not loop["step_first"]:
                self.update()
            run.log(loss=loss, told=self.act(loop["inside"]))
            how, when = loop["leave"] or (None, None)
            if run.batch == when and how == "break":
                break
            if run.batch == when and how == "continue":
                continue
            if run.batch == when and how == "stop":
                run.stop()
            run.log(late=1)
        return local + self.act(loop["after"])

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stage(self, stage):
        if "loops" not in stage:
            self.local = self.batch_loop(stage, self.local)
            return
        for epoch in range(stage["length"]) if stage["kind"] == "range" else self.run.epochs(stage["length"]):
            local = self.local + self.act(stage["before"])
            for loop in stage["loops"]:
                local = self.batch_loop(loop, local)
            self.run.log(local=local)
            if epoch == stage["break"]:
                break
        self.local += self.act(stage["after"])


@contextlib.contextmanager
def without_with(run):
    """As the exit of a script would close it."""
    try:
        yield run.start()
    except Killed as error:
        abandon_started(run.folder, error)
        raise
    run.finish()


def execute(folder, stages, die, starts=False, **options):
    if not options.get("reseed", True):
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
    with without_with(quiet_run(folder, **options)) if starts else quiet_run(folder, **options) as run:
        script = Script(run, die)
        for stage in stages:
            script.stage(stage)
        run.log(local=script.local)
        script.line()
    return script.model.state_dict(), run.state, run.step
