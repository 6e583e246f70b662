"""torchmetrics in training and in evaluation. An epoch's metrics survive a kill in the middle of it.

python examples/with_torchmetrics.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, random_split
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall

import steadyloop as sl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/torchmetrics")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--batch-size", type=int, default=64)
args = parser.parse_args()

with sl.Run(args.folder, config=args, maximize="val/f1") as run:
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
    train_set, valid_set = random_split(digits, [0.8, 0.2])
    train, valid = sl.Loader(train_set, args.batch_size, shuffle=True), sl.Loader(valid_set, 128)

    model = run.parallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    metrics = {"f1": MulticlassF1Score(10), "recall": MulticlassRecall(10), "auroc": MulticlassAUROC(10)}
    train_metrics = MetricCollection(metrics).to(run.device)
    valid_metrics = train_metrics.clone()  # It is empty between evaluations, so it needs no tracking.
    run.track(model=model, opt=opt, train_metrics=train_metrics)

    def score(model, batch):
        x, y = batch
        valid_metrics.update(model(x), y)
        return valid_metrics  # `evaluate` computes it once, over all batches and ranks, and resets it.

    for _ in run.epochs(args.epochs):
        for x, y in run.batches(train):
            logits = model(x)
            loss = cross_entropy(logits, y)
            opt.zero_grad()
            loss.backward()
            opt.step()
            train_metrics.update(logits.detach(), y)
            run.log(loss=loss)
        run.log(train=train_metrics.compute())  # as train/f1, train/recall and train/auroc
        train_metrics.reset()
        run.evaluate(model, valid, score)
