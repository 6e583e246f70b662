"""Cross-validate with a Run for each fold. A restart passes over the finished folds, and still has their results.

python examples/kfold.py
"""

import argparse
import statistics
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset

import steadyloop as sl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, default="runs/kfold")
parser.add_argument("--folds", type=int, default=5)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=64)
args = parser.parse_args()

pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
# The folds are drawn outside any Run, so they need a seed of their own.
folds = StratifiedKFold(args.folds, shuffle=True, random_state=0).split(pixels, labels)


def score(model, batch):
    x, y = batch
    return {"acc": sl.accuracy(model(x), y)}


accuracies = []
for fold, (train_rows, test_rows) in enumerate(folds):
    with sl.Run(args.folder / f"fold-{fold}", config=args, seed=fold) as run:
        model = run.parallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)))
        opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
        run.track(model=model, opt=opt)
        train = DataLoader(Subset(digits, train_rows), args.batch_size, shuffle=True)
        test = DataLoader(Subset(digits, test_rows), 512)

        for _ in run.epochs(args.epochs):
            for x, y in run.batches(train):
                loss = cross_entropy(model(x), y)
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss)

        # After the loop: a restart skips a finished fold's epochs, so a variable set in them would not exist.
        accuracies.append(run.evaluate(model, test, score, name="test")["acc"])

if run.is_main:
    print(f"Accuracy over {args.folds} folds: {statistics.mean(accuracies):.4f} ± {statistics.stdev(accuracies):.4f}")
