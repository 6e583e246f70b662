"""A run with what format 3 adds, whose arithmetic never rounds. It stays as it is, to fit `format-3/`.

It seeds itself, skips a step and changes its batch size. Usage: own_seeding.py FOLDER BATCH_SIZE [STEP TO BE KILLED AT]
"""

import os
import random
import signal
import sys

import torch

import steadyloop as sl


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([index, random.randrange(8), torch.randint(8, ())]).double()


class Memory:
    def __init__(self):
        self.seen, self.pick = [], random.Random(1)


def train(folder, size, killed_at=None):
    torch.manual_seed(5)
    options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(Augmented(), size, generator=torch.Generator().manual_seed(6), **options)
    weight, memory = torch.zeros(3).double(), Memory()
    options = {"reseed": False, "skip_steps": [3], "keep_every": 4, "allow_change": ["size"], "progress": False}
    with sl.Run(folder, {"size": size}, save_every=None, device="cpu", **options) as run:
        run.track(weight=weight, memory=sl.attributes(memory))
        for _ in run.epochs(3):
            for x in run.batches(loader):
                if run.step == killed_at:
                    sl.read_run(folder)
                    os.kill(os.getpid(), signal.SIGKILL)
                memory.seen += run.indices
                weight += x.sum(0) * torch.randint(4, ()) + memory.pick.choice(memory.seen)
                run.log(total=weight.sum())


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
