"""A run in pieces whose sums round, but alike on any CPU. It stays as it is, to fit `format-3/`.

So it pins the pieces' keys and the order of their sum. Usage: in_pieces.py FOLDER [STEP TO BE KILLED AT]
"""

import os
import random
import signal
import sys

import torch

import steadyloop as sl


def collate(samples):
    return torch.tensor(samples) / 7 + random.randrange(100)


def train(folder, killed_at=None):
    with sl.Run(folder, save_every=4, keep=1, device="cpu", progress=False) as run:
        model = torch.nn.ParameterList([torch.ones(())])
        stepper = sl.Stepper(model, torch.optim.SGD(model.parameters(), lr=2**-12), pieces=6)
        run.track(model=model, opt=stepper.optimizer, stepper=stepper)
        loader = sl.Loader(range(26), 11, shuffle=True, collate_fn=collate)
        for batch in run.batches(loader, steps=10):
            if run.step == killed_at:
                sl.read_run(folder)
                run.mean("loss")
                run.gather(None)
                os.kill(os.getpid(), signal.SIGKILL)
            run.log(loss=stepper(lambda x: (model[0] * x).mean() * torch.randint(1, 100, ()), batch))
        run.evaluate(model, loader, lambda _, x: {"drawn": x.sum() * torch.randint(100, ())})


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
