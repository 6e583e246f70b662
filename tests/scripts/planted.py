"""Train a small attention model on data in which each further argument plants a failure, or changes the set-up.

All the while it does what a healthy script may: it pads with NaN, masks with -inf, warms the rate up, has a field
with heavy tails, and fills a buffer that starts out full of NaN. Sample 333 is the sixth of step 42.
"""

import math
import os
import sys

import torch
from torch import nn

import steadyloop as sl

folder, *plants = sys.argv[1:]
BAD, STEP = 333, 42
generator = torch.Generator().manual_seed(0)
data = {
    "x": torch.randn(400, 5, 4, generator=generator),
    "keep": torch.arange(5) < torch.randint(2, 5, (400, 1), generator=generator),
    "token": torch.randint(50, (400,), generator=generator),
    "tail": torch.empty(400).cauchy_(generator=generator),
    "share": torch.rand(400, generator=generator) + 0.5,
    "spread": torch.rand(400, generator=generator) + 0.5,
}
data["y"] = data["x"][:, 0, 0] + 0.3 * torch.randn(400, generator=generator)
data["x"][~data["keep"]] = math.nan
for plant, (name, place, value) in {
    "nan": ("x", (BAD, 0, 2), math.nan),
    "inf": ("y", BAD, math.inf),
    "outlier": ("x", (BAD, 0, 1), 3e3),
    "log": ("share", BAD, 0.0),
    "sqrt": ("spread", BAD, 0.0),
    "masked": ("keep", BAD, False),
}.items():
    if plant in plants:
        data[name][place] = value


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, h, keep):
        scores = (self.query(h) @ h.transpose(1, 2) / 8).masked_fill(~keep[:, None], -math.inf)
        return scores.softmax(-1) @ h  # masked


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tokens, self.attention = nn.Linear(4, 8), nn.Embedding(50, 1), Attention()
        self.drop, self.last = nn.Dropout(0.1), nn.Linear(8, 1)

    def forward(self, x, keep, token):
        h = self.first(torch.where(keep[..., None], x, 0.0))  # nan
        h = h + self.attention(h, keep)
        if "overflow" in plants and run.step == STEP - 1:
            h = h * 3e2 * 3e2 / 9e4  # overflow
        return self.last(self.drop(h[:, 0])).squeeze(1) + 0.01 * self.tokens(token).squeeze(1)


def loss_of(batch):
    out = model(batch["x"], batch["keep"], batch["token"]).float()
    terms = torch.full((3, len(out)), math.nan, device=out.device)
    terms[0] = (out - batch["y"]) ** 2  # inf
    terms[1] = -0.01 * torch.log(batch["share"] * (1 + out.sigmoid()))  # log
    terms[2] = 0.01 * torch.sqrt(batch["spread"] * (1 + out.sigmoid()))  # sqrt
    return terms.sum(0).mean()


def rate(step):
    return min(1.0, (step + 1) / 20) * (300 if "rate" in plants and step >= STEP - 1 else 1)


with sl.Run(folder, progress=False, save_every=10, keep=5) as run:
    model = run.parallel(Net(), shard="shard" in plants)
    opt = torch.optim.SGD(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, rate)
    precision = "fp16" if {"overflow", "fp16"} & set(plants) else "bf16" if "bf16" in plants else None
    micro_batch = 3 if "micro" in plants else None
    stepper = sl.Stepper(model, opt, scheduler=schedule, precision=precision, micro_batch=micro_batch)
    run.track(model=model, opt=opt, schedule=schedule, stepper=stepper)
    if "compile" in plants:
        model = torch.compile(model, backend="eager")
    loader = sl.Loader([{name: x[index] for name, x in data.items()} for index in range(400)], batch_size=8)
    if "cycle" in plants:
        run.track(cycle=(cycle := loader.cycle()))
    for item in run.steps(50) if {"hand", "cycle"} & set(plants) else run.batches(loader):
        if "hand" in plants:
            item = {name: x[8 * item : 8 * item + 8].to(run.device) for name, x in data.items()}
        if "glitch" in plants and run.step == STEP - 1 and not run.is_scratch:
            model.last.weight.data[0, 0] = math.nan
        if os.environ.get("PLANTED_EDIT"):
            item["y"] = item["y"] + 1
        loss = stepper(loss_of, next(cycle) if "cycle" in plants else item)
        if "checked" in plants and not loss.isfinite():
            raise ValueError("The loss is not finite.")
        if not {"seldom", "silent"} & set(plants):
            run.log(loss=loss)
        elif "seldom" in plants and (run.step + 1) % 5 == 0:
            run.log(objective=loss)
