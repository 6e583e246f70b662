"""An ordinary script to go back into: 4 epochs of 5 steps, whose rate is a flag, and whose faults are variables."""

import argparse
import json
import os
import signal
import time

import torch
from torch import nn

import steadyloop as sl

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--options", type=json.loads, default={})
parser.add_argument("--shard", action="store_true")
parser.add_argument("--name", default="loss")
args = parser.parse_args()
env = os.environ.get

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(1)) + float(env("SHIFT", "0"))
Y = torch.arange(20) % 3


def score(model, batch):
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1]) * float(env("EVALUATION", "1"))}


options = {"keep_every": 8, "save_every": None, "minimize": "val/loss", "deterministic": True} | args.options
with sl.Run(args.folder, {"lr": args.lr}, progress=False, **options) as run:
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3))
    model = run.parallel(net, shard=args.shard)
    opt = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    run.track(model=model, opt=opt)
    loader = sl.Loader((X, Y), batch_size=4, shuffle=True)
    if not run.is_scratch and env("SIDE_EFFECT"):
        open(env("SIDE_EFFECT"), "w").close()  # noqa: PTH123
    for _ in run.epochs(4):
        for x, y in run.batches(loader):
            began = time.perf_counter()
            if run.step + 1 == int(env("RAISE_IN", "0")):
                raise RuntimeError("planted")
            if run.step + 1 == int(env("KILL_IN", "0")):
                os.kill(os.getpid(), signal.SIGKILL)
            if run.step + 1 == int(env("WAIT_IN", "0")):
                print("waiting", flush=True)
                time.sleep(60)
            loss = nn.functional.cross_entropy(model(x), y)
            opt.zero_grad()
            (loss * float(env("SCALE", "1") if run.step >= int(env("SCALE_FROM", "0")) else 1)).backward()
            opt.step()
            if env("LOSS_EVERY"):
                run.log(lr=args.lr)
            if args.name and (run.step + 1) % int(env("LOSS_EVERY", "1")) == 0:
                run.log({args.name: loss})
            if env("TIMING"):
                run.log({env("TIMING"): time.perf_counter() - began})
            if env("NEW_NAME"):
                run.log(size=x.abs().sum())
            if run.step % 7 == 6 and env("PAUSE"):
                run.pause()
        if args.name == "loss":
            run.evaluate(model, loader, score)
