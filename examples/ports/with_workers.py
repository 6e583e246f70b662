"""A classifier with persistent workers, a scheduler and a validation loop. Usage: with_workers.py FOLDER"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


class Noisy(Dataset):
    def __init__(self):
        self.x = torch.randn(400, 6)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] * random.uniform(0.9, 1.1) + 0.05 * torch.randn(6) + np.random.normal(0, 0.05)
        return x, int(self.x[index, 0] * self.x[index, 1] > 0)


def train(model, loader, opt):
    model.train()
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()


@torch.no_grad()
def validate(model, loader):
    model.eval()
    return sum((model(x).argmax(1) == y).sum().item() for x, y in loader) / len(loader.dataset)


def main(out):
    torch.manual_seed(1)
    train_set, valid_set = random_split(Noisy(), [320, 80])
    train_loader = DataLoader(train_set, 16, shuffle=True, num_workers=2, persistent_workers=True)
    valid_loader = DataLoader(valid_set, 40, num_workers=1, persistent_workers=True)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, "max", factor=0.5, patience=0)
    for epoch in range(6):
        train(model, train_loader, opt)
        accuracy = validate(model, valid_loader)
        scheduler.step(accuracy)
        print(f"epoch {epoch}: {accuracy:.3f}")
    out.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), out / "model.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
