"""A run that draws from every global generator. Usage: tracked.py FOLDER MLFLOW_URI...

As a script it sends to every tracker, and kills itself at step 8 once they have caught up.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

import steadyloop as sl
from steadyloop.trackers import MLflow

CONFIG = {"opt": {"lr": 0.1}, "note@": "x" * 7000, "api_key": "not-for-trackers"}


def train(folder, trackers=(), at_step_8=lambda: None):
    with sl.Run(folder, CONFIG, trackers=trackers, progress=False, device="cpu") as run:
        model = torch.nn.Linear(4, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, opt=opt)
        loader = sl.Loader(list(torch.randn(8, 4)), batch_size=4, shuffle=True, num_workers=1)
        for epoch in run.epochs(5):
            if run.step == 8:
                at_step_8()
            for x in run.batches(loader):
                loss = (model(x + torch.randn(4)) - random.random() - np.random.rand()).square().mean()
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss)
                if run.step == 4:
                    run.save()
            run.log({"val/acc@1": epoch / 4, "picture": sl.Image(torch.rand(3, 4, 6), caption="noise")})
            run.log(words=sl.Text(f"<b>{epoch}</b>"), spread=sl.Histogram([0, 1, 1, 4], bins=2), code=sl.File(__file__))
    return model


def every_tracker(*uris):
    return ["tensorboard", "wandb", *map(MLflow, uris)]


def die_when_sent(folder, count):
    rows = len(sl.read_run(folder).history)
    while (
        sum(json.loads(path.read_text() or "{}").get("rows") == rows for path in folder.glob("*/*/sent.json")) < count
    ):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder, trackers = Path(sys.argv[1]), every_tracker(*sys.argv[2:])
    train(folder, trackers, lambda: die_when_sent(folder, len(trackers)))
