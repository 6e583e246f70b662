"""A run with as many kinds of state as possible. It stays as it is, since `format-1/killed` must fit it.

Its random draws are integers or uniform, which every CPU computes alike.
"""

import argparse
import collections
import dataclasses
import datetime
import enum
import math
import pathlib
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import steadyloop as sl

CONFIG = {"lr": 0.05, "epochs": 3, "data": {"samples": 24, "names": ["a", "ü"]}}
KILLED_AT, SAVED_AT = 13, 12  # 3 steps come before the epochs, which have 6 each.


class Phase(enum.Enum):
    WARM = 1


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Note:
    text: str
    phase: Phase


def oddments():
    """A value for each tag of the encoding."""
    grid = torch.arange(6.0).view(2, 3)
    zone = datetime.timezone(datetime.timedelta(hours=2), "east")
    return {
        "plain": [None, True, 1 << 70, -0.0, -math.inf, 1 + 2j, "\ud800", b"\0", bytearray(b"a"), ...],
        "containers": [(1,), {2}, frozenset("a"), range(3), slice(1, None), collections.deque([1], 2), {1: 2}],
        "dicts": [collections.Counter("aab"), collections.defaultdict(list, a=[1]), collections.OrderedDict(a=1)],
        "library": [pathlib.PurePosixPath("a/b"), argparse.Namespace(a=1), datetime.date(2020, 1, 2)],
        "moments": [datetime.datetime(2020, 1, 2, 3, tzinfo=zone), datetime.time(4, 5)],
        "numpy": [np.float32(1.5), np.str_("a"), np.dtype("<i2"), np.arange(6, dtype="<i4").reshape(2, 3).T],
        "records": np.array([(1, 2.0)], "i1,<f4"),
        "torch": [grid.shape, torch.bfloat16, torch.device("cpu"), grid.T, grid[0].expand(2, 3), grid.bfloat16()],
        "special": [nn.Parameter(grid + 1), grid.to_sparse(), grid.to_sparse_csr(), grid.to(torch.complex128)],
        "quantized": torch.quantize_per_tensor(grid, 0.5, 1, torch.qint8),
        "classes": [Pair(1, 2), Note("a", Phase.WARM)],
    }


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, x):
        self.calls += self.training
        return self.head(self.norm(self.embed(x)).tanh())


def points(count):
    index = torch.arange(count)
    return TensorDataset(index, (index[:, None] * torch.tensor([3, 5, 7]) % 11 - 5) / 4, index % 3)


def score(model, batch):
    return {"loss": functional.cross_entropy(model(batch[1]), batch[2])}


def spelled(indices):
    """A batch's samples, in order, as one exact number."""
    return sum(index * 100**place for place, index in enumerate(indices.tolist()))


def train(folder, kill=None):
    """`kill` is called in the middle of the second epoch."""
    with sl.Run(folder, CONFIG, 7, save_every=6, keep=1, minimize="val/loss", progress=False, device="cpu") as run:
        model, probe = Net(), nn.Linear(3, 1)
        opt = torch.optim.AdamW(model.parameters(), lr=CONFIG["lr"])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 30)
        ema = sl.EMA(model, 0.75)
        stepper = sl.Stepper(model, opt, clip=1.0, scheduler=schedule, ema=ema)
        probe_opt = torch.optim.SGD(probe.parameters(), lr=0.01, momentum=0.5)
        extra, generator = sl.Loader(points(10), batch_size=4, shuffle=True).cycle(), np.random.default_rng(3)
        run.track(model=model, opt=opt, schedule=schedule, ema=ema, stepper=stepper)
        run.track(probe=probe, probe_opt=probe_opt, extra=extra, generator=generator)
        run.state.update(oddments=oddments(), seen=[])

        def loss_of(batch):
            return score(model, batch)["loss"]

        for _ in run.steps(3):
            run.log(loss=stepper(loss_of, next(extra)))
        run.save("warm")

        loader = sl.Loader(points(CONFIG["data"]["samples"]), batch_size=4, shuffle=True)
        for epoch in run.epochs(CONFIG["epochs"]):
            for batch in run.batches(loader):
                if kill and run.step == KILLED_AT:
                    kill(run)
                other = next(extra)
                probe(other[1]).square().mean().backward()
                if run.step % 5 == 4:  # So the checkpoint has gradients that are not used yet.
                    probe_opt.step()
                    probe_opt.zero_grad()
                run.state["seen"].append(spelled(batch[0]))
                exact = {
                    "samples": spelled(batch[0]),
                    "extra": spelled(other[0]),
                    "torch": torch.randint(1000, ()),
                    "numpy": np.random.randint(1000),
                    "python": random.randrange(1000),
                    "generator": generator.integers(1000),
                    "calls": model.calls,
                }
                run.log(loss=stepper(loss_of, batch), probe=probe.bias.detach(), exact=exact)
            run.log(mean=run.mean("loss"), gap=math.inf, note=sl.Text(f"epoch {epoch}"))
            run.log(picture=sl.Image(torch.eye(4)), spread=sl.Histogram(torch.arange(8.0), bins=4))
            run.evaluate(model, sl.Loader(points(7), batch_size=4), score)
