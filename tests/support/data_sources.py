"""Datasets for the loader's tests, importable by workers under any start method."""

import os
import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def noise():
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


def plain(value):
    """Tensors as lists, so that == compares every bit."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def run(feed):
    return [plain(item) for item in feed]


def ids(feed):
    return [i for batch, _, _ in feed for i in batch[0].tolist()]


class Noisy(Dataset):
    def __init__(self, length):
        self.length = length
        self.reads = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        return index, noise()


class Pids(Dataset):
    """Says which process read each sample. From `stuck_at` on, a read never returns."""

    def __init__(self, length, stuck_at=None, fails_at=None):
        self.length, self.stuck_at, self.fails_at = length, stuck_at, fails_at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.fails_at:
            raise OSError("unreadable sample")
        if self.stuck_at is not None and index >= self.stuck_at:
            time.sleep(3600)
        return os.getpid()


class Stream(IterableDataset):
    """Splits itself among workers, and depends on the epoch."""

    def __init__(self, length):
        self.length, self.epoch, self.reads = length, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def mine(self):
        info = get_worker_info()
        if info is None:
            return range(self.length)
        # Unequal parts, so that one worker ends well before the other.
        return [i for i in range(self.length) if (i % 3 > 0) == info.id]

    def __iter__(self):
        for i in self.mine():
            self.reads += 1
            yield i + 1000 * self.epoch, noise()


class StatefulStream(Stream):
    position = 0
    loaded = None

    def __iter__(self):
        self.position, self.loaded = self.loaded or 0, None
        for i in self.mine()[self.position :]:
            self.position += 1
            self.reads += 1
            yield i + 1000 * self.epoch, noise()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.loaded = state["position"]
